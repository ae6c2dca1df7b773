// Repeats a recorded step, state -> state, on each batch element until that element stops.
//
// Each thread has memory for a few elements, in slots. An element stays in its slot, and so in the cache,
// through all its iterations, and then makes room for the next. One that has stopped costs nothing more.
#pragma once

#include <vector>

#include "common/frame.h"

namespace solver::program {

struct Array {
  int64_t bytes;       // For one batch element.
  int first, last;     // The commands between which it holds a value.
  int64_t offset = 0;  // In a slot's memory.
};

// A launch or, without one, a jump to `target` that is taken if the bool array `condition` is false in every
// slot, or if that is -1.
struct Command {
  Launch launch;
  int condition, target;
  int stage;  // Where its time is booked.
};

// A part of the state: the step reads array `before`, and leaves the next value in array `after`.
struct Field {
  int before, after;
};

struct Job {
  std::vector<Rows> constants, starts;
  std::vector<char*>
      results;  // Like `starts`, with a row for each element. Only those of `elements` are written.
  const int64_t* elements;
  int64_t count;
  int64_t steps;  // For each element, at most.
  int threads;
  std::function<void()> poll;  // Is called now and then on the calling thread. It may throw, to end the job.
};

class Runner {
 public:
  // The first field is the status, a number of `status_bytes`: zero to go on, and `discard` to stop with the
  // other fields as they were before the step. `lanes` slots fill the vector lanes of the programs.
  Runner(std::vector<Array> arrays, std::vector<Command> commands, std::vector<int> constants,
         std::vector<Field> fields, double discard, int64_t lanes);

  // Gives the seconds spent in each stage.
  std::vector<double> run(const Job& job) const;

  const std::vector<Array> arrays;
  const std::vector<int> constants;
  const std::vector<Field> fields;

 private:
  class Slots;

  std::vector<Command> commands_;
  double discard_;
  int64_t lanes_, slot_bytes_ = 0;
  int stages_ = 0;
};

}  // namespace solver::program
