// Runs a kernel on the host, as unkindly as CUDA allows.
//
// Blocks run one after another in a random order. Each thread is a fibre, which runs until its next barrier,
// again in a new random order every time. So a result that relies on any order that CUDA does not promise
// comes out wrong, or differs between seeds. Shared memory starts as NaN, and under AddressSanitizer it ends
// where the launch said that it would.
#include <ucontext.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cuda_runtime.h"

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(...)
#define ASAN_UNPOISON_MEMORY_REGION(...)
#define __sanitizer_start_switch_fiber(...)
#define __sanitizer_finish_switch_fiber(...)
#endif

constexpr size_t kSharedBytes = 48 << 10, kStackBytes = 128 << 10, kMostThreads = 1024;

dim3 threadIdx, blockIdx, blockDim, gridDim;
namespace solver::cuda {
alignas(16) unsigned char shared_memory[kSharedBytes];
}

namespace shim {
namespace {

struct Fibre {
  void* resume[5];
  const void* stack = nullptr;
  size_t stack_bytes = 0;
  int barrier = 0;  // The line where it waits, or 0 if it has returned.
};

Fibre scheduler, fibres[kMostThreads];
const std::function<void()>* kernel;
std::minstd_rand generator;
std::string removed_file;
int removed_line = 0;
int64_t launches = 0;

// swapcontext would make a system call every time, and so would longjmp under AddressSanitizer.
[[gnu::noinline, gnu::no_sanitize_address]] void jump(Fibre& to) { __builtin_longjmp(to.resume, 1); }

[[gnu::noinline, gnu::no_sanitize_address]] void transfer(Fibre& from, Fibre& to) {
  if (!__builtin_setjmp(from.resume)) {
    __sanitizer_start_switch_fiber(nullptr, to.stack, to.stack_bytes);
    jump(to);
  }
  [[maybe_unused]] const bool resumed = &to == &scheduler;
  __sanitizer_finish_switch_fiber(nullptr, resumed ? &to.stack : nullptr,
                                  resumed ? &to.stack_bytes : nullptr);
}

void serve() {
  __sanitizer_finish_switch_fiber(nullptr, &scheduler.stack, &scheduler.stack_bytes);
  for (Fibre& self = fibres[threadIdx.x];;) {
    (*kernel)();
    self.barrier = 0;
    transfer(self, scheduler);
  }
}

[[gnu::noinline, gnu::no_sanitize_address]] void start(Fibre& fibre) {
  static std::unique_ptr<char[]> stacks[kMostThreads];
  std::unique_ptr<char[]>& stack = stacks[&fibre - fibres];
  stack.reset(new char[kStackBytes]);
  ucontext_t context;
  getcontext(&context);
  fibre.stack = context.uc_stack.ss_sp = stack.get();
  fibre.stack_bytes = context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  if (!__builtin_setjmp(scheduler.resume)) {
    __sanitizer_start_switch_fiber(nullptr, fibre.stack, fibre.stack_bytes);
    setcontext(&context);
  }
  __sanitizer_finish_switch_fiber(nullptr, nullptr, nullptr);
}

std::vector<unsigned> count_to(unsigned count) {
  std::vector<unsigned> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

// Whether all threads met the same barriers.
bool run_block(std::vector<unsigned>& threads) {
  do {
    std::shuffle(threads.begin(), threads.end(), generator);
    for (unsigned thread : threads) {
      threadIdx.x = thread;
      fibres[thread].stack ? transfer(scheduler, fibres[thread]) : start(fibres[thread]);
    }
    for (unsigned thread : threads)
      if (fibres[thread].barrier != fibres[0].barrier) return false;
  } while (fibres[0].barrier);
  return true;
}

}  // namespace

void barrier(const char* file, int line) {
  if (line == removed_line && std::strstr(file, removed_file.c_str())) return;
  fibres[threadIdx.x].barrier = line;
  transfer(fibres[threadIdx.x], scheduler);
}

cudaError_t run(const cudaLaunchConfig_t& config, const std::function<void()>& thread) {
  using solver::cuda::shared_memory;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const size_t bytes = config.dynamicSmemBytes;
  gridDim = config.gridDim, blockDim = config.blockDim;
  if (!gridDim.x || gridDim.x > INT32_MAX || !blockDim.x || blockDim.x > kMostThreads || bytes > kSharedBytes)
    return cudaErrorInvalidConfiguration;
  ++launches;
  kernel = &thread;
  ASAN_POISON_MEMORY_REGION(shared_memory, kSharedBytes);
  ASAN_UNPOISON_MEMORY_REGION(shared_memory, bytes);
  std::vector<unsigned> blocks = count_to(gridDim.x), threads = count_to(blockDim.x);
  std::shuffle(blocks.begin(), blocks.end(), generator);
  for (unsigned block : blocks) {
    blockIdx.x = block;
    std::memset(shared_memory, 0xff, bytes);
    if (run_block(threads)) continue;
    for (Fibre& fibre : fibres) fibre.stack = nullptr;  // Abandons them where they wait.
    return cudaErrorDivergentBarrier;
  }
  return cudaSuccess;
}

}  // namespace shim

cudaError_t cudaMemsetAsync(void* to, int byte, size_t bytes, cudaStream_t) {
  ++shim::launches;
  std::memset(to, byte, bytes);
  return cudaSuccess;
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorDivergentBarrier ? "threads of a block disagree about a barrier"
                                            : "invalid configuration argument";
}

// For the tests, through ctypes.
#pragma GCC visibility push(default)
extern "C" {
void shim_seed(unsigned seed) { shim::generator.seed(seed + 1); }
void shim_remove_barrier(const char* file, int line) { shim::removed_file = file, shim::removed_line = line; }
int64_t shim_launches() { return shim::launches; }
}
#pragma GCC visibility pop
