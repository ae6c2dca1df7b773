// What a recorded kernel call is given each time that it runs.
#pragma once

#include <cstdint>
#include <functional>

namespace solver {

// A row for each batch element, end to end, or one row that they share.
struct Rows {
  char* data;
  bool shared;
};

struct Frame {
  const Rows* arrays;  // By the placeholder's number.
  int64_t batch;
  int threads;
};

using Launch = std::function<void(const Frame&)>;

}  // namespace solver
