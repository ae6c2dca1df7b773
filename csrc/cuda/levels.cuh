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

constexpr int kWalkThreads = 512;  // At most.

// The tasks of one kind in a level.
struct Tasks {
  int count, team_threads;
  int team_bytes;  // Of shared memory.

  // How many a block takes at once. Threads beyond their teams only keep step at the barriers.
  __host__ __device__ int teams(int threads = kWalkThreads) const {
    int most = threads / team_threads;
    if (most * team_bytes > kSharedBytes) most = kSharedBytes / team_bytes;
    return count < most ? count : most;
  }

  int64_t rounds() const { return count ? divide_up(count, teams()) : 0; }

  // A walking block is no larger than its levels can use, so that many small systems share a multiprocessor.
  void make_room(Grid& grid) const {
    grid.threads = std::max(grid.threads, teams() * team_threads);
    grid.shared_bytes = std::max<size_t>(grid.shared_bytes, teams() * team_bytes);
  }
};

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
