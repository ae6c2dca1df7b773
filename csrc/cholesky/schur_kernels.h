// The kernels of schur.h. for_each_isa.h includes this file once for each instruction set.

// clang-format off
#include "cholesky/simd.h"
#include "cholesky/segment.h"
// clang-format on

constexpr int64_t kValuesAhead = 256;  // The hardware alone does not fetch E fast enough.
constexpr int64_t kLinksAhead = 6;

// The values of thousands of cameras do not fit in the cache, so they are fetched a few links early.
SOLVER_INLINE const SchurLayout::Link& link_ahead(const SchurLayout& s, const SchurLayout::Link& link) {
  return (&link)[std::min<int64_t>(kLinksAhead, &s.links.items.back() - &link)];
}

SOLVER_INLINE void prefetch_ahead(const SchurLayout& s, const SchurLayout::Link& link, const double* vector) {
  const auto& ahead = link_ahead(s, link);
  __builtin_prefetch(vector + ahead.start);
  __builtin_prefetch(vector + ahead.start + ahead.size - 1);
}

// out (height x size) += a'b, for a (rows x height) and b (rows x size), whose rows are `stride` apart.
template <class T>
inline void add_product(double* out, int64_t out_stride, const T* a, const T* b, int64_t stride, int rows,
                        int height, int size) {
  for_rows(rows, [&](int r, auto depth) SOLVER_INLINE_LAMBDA {
    for_segments(size, [&](int j, auto length) SOLVER_INLINE_LAMBDA {
      add_outer_products<double, length, decltype(depth)::value, 1>(
          b + r * stride + j, stride, a + r * stride, stride, height,
          [&](int i) { return out + i * out_stride + j; });
    });
  });
}

// Adds one cost's share of the block between two of its slots.
template <class T>
inline void add_share(double* out, int64_t out_stride, const Blocks<T>& blocks, bool hessian,
                      const Group& group, int64_t cost, int first, int second) {
  const T* values = blocks.values + cost * blocks.rows * blocks.width;
  const int row = group.slot_columns[first], column = group.slot_columns[second];
  const int m = group.slot_size(first), n = group.slot_size(second);
  if (!hessian)
    return add_product(out, out_stride, values + row, values + column, blocks.width, blocks.rows, m, n);
  for (int i = 0; i < m; ++i)
    for (int j = 0; j < n; ++j) out[i * out_stride + j] += values[(row + i) * blocks.width + column + j];
}

// Cholesky in place, leaving reciprocals on the diagonal. A deleted coordinate's row and column are zero.
// `diagonal(i)` is the entry against which pivot i is judged.
template <class Diagonal>
inline void factor_square(double* a, int n, const int32_t* unknowns, const bool* fixed, double tolerance,
                          bool* singular, Diagonal&& diagonal) {
  for (int i = 0; i < n; ++i) {
    double* row = a + i * n;
    const double threshold = tolerance * std::abs(diagonal(i));
    for (int j = 0; j <= i; ++j) {
      for (int k = 0; k < j; ++k) row[j] -= row[k] * a[j * n + k];
      if (j < i) row[j] = a[j * n + j] ? row[j] * a[j * n + j] : 0;
    }
    const bool held = fixed[unknowns[i]], regular = row[i] > threshold;
    singular[unknowns[i]] = !held && !regular;
    if (held || !regular)
      std::fill_n(row, i + 1, 0.0);
    else
      row[i] = 1 / std::sqrt(row[i]);
  }
}

// x = L^-1 x, for x (n x width).
inline void solve_lower(const double* lower, int n, double* x, int64_t width) {
  for (int i = 0; i < n; ++i) {
    double* __restrict row = x + i * width;
    for (int k = 0; k < i; ++k)
      for (int64_t j = 0; j < width; ++j) row[j] -= lower[i * n + k] * x[k * width + j];
    const double pivot = lower[i * n + i];
    for (int64_t j = 0; j < width; ++j) row[j] = pivot ? row[j] * pivot : 0;
  }
}

