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
template <class Call>
struct Command {
  Call launch;
  int condition, target;
  int stage;  // Where its time is booked.
};

// A part of the state: the step reads array `before`, and leaves the next value in array `after`.
struct Field {
  int before, after;
};

// A step for any graph. The first field is the status: zero to go on, and `discard` to stop with the other
// fields as they were before the step.
struct Recording {
  struct Span {
    Size bytes;
    int first, last;
  };

  std::vector<Span> arrays;
  std::vector<Command<Unbound>> commands;
  std::vector<int> constants;
  std::vector<Field> fields;
  double discard;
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

// A recording, bound to one graph.
class Runner {
 public:
  Runner(const Recording& recording, Binding binding);

  // Gives the seconds spent in each stage.
  std::vector<double> run(const Job& job) const;

  const std::vector<Array> arrays;
  const std::vector<int> constants;
  const std::vector<Field> fields;

 private:
  class Slots;

  std::vector<Command<Launch>> commands_;
  double discard_;
  int64_t lanes_;  // So many slots fill the vector lanes of the heaviest program.
  int64_t slot_bytes_ = 0;
  int stages_ = 0;
};

}  // namespace solver::program
