// The kernels of schur.h. for_each_isa.h includes this file once for each instruction set.

// Calls work(size), with the size as a constant where it is a pixel's, a point's, a pose's or a camera's, so
// that the short loops over it unroll.
template <class Work>
inline void with_size(int size, Work&& work) {
  if (size == 9) return work(std::integral_constant<int, 9>());
  if (size == 6) return work(std::integral_constant<int, 6>());
  if (size == 3) return work(std::integral_constant<int, 3>());
  if (size == 2) return work(std::integral_constant<int, 2>());
  work(size);
}

constexpr int kShortLanes = 4;  // Rows of 6 or 9 values would leave wider vectors half empty.

template <class T>
struct Short {
  typedef T Vector __attribute__((vector_size(kShortLanes * sizeof(T)), aligned(sizeof(T)), may_alias));
};
using Doubles = Short<double>::Vector;

// out (height x size) += a'b, for a (rows x height) and b (rows x size), whose rows are `stride` apart.
template <class T>
inline void add_product(double* __restrict out, int64_t out_stride, const T* a, const T* b, int64_t stride,
                        int rows, int height, int size) {
  with_size(size, [&](auto n) {
    with_size(rows, [&](auto count) {
      for (int i = 0; i < height; ++i, out += out_stride) {
        int j = 0;
        for (; j + kShortLanes <= n; j += kShortLanes) {
          Doubles sum = *(Doubles*)(out + j);
          for (int r = 0; r < count; ++r)
            sum += double{a[r * stride + i]} *
                   __builtin_convertvector(*(const typename Short<T>::Vector*)(b + r * stride + j), Doubles);
          *(Doubles*)(out + j) = sum;
        }
        for (; j < n; ++j)
          for (int r = 0; r < count; ++r) out[j] += double{a[r * stride + i]} * b[r * stride + j];
      }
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
        width((s.landmark_at[l + 1] - s.landmark_at[l]) / size - size),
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
  const auto pairs = s.pairs[row];
  return std::partition_point(pairs.begin(), pairs.end(), [&](auto& p) { return p.block < column; })->at;
}

// Sums U, and the diagonal blocks of E'E after it, over one part of the costs and of the landmarks.
template <class T>
void prepare_part(const SchurLayout& s, const SchurSystem<T>& system, int64_t part, double* values,
                  double* sums, bool* singular) {
  const Structure& structure = s.structure;
  for (size_t g = 0; g < structure.groups.size(); ++g) {
    const Group& group = structure.groups[g];
    for (int64_t k = part_start(s, part, group.costs); k < part_start(s, part + 1, group.costs); ++k) {
      const int32_t* blocks = group.blocks.data() + k * group.slots;
      for (int a = 0; a < group.slots; ++a)
        for (int b = 0; b < group.slots; ++b)
          if (s.start[blocks[a]] >= 0 && s.start[blocks[b]] >= 0)
            add_share(sums + pair_at(s, blocks[a], blocks[b]), group.slot_size(b), system.groups[g],
                      system.hessian, group, k, a, b);
    }
  }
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
      for (int slot = 0; slot < group.slots; ++slot) {
        const int32_t start = s.start[group.blocks[int64_t{use.cost} * group.slots + slot]];
        add_share(start < 0 ? lower : rows + column_of[start], start < 0 ? m.size : m.width,
                  system.groups[use.group], system.hessian, group, use.cost, use.slot, slot);
      }
    }
    for (int i = 0; i < m.size; ++i) lower[i * (m.size + 1)] += system.damping[m.unknowns[i]];
    factor_square(lower, m.size, m.unknowns, system.fixed, system.tolerance, singular,
                  [&](int i) { return lower[i * (m.size + 1)]; });
    solve_lower(lower, m.size, rows, m.width);
    for (const auto& link : s.links[l]) {
      add_product(sums + s.square_at[link.start], link.size, rows, rows, m.width, m.size, link.size,
                  link.size);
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
  const int64_t head = s.pair_values + s.square_values;
  prefer_huge_pages(values, sizeof(double) * s.storage());
  std::fill_n(values, head, 0.0);
  sum_over_parts(s, threads, head, values,
                 [&](int64_t part, double* sums) { prepare_part(s, system, part, values, sums, singular); });
  for (const int32_t block : s.kept) {
    const int n = s.structure.block_size(block);
    const int32_t* unknowns = &s.unknowns[s.start[block]];
    double *own = values + pair_at(s, block, block), *square = values + s.square_at[s.start[block]];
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
template <class Size>
inline void gather(const SchurLayout& s, int64_t l, const double* rows, int64_t width, Size size,
                   const double* x, double* __restrict t) {
  std::fill_n(t, int{size}, 0.0);
  for (const auto& link : s.links[l]) {
    with_size(link.size, [&](auto n) {
      for (int i = 0; i < size; ++i) {
        double sum = 0;
        for (int j = 0; j < n; ++j) sum += rows[i * width + j] * x[link.start + j];
        t[i] += sum;
      }
    });
    rows += link.size;
  }
}

// y -= E't
template <class Size>
inline void scatter(const SchurLayout& s, int64_t l, const double* rows, int64_t width, Size size,
                    const double* t, double* __restrict y) {
  for (const auto& link : s.links[l]) {
    with_size(link.size, [&](auto n) {
      for (int j = 0; j < n; ++j) {
        double sum = 0;
        for (int i = 0; i < size; ++i) sum += rows[i * width + j] * t[i];
        y[link.start + j] -= sum;
      }
    });
    rows += link.size;
  }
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
      with_size(m.size, [&](auto size) {
        gather(s, l, values + m.rows_at, m.width, size, x, t);
        scatter(s, l, values + m.rows_at, m.width, size, t, sums);
      });
    });
  });
}

inline void precondition(const SchurLayout& s, const double* values, const double* residual, double* step) {
  std::copy_n(residual, s.size(), step);
  for (const int32_t block : s.kept) {
    const int32_t start = s.start[block], n = s.structure.block_size(block);
    solve_lower(values + s.square_at[start], n, step + start, 1);
    solve_upper(values + s.square_at[start], n, step + start);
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
      with_size(m.size, [&](auto size) { scatter(s, l, values + m.rows_at, m.width, size, t, sums); });
    });
  });
}

inline void expand(const SchurLayout& s, int threads, const double* values, const double* reduced,
                   double* half) {
  for (int64_t i = 0; i < s.size(); ++i) half[s.unknowns[i]] = reduced[i];
  parallel_for(s.parts, threads, [&](int64_t part, int) {
    for_landmarks(s, part, [&](int64_t l, const Landmark& m, double* t) {
      with_size(m.size, [&](auto size) { gather(s, l, values + m.rows_at, m.width, size, reduced, t); });
      for (int i = 0; i < m.size; ++i) t[i] = half[m.unknowns[i]] - t[i];
      solve_upper(values + m.lower_at, m.size, t);
      for (int i = 0; i < m.size; ++i) half[m.unknowns[i]] = t[i];
    });
  });
}
