// Shares the numeric work among threads. No sum's order depends on their number, so neither does any result.
#include "cholesky/numeric.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <type_traits>

#include "common/isa.h"
#include "common/pages.h"
#include "common/parallel.h"

namespace solver {
namespace {

constexpr double kWorkPerThread = 1e5;  // Multiply-adds that repay waking a thread.
constexpr int kColumnsPerSolve = 8;
constexpr int kSpins = 4000;

// Which supernodes are finished. Tasks are drawn in an order in which each waits only for earlier ones, which
// are therefore running or done: there is no deadlock, however few threads the runtime grants.
class Progress {
 public:
  Progress(int64_t batch, int64_t supernodes) : supernodes_(supernodes), done_(batch * supernodes) {}

  void finish(int64_t element, int64_t s) {
    done_[element * supernodes_ + s].store(true, std::memory_order_release);
  }
  void wait(int64_t element, int64_t s) const {
    // Most waits are shorter than a panel takes, while yielding on a busy machine loses a whole time slice.
    for (int64_t spins = 0; !done_[element * supernodes_ + s].load(std::memory_order_acquire); ++spins) {
      if (spins > kSpins) std::this_thread::yield();
#ifdef SOLVER_X86
      _mm_pause();
#endif
    }
  }

 private:
  int64_t supernodes_;
  std::vector<std::atomic<bool>> done_;
};

template <class T>
struct FactorScratch {
  std::vector<T> thresholds;
  std::vector<T*> columns;

  explicit FactorScratch(int width) : thresholds(width), columns(width) {}
};

template <class T>
struct InverseScratch {
  std::vector<T> values;
  std::vector<int32_t> places;

