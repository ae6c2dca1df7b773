// Sums over lists, without atomics: each output gathers its own terms, in an order that the pattern decides.
//
// A `Sum` has a type `Value`, and for a batch element and an output:
//   length(output)                   the number of items in its list
//   partial(element, output, share)  the sum of a share of them
//   store(element, output, total)
#pragma once

#include "cuda/launch.cuh"

namespace solver::cuda {

constexpr int kSumThreads = 256;

// A thread's share of a list can be thousands of terms, whose rounding errors would add up in float32.
using Accumulator = double;

// Every `item_step`th item from `item` on and, if items have rows, every `row_step`th of those.
struct Share {
  int item, item_step, row, row_step;

  // For a list of items without rows.
  __device__ int first() const { return item + row * item_step; }
  __device__ int step() const { return item_step * row_step; }
};

template <class Sum>
__global__ void __launch_bounds__(kSumThreads)
    sum_short_lists(const __grid_constant__ Sum sum, int64_t outputs, int64_t batch) {
  const int64_t element = global_thread() / outputs, output = global_thread() % outputs;
  if (element < batch && sum.length(output) <= kLongList)
    sum.store(element, output, sum.partial(element, output, Share{0, 1, 0, 1}));
}

template <class Sum>
__global__ void __launch_bounds__(kSumThreads)
    sum_long_lists(const __grid_constant__ Sum sum, Outputs outputs) {
  const int64_t element = blockIdx.x / outputs.long_count, place = blockIdx.x % outputs.long_count;
  const int64_t output = outputs.long_count == outputs.count ? place : outputs.long_ones[place];
  const int thread = threadIdx.x;
  int items = 1;  // Threads that the items cannot occupy share their rows.
  while (items < kSumThreads && items < sum.length(output)) items *= 2;
  const int rows = kSumThreads / items;
  auto* parts = shared<typename Sum::Value>();
  parts[thread] = sum.partial(element, output, Share{thread / rows, items, thread % rows, rows});
  for (int half = kSumThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (thread < half) parts[thread] += parts[thread + half];
  }
  if (thread == 0) sum.store(element, output, parts[0]);
}

template <class Sum>
void sum_short(Stream stream, const char* action, int64_t batch, int64_t outputs, const Sum& sum) {
  launch(stream, action, sum_short_lists<Sum>, {divide_up(batch * outputs, kSumThreads), kSumThreads}, sum,
         outputs, batch);
}

template <class Sum>
void sum_long(Stream stream, const char* action, int64_t batch, Outputs outputs, const Sum& sum) {
  launch(stream, action, sum_long_lists<Sum>,
         {batch * outputs.long_count, kSumThreads, kSumThreads * sizeof(typename Sum::Value)}, sum, outputs);
}

template <class Sum>
void sum_lists(Stream stream, const char* action, int64_t batch, Outputs outputs, const Sum& sum) {
  if (outputs.long_count < outputs.count) sum_short(stream, action, batch, outputs.count, sum);
  sum_long(stream, action, batch, outputs, sum);
}

template <class T>
__device__ const T* block_of(const Blocks<T>& group, int64_t element, int64_t cost) {
  return group.values + (element * group.costs + cost) * group.rows * group.width;
}

}  // namespace solver::cuda
