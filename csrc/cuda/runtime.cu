#include <algorithm>
#include <cstring>

#include "cuda/launch.cuh"

namespace solver::cuda {
namespace {

constexpr int kParcelWords = 128;

struct Parcel {
  uint64_t words[kParcelWords];
};

__global__ void unpack(const Parcel parcel, uint64_t* to) { to[threadIdx.x] = parcel.words[threadIdx.x]; }

}  // namespace

void select_device(int index) { check(cudaSetDevice(index), "selecting the device"); }

std::string obstacle() {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, unpack);
  return error == cudaSuccess ? "" : cudaGetErrorString(error);
}

int runtime_version() { return CUDART_VERSION; }

std::vector<int> architectures() { return {__CUDA_ARCH_LIST__}; }

void fill(Stream stream, void* to, int byte, size_t bytes) {
  if (bytes) check(cudaMemsetAsync(to, byte, bytes, static_cast<cudaStream_t>(stream)), "filling memory");
}

// The data travel as a kernel's argument, because a copy from pageable memory may wait for the stream.
void send(Stream stream, void* to, const void* from, size_t bytes) {
  for (size_t done = 0; done < bytes; done += sizeof(Parcel)) {
    Parcel parcel = {};
    const size_t part = std::min(sizeof(Parcel), bytes - done);
    std::memcpy(&parcel, static_cast<const char*>(from) + done, part);
    launch(stream, "sending a table", unpack, {1, static_cast<int>(part / 8)}, parcel,
           static_cast<uint64_t*>(to) + done / 8);
  }
}

}  // namespace solver::cuda