inline void solve_upper(const double* lower, int n, double* x) {
  for (int i = n - 1; i >= 0; --i) {
    for (int k = i + 1; k < n; ++k) x[i] -= lower[k * n + i] * x[k];
    x[i] *= lower[i * n + i];
  }
}

struct Landmark {
  int size;
  int64_t width, lower_at, rows_at;
  const int32_t* unknowns;

  Landmark(const SchurLayout& s, int64_t l)
      : size(s.structure.block_size(s.landmarks[l])),
        width(s.widths[l]),
        lower_at(s.landmark_at[l]),
        rows_at(lower_at + size * size),
        unknowns(&s.structure.unknowns[s.structure.offsets[s.landmarks[l]]]) {}
};

// Calls work(part, own) for each part, and adds the `size` values that it leaves in `own` to `total`.
template <class Work>
inline void sum_over_parts(const SchurLayout& s, int threads, int64_t size, double* total, Work&& work) {
  std::vector<double> sums(s.parts * size);
  parallel_for(s.parts, threads, [&](int64_t part, int) { work(part, sums.data() + part * size); });
  for (int part = 0; part < s.parts; ++part)
    for (int64_t i = 0; i < size; ++i) total[i] += sums[part * size + i];
}

inline int64_t part_start(const SchurLayout& s, int64_t part, int64_t count) {
  return count * part / s.parts;
}

// Calls work(l, landmark, scratch) for the landmarks of one part.
template <class Work>
inline void for_landmarks(const SchurLayout& s, int64_t part, Work&& work) {
  std::vector<double> scratch;
  const int64_t count = s.landmarks.size(), end = part_start(s, part + 1, count);
  for (int64_t l = part_start(s, part, count); l < end; ++l) {
    const Landmark m(s, l);
    scratch.resize(m.size);
    work(l, m, scratch.data());
  }
}

inline int64_t pair_at(const SchurLayout& s, int32_t row, int32_t column) {
  if (row == column) return s.diagonal_at[row];
  const auto pairs = s.pairs[row];
  return std::partition_point(pairs.begin(), pairs.end(), [&](auto& p) { return p.block < column; })->at;
}

// Adds one cost's share of U.
template <class T>
inline void add_kept(const SchurLayout& s, const SchurSystem<T>& system, int g, int64_t cost, double* sums) {
  const Group& group = s.structure.groups[g];
  const int32_t* blocks = group.blocks.data() + cost * group.slots;
  for (int a = 0; a < group.slots; ++a) {
    if (s.start[blocks[a]] < 0) continue;
    for (int b = 0; b < group.slots; ++b)
      if (s.start[blocks[b]] >= 0)
        add_share(sums + pair_at(s, blocks[a], blocks[b]), group.slot_size(b), system.groups[g],
                  system.hessian, group, cost, a, b);
  }
}

// Sums U, and the diagonal blocks of E'E, over one part of the landmarks and of the other costs.
template <class T>
void prepare_part(const SchurLayout& s, const SchurSystem<T>& system, int64_t part, double* values,
                  double* sums, bool* singular) {
  const Structure& structure = s.structure;
  const int64_t others = s.other_costs.size();
  for (int64_t k = part_start(s, part, others); k < part_start(s, part + 1, others); ++k)
    add_kept(s, system, s.other_costs[k].group, s.other_costs[k].cost, sums);
  std::vector<int32_t> column_of(s.size());
  const int64_t count = s.landmarks.size();
  for (int64_t l = part_start(s, part, count); l < part_start(s, part + 1, count); ++l) {
    const Landmark m(s, l);
    double *lower = values + m.lower_at, *rows = values + m.rows_at;
    std::fill(lower, values + s.landmark_at[l + 1], 0.0);
    int32_t column = 0;
    for (const auto& link : s.links[l]) column_of[link.start] = std::exchange(column, column + link.size);
    for (const Use& use : s.graph.uses[s.landmarks[l]]) {
      const Group& group = structure.groups[use.group];
      const int32_t* blocks = group.blocks.data() + int64_t{use.cost} * group.slots;
      const Blocks<T>& matrix = system.groups[use.group];
      prefetch(matrix.of(0, use.cost) + kValuesAhead, sizeof(T) * matrix.rows * matrix.width);
      if (std::find(blocks, blocks + use.slot, blocks[use.slot]) == blocks + use.slot)  // Once for each cost.
        add_kept(s, system, use.group, use.cost, sums);
      for (int slot = 0; slot < group.slots; ++slot) {
        const int32_t start = s.start[blocks[slot]];
        add_share(start < 0 ? lower : rows + column_of[start], start < 0 ? m.size : m.width, matrix,
                  system.hessian, group, use.cost, use.slot, slot);
      }
    }
    for (int i = 0; i < m.size; ++i) lower[i * (m.size + 1)] += system.damping[m.unknowns[i]];
    factor_square(lower, m.size, m.unknowns, system.fixed, system.tolerance, singular,
                  [&](int i) { return lower[i * (m.size + 1)]; });
    solve_lower(lower, m.size, rows, m.width);
    for (const auto& link : s.links[l]) {
      const auto& ahead = link_ahead(s, link);
      prefetch(sums + ahead.diagonal_at, 2 * sizeof(double) * ahead.size * ahead.size);
      add_product(sums + link.diagonal_at + link.size * link.size, link.size, rows, rows, m.width, m.size,
                  link.size, link.size);
      rows += link.size;
    }
  }
}

