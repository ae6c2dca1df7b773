// Triangular solves, level by level, with a team of threads for each panel and right-hand side.
//
// Going forward, a panel does not subtract from the rows below it, which others of its level share. It leaves
// its contributions in a place of its own, and each column later gathers those that are meant for it.
#include <cmath>

#include "cuda/levels.cuh"

namespace solver::cuda {
namespace {

constexpr int kMostThreads = 256, kValuesPerThread = 16;

// A system is a batch element with one of the `at_once` right-hand sides that `rhs` and `x` point to.
template <class T>
struct Systems {
  const T *values, *rhs;
  T *x, *contributions;
  int64_t count, at_once;
};

__host__ __device__ int team_threads(const Level& level) {
  int threads = kWarp;
  while (threads < kMostThreads && threads * kValuesPerThread < level.work) threads *= 2;
  return threads;
}

// A team's shared memory.
__host__ __device__ int team_values(const Level& level) {
  return team_threads(level) + level.width + level.width * (level.width | 1);
}

// What a team works on. If its panel lies beyond the level's, it is idle.
template <class T>
struct Task {
  const Factorisation& plan;
  const Systems<T>& systems;
  Panel panel;
  const T *stored, *scales;
  int64_t vector;  // Where its right-hand side and solution start.
  T* contributions;
  int thread, threads, parts;  // `parts` threads serve each column.
  int steps;                   // The same for all teams, which share their barriers.
  T *partials, *solved, *square;

  __device__ Task(const Factorisation& plan, const Systems<T>& systems, const Level& level, int64_t system,
                  int number, int team)
      : plan(plan), systems(systems), panel(number < level.panels_end ? plan.panels[number] : Panel{}) {
    const int64_t element = system / systems.at_once;
    stored = systems.values + element * plan.storage + panel.offset;
    scales = systems.values + element * plan.storage + plan.panel_values + panel.column;
    vector = element * plan.size * systems.count + system % systems.at_once;
    contributions = systems.contributions + system * plan.rows_below;
    threads = team_threads(level), thread = threadIdx.x % threads, steps = level.width;
    parts = panel.width ? threads / panel.width : 1;
    partials = shared<T>() + (panel.width ? team * team_values(level) : 0);
    solved = partials + threads;
    square = solved + panel.width;
  }

  // L(i, j) for i > j. The odd stride spreads both rows and columns over the banks.
  __device__ T& lower(int i, int j) const { return square[i * (panel.width | 1) + j]; }

  // The row of a pinned coordinate, whose solution is 0, may hold anything.
  static __device__ T add_product(T entry, T solution, T sum) {
    return solution == 0 ? sum : std::fma(entry, solution, sum);
  }

  // Solves with the square or its transpose, for `knowns` minus each column's partial sums. The solution goes
  // to `systems.x`, and is also left in `solved`.
  template <bool kForward>
  __device__ void substitute(T partial, const T* knowns) const {
    const int width = panel.width;
    const bool owner = thread < width;
    const int64_t at = owner ? vector + plan.permutation[panel.column + thread] * systems.count : 0;
    const T scale = owner ? scales[thread] : 0;
    T known = owner ? knowns[at] : 0;
    if (width) partials[thread] = partial;
    for (int entry = thread; entry < width * width; entry += threads)
      if (const int i = entry / width, j = entry % width; i > j)
        lower(i, j) = stored[int64_t{i} * panel.stride + j];
    __syncthreads();
    for (int part = 0; owner && part < parts; ++part) known -= partials[thread * parts + part];
    for (int step = 0; step < steps; ++step) {
      const int j = kForward ? step : width - 1 - step;
      if (owner && thread == j) solved[j] = known = scale == 0 ? 0 : known * scale;
      __syncthreads();
      if (kForward ? owner && thread > j : thread < j)
        known = kForward ? std::fma(-lower(thread, j), solved[j], known)
                         : add_product(-lower(j, thread), solved[j], known);
    }
    if (owner) systems.x[at] = known;
  }

