// How the levels of the elimination tree are shared out.
//
// A team is the threads that one task takes. A wide level is a launch, with a thread block for each team. The
// levels at the top have too few tasks to repay a launch each, so one large block for each system walks
// through them all, and its teams take the tasks in rounds. Both call the same functions, which spell out
// their fused multiply-adds, so that a result does not depend on where the top begins.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"

namespace solver::cuda {

constexpr int kWalkThreads = 512;

// The teams of a walking block. Threads beyond them only keep step at the barriers.
__host__ __device__ inline int walking_teams(int team_threads, int64_t team_bytes) {
  const int by_threads = kWalkThreads / team_threads, by_memory = static_cast<int>(kSharedBytes / team_bytes);
  return by_threads < by_memory ? by_threads : by_memory;
}

// The first level of the top, given the rounds that a walk would take for a level. A launch costs about as
// much as a few rounds. More are allowed when there are many systems, whose blocks leave little of the device
// idle.
template <class Rounds>
int first_walked_level(const Factorisation& plan, int64_t systems, Rounds rounds) {
  constexpr int64_t kFewRounds = 4, kManyRounds = 64;
  int level = plan.level_count;
  while (level > 0 && rounds(plan.host_levels[level - 1]) <= std::clamp(systems / 2, kFewRounds, kManyRounds))
    --level;
  return level;
}

}  // namespace solver::cuda
