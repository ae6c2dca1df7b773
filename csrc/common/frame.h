// What a recorded kernel call is given once for each graph, and what each time that it runs.
#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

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

// The graph that a recording is to serve.
struct Binding {
  std::vector<int64_t> counts;
  std::vector<std::pair<const int64_t*, int64_t>> indices;  // With their lengths.
  const void* analysis = nullptr;                           // That of cholesky/module.cpp.
  // Programs report here: the most instructions of one for a batch element, and its instances.
  std::pair<int64_t, int64_t> heaviest{0, 1};
};

// Checks a call's sizes and indices in that graph.
using Unbound = std::function<Launch(Binding&)>;

// A constant, plus multiples of a binding's counts.
struct Size {
  int64_t constant = 0;
  std::vector<std::pair<int, int64_t>> terms;

  int64_t operator()(const Binding& binding) const {
    int64_t size = constant;
    for (const auto& [count, factor] : terms) size += factor * binding.counts.at(count);
    return size;
  }
};

}  // namespace solver
