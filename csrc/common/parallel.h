// Runs work on torch's own OpenMP threads, without linking against torch or OpenMP.
//
// A pool of our own would compete for the cores with torch's, whose idle threads spin. Every OpenMP runtime
// that torch ships on Linux and macOS exports GOMP_parallel, so we look it up in the process.
#pragma once

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

namespace solver {
namespace detail {

// OpenMP's threads do not survive fork(), and a child that asks for them hangs.
inline std::atomic<bool> forked{false};
inline const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

inline void run_team(void (*body)(void*), void* data, int threads) {
  using Parallel = void (*)(void (*)(void*), void*, unsigned, unsigned);
  static const auto openmp = reinterpret_cast<Parallel>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
  if (openmp && !forked) return openmp(body, data, threads, 0);
  std::vector<std::thread> team;
  for (int i = 1; i < threads; ++i) team.emplace_back(body, data);
  body(data);
  for (auto& member : team) member.join();
}

}  // namespace detail

// Calls work(worker) on up to `threads` threads, with distinct workers in [0, threads). The runtime may grant
// fewer threads than asked, so workers must draw tasks from a shared queue and never wait for a particular
// worker.
template <class Work>
void parallel(int threads, Work&& work) {
  static const int cores = std::max(1u, std::thread::hardware_concurrency());
  threads = std::min(threads, cores);
  if (threads <= 1) return work(0);
  std::atomic<int> next{0};
  std::exception_ptr error;
  std::mutex error_lock;
  auto member = [&] {
    try {
      work(next++);
    } catch (...) {
      std::lock_guard<std::mutex> guard(error_lock);
      error = std::current_exception();
    }
  };
  detail::run_team([](void* m) { (*static_cast<decltype(member)*>(m))(); }, &member, threads);
  if (error) std::rethrow_exception(error);
}

// Calls work(task, worker) for each task in [0, tasks).
template <class Work>
void parallel_for(int64_t tasks, int threads, Work&& work) {
  std::atomic<int64_t> next{0};
  parallel(static_cast<int>(std::min<int64_t>(threads, tasks)), [&](int worker) {
    for (int64_t task; (task = next++) < tasks;) work(task, worker);
  });
}

}  // namespace solver
