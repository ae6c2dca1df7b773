// An assembled program, and the description of one run of it.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "program/lookup.h"

namespace solver::program {

struct Code {
  std::vector<Instruction> instructions;
  std::vector<double> constants;
  std::vector<Access> accesses;
  std::vector<int64_t> operand_sizes, output_sizes;  // Scalars per instance.
  int registers = 1;
  // For each output, the operand whose gradient it is, or -1. Such an output matters only as a sum over the
  // instances that read one row of that operand, so one of them may be given the others' shares.
  std::vector<int> sums;
  size_t prologue = 0, epilogue = 0;  // Their numbers of instructions: see hoist.cpp.

  // The same program, in parts that run once for all the blocks in which the `shared` operands stay the same.
  const Code& in_parts(const std::vector<bool>& shared, bool with_epilogue) const;

  struct Hoisted {
    std::mutex mutex;
    std::map<std::pair<std::vector<bool>, bool>, std::unique_ptr<Code>> known;
  };
  std::shared_ptr<Hoisted> hoisted = std::make_shared<Hoisted>();
};

// Instance (b, k) reads its scalars from data + b * batch_stride + (index ? index[k] : k) * row_stride.
// A mask has `flags` in place of `data`, and one for each instance. A program sees them as 0 and 1.
template <class T>
struct Operand {
  const T* data;
  const int64_t* index;
  int64_t batch_stride, row_stride;
  const bool* flags = nullptr;
};

// (batch, count, output size), or a mask's (batch, count).
template <class T>
struct Output {
  T* data;
  bool* flags;
};

template <class T>
struct Call {
  std::vector<Operand<T>> operands;
  std::vector<Output<T>> outputs;
  int64_t batch, count;
};

// Runs every instance on the CPU. The caller has checked sizes and indices.
template <class T>
void interpret(const Code& code, const Call<T>& call, int threads);

}  // namespace solver::program