// Zeroes what U and E hold of the deleted reduced unknowns, which may be NaN.
template <class Deleted>
void zero_entries(const SchurLayout& s, int threads, double* values, Deleted&& deleted) {
  for (const int32_t block : s.kept)
    for (const auto& pair : s.pairs[block]) {
      const int n = s.structure.block_size(block), m = s.structure.block_size(pair.block);
      for (int i = 0; i < n * m; ++i)
        if (deleted(s.start[block] + i / m) || deleted(s.start[pair.block] + i % m)) values[pair.at + i] = 0;
    }
  parallel_for(s.parts, threads, [&](int64_t part, int) {
    for_landmarks(s, part, [&](int64_t l, const Landmark& m, double*) {
      double* column = values + m.rows_at;
      for (const auto& link : s.links[l])
        for (int j = 0; j < link.size; ++j, ++column)
          if (deleted(link.start + j))
            for (int i = 0; i < m.size; ++i) column[i * m.width] = 0;
    });
  });
}

template <class T>
void prepare(const SchurLayout& s, int threads, const SchurSystem<T>& system, double* values,
             bool* singular) {
  const int64_t head = s.landmark_at[0];
  prefer_huge_pages(values, sizeof(double) * s.storage());
  std::fill_n(values, head, 0.0);
  sum_over_parts(s, threads, head, values,
                 [&](int64_t part, double* sums) { prepare_part(s, system, part, values, sums, singular); });
  for (const int32_t block : s.kept) {
    const int n = s.structure.block_size(block);
    const int32_t* unknowns = &s.unknowns[s.start[block]];
    double *own = values + s.diagonal_at[block], *square = own + n * n;
    for (int i = 0; i < n; ++i) own[i * (n + 1)] += system.damping[unknowns[i]];
    for (int i = 0; i < n * n; ++i) square[i] = own[i] - square[i];
    factor_square(square, n, unknowns, system.fixed, system.tolerance, singular,
                  [&](int i) { return own[i * (n + 1)]; });
  }
  const auto deleted = [&](int32_t i) { return system.fixed[s.unknowns[i]] || singular[s.unknowns[i]]; };
  for (int32_t i = 0; i < s.size(); ++i)
    if (deleted(i)) return zero_entries(s, threads, values, deleted);
}

