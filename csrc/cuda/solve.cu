// Triangular solves, level by level, with a thread block for each panel and right-hand side.
//
// Going forward, a panel does not subtract from the rows below it, which others of its level share. It leaves
// its contributions in a place of its own, and each column later gathers those that are meant for it.
#include "cuda/launch.cuh"

namespace solver::cuda {
namespace {

constexpr int kMostThreads = 256, kValuesPerThread = 16;

template <class T>
struct Vectors {
  const T* rhs;
  T *x, *contributions;
  int64_t count;
};

// What a thread block works on.
template <class T>
struct Task {
  Panel panel;
  const T *stored, *scales;
  int64_t vector;  // Where its right-hand side and solution start.
  T* contributions;
  int parts;  // Threads for each column.
  T *partials, *solved, *square;

  __device__ Task(const Factorisation& plan, const Level& level, const T* values, const Vectors<T>& vectors) {
    const int panels = level.panels_end - level.panels_begin;
    const int64_t system = blockIdx.x / panels, element = system / vectors.count;
    panel = plan.panels[level.panels_begin + blockIdx.x % panels];
    stored = values + element * plan.storage + panel.offset;
    scales = values + element * plan.storage + plan.panel_values + panel.column;
    vector = element * plan.size * vectors.count + system % vectors.count;
    contributions = vectors.contributions + system * plan.rows_below;
    parts = blockDim.x / panel.width;
    partials = shared<T>();
    solved = partials + blockDim.x;
    square = solved + panel.width;
  }

  // L(i, j) for i > j. The odd stride spreads both rows and columns over the banks.
  __device__ T& lower(int i, int j) const { return square[i * (panel.width | 1) + j]; }

  // Solves with the square or its transpose, for `known` minus the column's partial sums. Thread j brings
  // column j's `known`, and gets its solution, which is also left in `solved`.
  template <bool kForward>
  __device__ T substitute(T partial, T known) const {
    const int thread = threadIdx.x, width = panel.width;
    partials[thread] = partial;
    for (int entry = thread; entry < width * width; entry += blockDim.x)
      if (const int i = entry / width, j = entry % width; i > j)
        lower(i, j) = stored[int64_t{i} * panel.stride + j];
    __syncthreads();
    const T scale = thread < width ? scales[thread] : 0;
    if (thread < width)
      for (int part = 0; part < parts; ++part) known -= partials[thread * parts + part];
    for (int step = 0; step < width; ++step) {
      const int j = kForward ? step : width - 1 - step;
      if (thread == j) solved[j] = known = scale == 0 ? 0 : known * scale;
      __syncthreads();
      if (kForward ? thread > j && thread < width : thread < j)
        known -= kForward ? lower(thread, j) * solved[j] : times(lower(j, thread), solved[j]);
    }
    return known;
  }

  // The row of a pinned coordinate, whose solution is 0, may hold anything.
  static __device__ T times(T entry, T solution) { return solution == 0 ? 0 : entry * solution; }
};

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    solve_forward(Factorisation plan, Level level, const T* values, Vectors<T> vectors) {
  const Task<T> task(plan, level, values, vectors);
  const Panel& panel = task.panel;
  const int thread = threadIdx.x, column = thread / task.parts;
  T partial = 0;
  if (column < panel.width) {
    const int32_t* list = plan.contribution_starts + panel.column + column;
    for (int64_t i = int64_t{list[0]} + thread % task.parts; i < list[1]; i += task.parts)
      partial += task.contributions[plan.contributions[i]];
  }
  const bool owner = thread < panel.width;
  const int64_t at = owner ? task.vector + plan.permutation[panel.column + thread] * vectors.count : 0;
  const T solution = task.template substitute<true>(partial, owner ? vectors.rhs[at] : 0);
  if (owner) vectors.x[at] = solution;
  for (int row = thread; row < panel.below; row += blockDim.x) {
    T sum = 0;
    for (int j = 0; j < panel.width; ++j)
      sum += task.stored[int64_t{j} * panel.stride + panel.width + row] * task.solved[j];
    task.contributions[panel.rows_begin + row] = sum;
  }
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    solve_backward(Factorisation plan, Level level, const T* values, Vectors<T> vectors) {
  const Task<T> task(plan, level, values, vectors);
  const Panel& panel = task.panel;
  const int thread = threadIdx.x, column = thread / task.parts;
  T partial = 0;
  if (column < panel.width) {
    const T* below = task.stored + int64_t{column} * panel.stride + panel.width;
    const int32_t* unknowns = plan.unknown_of_row + panel.rows_begin;
    for (int row = thread % task.parts; row < panel.below; row += task.parts)
      partial += Task<T>::times(below[row], vectors.x[task.vector + unknowns[row] * vectors.count]);
  }
  const bool owner = thread < panel.width;
  const int64_t at = owner ? task.vector + plan.permutation[panel.column + thread] * vectors.count : 0;
  const T solution = task.template substitute<false>(partial, owner ? vectors.x[at] : 0);
  if (owner) vectors.x[at] = solution;
}

}  // namespace

template <class T>
void solve(Stream stream, int64_t batch, const Factorisation& plan, const T* values, const T* rhs,
           int64_t count, T* scratch, T* x) {
  static_assert(kPanelWidth <= kWarp);
  const auto grid = [&](const Level& level) {
    int threads = kWarp;
    while (threads < kMostThreads && threads * kValuesPerThread < level.work) threads *= 2;
    return Grid{batch * count * (level.panels_end - level.panels_begin), threads,
                (threads + level.width + level.width * (level.width | 1)) * sizeof(T)};
  };
  const Vectors<T> vectors{rhs, x, scratch, count};
  for (const Level* level = plan.levels; level != plan.levels_end; ++level)
    launch(stream, "solving forward", solve_forward<T>, grid(*level), plan, *level, values, vectors);
  for (const Level* level = plan.levels_end; level != plan.levels; --level)
    launch(stream, "solving backward", solve_backward<T>, grid(level[-1]), plan, level[-1], values, vectors);
}

template void solve(Stream, int64_t, const Factorisation&, const float*, const float*, int64_t, float*,
                    float*);
template void solve(Stream, int64_t, const Factorisation&, const double*, const double*, int64_t, double*,
                    double*);

}  // namespace solver::cuda
