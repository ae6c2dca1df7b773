// Stands in for CUDA's header, so that csrc/cuda compiles unchanged for the host. See shim.cpp.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <tuple>

#define __global__
#define __device__
#define __host__
#define __shared__
#define __grid_constant__
#define __ldg(address) (*(address))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(threads)
#define __popc __builtin_popcount
#define __syncthreads() shim::barrier(__FILE__, __LINE__)
#define __CUDA_ARCH_LIST__
#define CUDART_VERSION 0

struct alignas(16) int4 {
  int x, y, z, w;
};

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorDivergentBarrier };
using cudaStream_t = struct Stream*;
struct cudaFuncAttributes {};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace shim {
void barrier(const char* file, int line);
cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& thread);
}  // namespace shim

const char* cudaGetErrorString(cudaError_t error);

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel*) {
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t);

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments&&... arguments) {
  static_assert((sizeof(Parameters) + ...) <= 4096, "a kernel's parameters are limited to 4 KB");
  const std::tuple<Parameters...> copies(arguments...);
  return shim::run(*config, [&] { std::apply(kernel, copies); });
}