// t = E x
inline void gather(const SchurLayout& s, int64_t l, const Landmark& m, const double* values, const double* x,
                   double* t) {
  for_rows(m.size, [&](int first, auto count) SOLVER_INLINE_LAMBDA {
    constexpr int kCount = count;
    const double* rows = values + m.rows_at + first * m.width;
    Accumulator<double> sums[kCount] = {};
    for (const auto& link : s.links[l]) {
      prefetch_ahead(s, link, x);
      for_segments(link.size, [&](int j, auto length) SOLVER_INLINE_LAMBDA {
        using Row = Segment<double, length>;
        const Row v = Row::at(x + link.start + j);
        SOLVER_UNROLL for (int i = 0; i < kCount; ++i) {
          __builtin_prefetch(rows + i * m.width + j + kValuesAhead);
          sums[i].accumulate(Row::at(rows + i * m.width + j) * v);
        }
      });
      rows += link.size;
    }
    SOLVER_UNROLL for (int i = 0; i < kCount; ++i) t[first + i] = sums[i].sum();
  });
}

// y -= E't
inline void scatter(const SchurLayout& s, int64_t l, const Landmark& m, const double* values, const double* t,
                    double* y) {
  for_rows(m.size, [&](int first, auto count) SOLVER_INLINE_LAMBDA {
    const double* rows = values + m.rows_at + first * m.width;
    for (const auto& link : s.links[l]) {
      prefetch_ahead(s, link, y);
      for_segments(link.size, [&](int j, auto length) SOLVER_INLINE_LAMBDA {
        add_outer_products<double, length, decltype(count)::value, -1>(
            rows + j, m.width, t + first, 1, 1, [&](int) { return y + link.start + j; });
      });
      rows += link.size;
    }
  });
}

inline void multiply(const SchurLayout& s, int threads, const double* values, const double* x, double* y) {
  std::fill_n(y, s.size(), 0.0);
  for (const int32_t block : s.kept)
    for (const auto& pair : s.pairs[block]) {
      const int n = s.structure.block_size(block), m = s.structure.block_size(pair.block);
      for (int i = 0; i < n; ++i)
        for (int j = 0; j < m; ++j)
          y[s.start[block] + i] += values[pair.at + i * m + j] * x[s.start[pair.block] + j];
    }
  sum_over_parts(s, threads, s.size(), y, [&](int64_t part, double* sums) {
    for_landmarks(s, part, [&](int64_t l, const Landmark& m, double* t) {
      gather(s, l, m, values, x, t);
      scatter(s, l, m, values, t, sums);
    });
  });
}

inline void precondition(const SchurLayout& s, const double* values, const double* residual, double* step) {
  std::copy_n(residual, s.size(), step);
  for (const int32_t block : s.kept) {
    const int32_t start = s.start[block], n = s.structure.block_size(block);
    const double* lower = values + s.diagonal_at[block] + n * n;
    solve_lower(lower, n, step + start, 1);
    solve_upper(lower, n, step + start);
  }
}

inline void reduce(const SchurLayout& s, int threads, const double* values, const double* rhs,
                   double* reduced, double* half) {
  for (int64_t i = 0; i < s.size(); ++i) reduced[i] = rhs[s.unknowns[i]], half[s.unknowns[i]] = 0;
  sum_over_parts(s, threads, s.size(), reduced, [&](int64_t part, double* sums) {
    for_landmarks(s, part, [&](int64_t l, const Landmark& m, double* t) {
      for (int i = 0; i < m.size; ++i) t[i] = rhs[m.unknowns[i]];
      solve_lower(values + m.lower_at, m.size, t, 1);
      for (int i = 0; i < m.size; ++i) half[m.unknowns[i]] = t[i];
      prefetch(values + m.lower_at + kValuesAhead, sizeof(double) * m.size * (m.size + m.width));
      scatter(s, l, m, values, t, sums);
    });
  });
}

inline void expand(const SchurLayout& s, int threads, const double* values, const double* reduced,
                   double* half) {
  for (int64_t i = 0; i < s.size(); ++i) half[s.unknowns[i]] = reduced[i];
  parallel_for(s.parts, threads, [&](int64_t part, int) {
    for_landmarks(s, part, [&](int64_t l, const Landmark& m, double* t) {
      gather(s, l, m, values, reduced, t);
      for (int i = 0; i < m.size; ++i) t[i] = half[m.unknowns[i]] - t[i];
      solve_upper(values + m.lower_at, m.size, t);
      for (int i = 0; i < m.size; ++i) half[m.unknowns[i]] = t[i];
    });
  });
}