  T* reserve(size_t value_count, size_t place_count) {
    values.resize(std::max(values.size(), value_count + kPadding));
    places.resize(std::max(places.size(), place_count));
    return values.data();
  }
};

#define SOLVER_KERNELS "cholesky/kernels.h"
#include "common/for_each_isa.h"

int useful_threads(Batch batch, double work_each) {
  return static_cast<int>(
      std::clamp<double>(batch.size * work_each / kWorkPerThread, 1, std::max(1, batch.threads)));
}

// Calls work(item, scratch) for each item, with a scratch from make_scratch() for each thread. Items are
// drawn `grain` at a time, in order.
template <class MakeScratch, class Work>
void share(int64_t items, int64_t grain, int threads, MakeScratch&& make_scratch, Work&& work) {
  std::atomic<int64_t> next{0};
  parallel(static_cast<int>(std::min<int64_t>(threads, items)), [&](int) {
    auto scratch = make_scratch();
    for (int64_t first; (first = next.fetch_add(grain)) < items;)
      for (int64_t item = first; item < std::min(items, first + grain); ++item) work(item, scratch);
  });
}

// For independent items. Neighbours stay on one thread, as small ones share cache lines.
template <class MakeScratch, class Work>
void share_evenly(int64_t items, int threads, MakeScratch&& make_scratch, Work&& work) {
  share(items, std::max<int64_t>(1, items / (8 * threads)), threads, make_scratch, work);
}

// The tasks from the roots down, in the order in which they can start. Branches then alternate, where the
// upward order reversed would have every thread wait on the longest chain of panels.
std::vector<Task> by_earliest_start(const Symbolic& symbolic) {
  std::vector<Task> tasks = symbolic.tasks;
  std::sort(tasks.begin(), tasks.end(), [](Task a, Task b) { return a.begin > b.begin; });
  std::vector<double> starts(symbolic.supernodes.size()), ends(starts.size());
  for (const Task& task : tasks) {
    double start = 0, work = 0;
    for (int s = task.begin; s < task.end; ++s) {
      const Supernode& node = symbolic.supernodes[s];
      if (node.parent >= task.end) start = std::max(start, ends[node.parent]);
      work += static_cast<double>(node.height) * node.height * node.width;
    }
    starts[task.begin] = start;
    std::fill(ends.begin() + task.begin, ends.begin() + task.end, start + work);
  }
  std::stable_sort(tasks.begin(), tasks.end(),
                   [&](Task a, Task b) { return starts[a.begin] < starts[b.begin]; });
  return tasks;
}

template <class MakeScratch, class Work>
void sweep(const Symbolic& symbolic, int64_t batch, int threads, bool downwards, MakeScratch&& make_scratch,
           Work&& work) {
  const int32_t supernodes = static_cast<int32_t>(symbolic.supernodes.size());
  const int64_t tasks = static_cast<int64_t>(symbolic.tasks.size());
  if (threads == 1 || tasks <= 1 || batch >= 4 * threads) {
    return share_evenly(batch, threads, make_scratch, [&](int64_t element, auto& scratch) {
      work(element, Task{0, supernodes}, nullptr, scratch);
    });
  }
  Progress progress(batch, supernodes);
  const std::vector<Task> descent = downwards ? by_earliest_start(symbolic) : std::vector<Task>();
  share(batch * tasks, 1, threads, make_scratch, [&](int64_t item, auto& scratch) {
    const Task task = (downwards ? descent : symbolic.tasks)[item / batch];
    try {
      work(item % batch, task, &progress, scratch);
    } catch (...) {  // Out of memory: release whoever waits for this task.
      for (int s = 0; s < supernodes; ++s)
        for (int64_t element = 0; element < batch; ++element) progress.finish(element, s);
      throw;
    }
  });
}

bool any(const bool* flags, int64_t count) { return count && std::memchr(flags, true, count); }

template <class T>
double values_in(const std::vector<Blocks<T>>& groups) {
  double values = 0;
  for (const Blocks<T>& group : groups) values += static_cast<double>(group.costs) * group.rows * group.width;
  return values;
}

// A pinned coordinate's row was computed before its pivot was known. It has affected nothing else, but it may
// hold NaN, which the solves would spread.
template <class T>
void clear_pinned_rows(const Symbolic& symbolic, const bool* pinned, T* values) {
  for (const Supernode& node : symbolic.supernodes)
    for (int64_t i = 0; i < node.height; ++i)
      if (pinned[symbolic.permutation[symbolic.rows[node.rows_begin + i]]])
        for (int64_t j = 0; j < node.width; ++j) values[node.panel + j * node.height + i] = 0;
}

// Where a cost holds one block twice, its two sets of columns add up before they are squared.
template <class T>
void add_cross_terms(const Structure& structure, size_t g, const Blocks<T>& blocks, int64_t element,
                     T* diagonal) {
  const Group& group = structure.groups[g];
  for (const Repeat& repeat : structure.repeats[g]) {
    T* out =
        diagonal + structure.offsets[group.blocks[int64_t{repeat.cost} * group.slots + repeat.first_slot]];
    const T* row = blocks.of(element, repeat.cost);
    const int first = group.slot_columns[repeat.first_slot], second = group.slot_columns[repeat.second_slot];
    for (int i = 0; i < blocks.rows; ++i, row += blocks.width)
      for (int j = 0; j < group.slot_size(repeat.first_slot); ++j)
        out[j] += 2 * row[first + j] * row[second + j];
  }
  if (structure.repeats[g].empty()) return;
  for (int j = 0; j < structure.size(); ++j) diagonal[j] = std::max<T>(diagonal[j], 0);  // Cancellation.
}

}  // namespace

template <class T>
void Numeric<T>::matvec(const Structure& structure, Batch batch, const std::vector<Blocks<T>>& groups,
                        const T* x, const std::vector<T*>& out) {
  const int64_t size = structure.size();
  const int threads = useful_threads(batch, 4 * values_in(groups));
  const int64_t parts = batch.size < threads ? threads : 1;  // Of each element's costs.
  share_evenly(
      batch.size * parts, threads, [&] { return std::vector<T>(structure.reordered ? size : 0); },
      [&](int64_t item, std::vector<T>& reordered) {
        const int64_t element = item / parts, part = item % parts;
        const T* vector = x + element * size;
        for (size_t i = 0; i < reordered.size(); ++i) reordered[i] = vector[structure.unknowns[i]];
        if (structure.reordered) vector = reordered.data();
        for (size_t g = 0; g < groups.size(); ++g) {
          const int64_t costs = groups[g].costs, rows = groups[g].rows;
          SOLVER_DISPATCH(multiply(structure, structure.groups[g], costs * part / parts,
                                   costs * (part + 1) / parts, groups[g].of(element, 0), rows, vector,
                                   out[g] + element * costs * rows));
        }
      });
}

template <class T>
void Numeric<T>::rmatvec(const Structure& structure, Batch batch, const std::vector<Blocks<T>>& groups,
                         const std::vector<const T*>& residuals, T* gradients, T* diagonals) {
  const auto kernel = !diagonals   ? SOLVER_DISPATCH(multiply_transposed<T, true, false>)
                      : !gradients ? SOLVER_DISPATCH(multiply_transposed<T, false, true>)
                                   : SOLVER_DISPATCH(multiply_transposed<T, true, true>);
  const int64_t size = structure.size();
  share_evenly(
      batch.size, useful_threads(batch, 4 * values_in(groups)),
      [&] { return std::vector<T>(std::is_same_v<T, float> || structure.reordered ? 2 * size : 0); },
      [&](int64_t element, std::vector<T>& scratch) {
        std::fill(scratch.begin(), scratch.end(), T(0));
        T* gradient = gradients ? gradients + element * size : nullptr;
        T* diagonal = diagonals ? diagonals + element * size : nullptr;
        if (gradient) std::fill_n(gradient, size, T(0));
        if (diagonal) std::fill_n(diagonal, size, T(0));
        for (size_t g = 0; g < groups.size(); ++g) {
          const Blocks<T>& blocks = groups[g];
          const T* r = gradient ? residuals[g] + element * blocks.costs * blocks.rows : nullptr;
          kernel(structure, structure.groups[g], blocks.of(element, 0), blocks.rows, r, gradient, diagonal,
                 scratch.data());
          if (diagonal) add_cross_terms(structure, g, blocks, element, diagonal);
        }
        for (T* result : {gradient, diagonal}) {
          if (!result || !structure.reordered) continue;
          std::copy_n(result, size, scratch.data());
          for (int64_t i = 0; i < size; ++i) result[structure.unknowns[i]] = scratch[i];
        }
      });
}

template <class T>
void Numeric<T>::outer(const Structure& structure, Batch batch, const std::vector<Blocks<T>>& shapes,
                       const std::vector<std::vector<const T*>>& us, const std::vector<const T*>& vs,
                       const std::vector<T*>& out) {
  const int64_t size = structure.size();
  const int terms = static_cast<int>(vs.size());
  for (size_t g = 0; g < shapes.size(); ++g)
    prefer_huge_pages(out[g], sizeof(T) * batch.size * shapes[g].costs * shapes[g].rows * shapes[g].width);
  share_evenly(
      batch.size, useful_threads(batch, 4 * values_in(shapes)), [&] { return std::vector<T>(terms * size); },
      [&](int64_t element, std::vector<T>& reordered) {
        std::vector<const T*> left(terms), right(terms);
        for (int t = 0; t < terms; ++t) {
          right[t] = reordered.data() + t * size;
          for (int64_t i = 0; i < size; ++i)
            reordered[t * size + i] = vs[t][element * size + structure.unknowns[i]];
        }
        for (size_t g = 0; g < shapes.size(); ++g) {
          const int64_t first = element * shapes[g].costs * shapes[g].rows;
          for (int t = 0; t < terms; ++t) left[t] = us[t][g] + first;
          SOLVER_DISPATCH(outer_products(structure, structure.groups[g], shapes[g].rows, terms, left.data(),
                                         right.data(), out[g] + first * shapes[g].width));
        }
      });
}

template <class T>
void Numeric<T>::factor(const Symbolic& symbolic, Batch batch, const System<T>& system, T* values,
                        bool* singular, bool* ok) {
  const int64_t size = symbolic.size();
  const int threads =
      useful_threads(batch, symbolic.work + 4 * (values_in(system.groups) + values_in(system.hessians)));
  prefer_huge_pages(values, sizeof(T) * batch.size * symbolic.storage);
  std::fill_n(singular, batch.size * size, false);  // Until the end, it marks the fixed coordinates as well.
  const Supernode last = symbolic.supernodes.empty() ? Supernode{} : symbolic.supernodes.back();
  for (int64_t element = 0; element < batch.size; ++element)
    std::fill_n(values + element * symbolic.storage + last.panel + last.height * last.width, kPadding, T(0));
  sweep(
      symbolic, batch.size, threads, false, [&] { return FactorScratch<T>(symbolic.max_width); },
      [&](int64_t element, Task task, Progress* progress, FactorScratch<T>& scratch) {
        SOLVER_DISPATCH(factor_task(symbolic, task, system, element, values + element * symbolic.storage,
                                    singular, progress, scratch));
      });
  std::fill_n(ok, batch.size, true);
  if (!any(singular, batch.size * size)) return;
  share_evenly(
      batch.size, threads, [] { return 0; },
      [&](int64_t element, int) {
        bool* pinned = singular + element * size;
        if (!any(pinned, size)) return;
        clear_pinned_rows(symbolic, pinned, values + element * symbolic.storage);
        if (system.fixed)
          for (int64_t j = 0; j < size; ++j) pinned[j] &= !system.fixed[element * size + j];
        ok[element] = !any(pinned, size);
      });
}

template <class T>
void Numeric<T>::solve(const Symbolic& symbolic, Batch batch, const T* values, const T* rhs, int64_t columns,
                       T* x) {
  const int64_t size = symbolic.size(), chunks = (columns + kColumnsPerSolve - 1) / kColumnsPerSolve;
  const int64_t room = size * std::min<int64_t>(columns, kColumnsPerSolve);
  share_evenly(
      batch.size * chunks, useful_threads(batch, 16.0 * symbolic.storage * columns),
      [&] { return std::vector<T>(room + symbolic.max_height + kPadding); },
      [&](int64_t item, std::vector<T>& scratch) {
        const int64_t element = item / chunks, first = item % chunks * kColumnsPerSolve;
        const int count = static_cast<int>(std::min<int64_t>(kColumnsPerSolve, columns - first));
        const int64_t base = element * size * columns + first;
        const T* factor = values + element * symbolic.storage;
        T* vectors = scratch.data();
        for (int64_t c = 0; c < count; ++c)
          for (int64_t j = 0; j < size; ++j)
            vectors[c * size + j] = rhs[base + symbolic.permutation[j] * columns + c];
        SOLVER_DISPATCH(solve_forward(symbolic, factor, vectors, count, vectors + room));
        SOLVER_DISPATCH(solve_backward(symbolic, factor, vectors, count, vectors + room));
        for (int64_t c = 0; c < count; ++c)
          for (int64_t j = 0; j < size; ++j)
            x[base + symbolic.permutation[j] * columns + c] = vectors[c * size + j];
      });
}

template <class T>
void Numeric<T>::invert(const Symbolic& symbolic, Batch batch, const T* values,
                        const std::vector<int32_t>& columns, int size, T* inverse, T* out) {
  prefer_huge_pages(inverse, sizeof(T) * batch.size * symbolic.storage);
  std::vector<bool> needed(symbolic.supernodes.size());
  std::vector<int32_t> owners;
  for (int column : columns) {
    owners.push_back(symbolic.supernode_of_column(column));
    for (int64_t s = owners.back(); s >= 0 && !needed[s]; s = symbolic.supernodes[s].parent) needed[s] = true;
  }
  sweep(
      symbolic, batch.size, useful_threads(batch, symbolic.work), true, [] { return InverseScratch<T>(); },
      [&](int64_t element, Task task, Progress* progress, InverseScratch<T>& scratch) {
        for (int s = task.end - 1; s >= task.begin; --s) {
          if (!needed[s]) continue;
          const Supernode& node = symbolic.supernodes[s];
          const int64_t base = element * symbolic.storage;
          if (progress && node.parent >= 0) progress->wait(element, node.parent);
          SOLVER_DISPATCH(invert_supernode(symbolic, node, values + base, inverse + base, scratch));
          if (progress) progress->finish(element, s);
        }
      });
  for (int64_t element = 0; element < batch.size; ++element) {
    for (size_t b = 0; b < columns.size(); ++b) {
      const Supernode& node = symbolic.supernodes[owners[b]];
      const T* top =
          inverse + element * symbolic.storage + node.panel + (columns[b] - node.column) * (node.height + 1);
      for (int i = 0; i < size; ++i)
        for (int j = 0; j < size; ++j) *out++ = top[std::min(i, j) * node.height + std::max(i, j)];
    }
  }
}

template struct Numeric<float>;
template struct Numeric<double>;

}  // namespace solver
