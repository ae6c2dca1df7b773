// Checked launches. The kernels use only one-dimensional grids, dynamic shared memory and __syncthreads,
// which is what the host shim in tests/cuda provides in place of <cuda_runtime.h>.
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>
#include <string>

#include "cuda/kernels.h"

namespace solver::cuda {

constexpr int kWarp = 32;
constexpr int64_t kSharedBytes = 48 << 10;  // What a block may have on every device.

extern __shared__ __align__(16) unsigned char shared_memory[];

template <class T>
__device__ T* shared() {
  return reinterpret_cast<T*>(shared_memory);
}

// A 16-byte record that no kernel writes, in one load.
template <class Record>
__device__ Record read_only(const Record* record) {
  static_assert(sizeof(Record) == sizeof(int4) && alignof(Record) == alignof(int4));
  const int4 words = __ldg(reinterpret_cast<const int4*>(record));
  Record copy;
  memcpy(&copy, &words, sizeof copy);
  return copy;
}

__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

__host__ __device__ constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  throw std::runtime_error(
      std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(error) +
      ". If earlier work on the device is to blame, CUDA_LAUNCH_BLOCKING=1 shows which.");
}

struct Grid {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
};

template <class... Parameters, class... Arguments>
void launch(Stream stream, const char* action, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > INT32_MAX)
    throw std::length_error(std::string(action) + " needs over 2^31 thread blocks; use a smaller batch");
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks));
  config.blockDim = dim3(static_cast<unsigned>(grid.threads));
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), action);
}

}  // namespace solver::cuda