  __device__ void forward() const {
    T partial = 0;
    if (const int column = thread / parts; column < panel.width) {
      const int32_t* list = plan.contribution_starts + panel.column + column;
      for (int64_t i = int64_t{list[0]} + thread % parts; i < list[1]; i += parts)
        partial += contributions[plan.contributions[i]];
    }
    substitute<true>(partial, systems.rhs);
    for (int row = thread; row < panel.below; row += threads) {
      T sum = 0;
      for (int j = 0; j < panel.width; ++j)
        sum = std::fma(stored[int64_t{j} * panel.stride + panel.width + row], solved[j], sum);
      contributions[panel.rows_begin + row] = sum;
    }
  }

  __device__ void backward() const {
    T partial = 0;
    if (const int column = thread / parts; column < panel.width) {
      const T* below = stored + int64_t{column} * panel.stride + panel.width;
      const int32_t* unknowns = plan.unknown_of_row + panel.rows_begin;
      for (int row = thread % parts; row < panel.below; row += parts)
        partial = add_product(below[row], systems.x[vector + unknowns[row] * systems.count], partial);
    }
    substitute<false>(partial, systems.x);
  }
};

template <class T, bool kForward>
__global__ void __launch_bounds__(kMostThreads)
    solve_level(Factorisation plan, Level level, Systems<T> systems) {
  const int panels = level.panels_end - level.panels_begin;
  const Task<T> task(plan, systems, level, blockIdx.x / panels, level.panels_begin + blockIdx.x % panels, 0);
  kForward ? task.forward() : task.backward();
}

template <class T>
__host__ __device__ Tasks panel_tasks(const Level& level) {
  return {level.panels_end - level.panels_begin, team_threads(level), team_values(level) * int{sizeof(T)}};
}

// Up to the root and down again.
template <class T>
__global__ void __launch_bounds__(kWalkThreads) solve_top(Factorisation plan, int first, Systems<T> systems) {
  const int count = plan.level_count - first;
  for (int step = 0; step < 2 * count; ++step) {
    const Level level = plan.levels[first + (step < count ? step : 2 * count - 1 - step)];
    const int team = threadIdx.x / team_threads(level), teams = panel_tasks<T>(level).teams(blockDim.x);
    for (int panel = level.panels_begin; panel < level.panels_end; panel += teams) {
      const Task<T> task(plan, systems, level, blockIdx.x, team < teams ? panel + team : level.panels_end,
                         team);
      step < count ? task.forward() : task.backward();
      __syncthreads();
    }
  }
}

}  // namespace

template <class T>
void solve(Stream stream, int64_t batch, const Factorisation& plan, const T* values, const T* rhs,
           int64_t count, int64_t at_once, T* scratch, T* x) {
  static_assert(kPanelWidth <= kWarp);
  for (int64_t first = 0; first < count; first += at_once) {
    const Systems<T> systems{values,  rhs + first, x + first,
                             scratch, count,       std::min(at_once, count - first)};
    const int64_t blocks = batch * systems.at_once;
    const auto solve_with = [&](const char* action, auto kernel, const Level& level) {
      launch(stream, action, kernel,
             {blocks * (level.panels_end - level.panels_begin), team_threads(level),
              team_values(level) * sizeof(T)},
             plan, level, systems);
    };
    const int top =
        first_walked_level(plan, blocks, [](const Level& level) { return panel_tasks<T>(level).rounds(); });
    for (int level = 0; level < top; ++level)
      solve_with("solving forward", solve_level<T, true>, plan.host_levels[level]);
    Grid grid{top < plan.level_count ? blocks : 0, 0};
    for (int level = top; level < plan.level_count; ++level)
      panel_tasks<T>(plan.host_levels[level]).make_room(grid);
    launch(stream, "solving the top levels", solve_top<T>, grid, plan, top, systems);
    for (int level = top - 1; level >= 0; --level)
      solve_with("solving backward", solve_level<T, false>, plan.host_levels[level]);
  }
}

template void solve(Stream, int64_t, const Factorisation&, const float*, const float*, int64_t, int64_t,
                    float*, float*);
template void solve(Stream, int64_t, const Factorisation&, const double*, const double*, int64_t, int64_t,
                    double*, double*);

}  // namespace solver::cuda
