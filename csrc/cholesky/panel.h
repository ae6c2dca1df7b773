// Dense kernels on column-major panels. Compiled once for each instruction set.

// The accumulators of a product, kRowVectors x kColumns, nearly fill the register file.
constexpr int kColumns = 6;
constexpr int kRowVectors = kVectorBytes == 64 ? 4 : 2;

// target(map(i), column j) -= a(i, :) . b(j, :), where the runs give the rows i and their map.
// Loads from `a` may run up to a vector past the last row.
template <class T>
struct Product {
  const T* a;
  int64_t a_stride;
  const T* b;
  int64_t b_stride;
  int depth;
  const Run *runs, *runs_end;
  T* const* columns;
  int column_count;
  bool lower;  // Only i - (the first row) >= j is needed.
};

// Where the lanes of a few row vectors go: vector v has the pieces up to ends[v]. Subtracting each piece
// under a mask, straight from the accumulators, spares the buffer and the scatter pass that BLAS would need.
template <class T>
struct Pieces {
  int ends[kRowVectors];
  int offsets[kRowVectors * kLanes<T>];  // The target row of lane 0.
  Lanes lanes[kRowVectors * kLanes<T>];
};

template <int kVectors>
struct Rows {
  template <class T, int kWidth>
  struct Multiply {
    static SOLVER_INLINE void run(const Product<T>& p, const Pieces<T>& pieces, int row, int column) {
      Vector<T> sums[kVectors][kWidth] = {};
      const T *a = p.a + row, *b = p.b + column;
      const int64_t a_stride = p.a_stride, b_stride = p.b_stride;
      int k = p.depth;
      do {
        Vector<T> left[kVectors];
        SOLVER_UNROLL for (int v = 0; v < kVectors; ++v) left[v] = load(a + v * kLanes<T>);
        SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) {
          SOLVER_UNROLL for (int v = 0; v < kVectors; ++v) sums[v][j] += left[v] * b[j];
        }
        a += a_stride;
        b += b_stride;
      } while (--k);
      T* columns[kWidth];
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) columns[j] = p.columns[column + j];
      int piece = 0;
      SOLVER_UNROLL for (int v = 0; v < kVectors; ++v) {
        do {
          const int64_t offset = pieces.offsets[piece];
          const Lanes lanes = pieces.lanes[piece];
          Vector<T> old[kWidth];
          SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) old[j] = load(columns[j] + offset, lanes);
          SOLVER_UNROLL for (int j = 0; j < kWidth; ++j)
              store(columns[j] + offset, old[j] - sums[v][j], lanes);
        } while (++piece < pieces.ends[v]);
      }
    }
  };
};

template <class T, int kVectors>
struct MultiplyRows {
  static void run(const Product<T>& p, const Pieces<T>& pieces, int row, int columns) {
    for (int j = 0; j < columns; j += kColumns)
      with_count<Rows<kVectors>::template Multiply, T, kColumns>(columns - j, p, pieces, row, j);
  }
};

// A landmark's update has too few products for each value to repay the accumulators and their masks. Its rows
// of `a` stay in registers instead, and the target passes through.
template <class T, int kDepth>
struct SubtractShallow {
  static void run(const Product<T>& p) {
    const T *a = p.a, *b = p.b;
    T* const* targets = p.columns;
    const int64_t a_stride = p.a_stride, b_stride = p.b_stride;
    for (const Run* run = p.runs; run != p.runs_end; ++run)
      for_segments(run->length, [&](int start, auto length) SOLVER_INLINE_LAMBDA {
        const int64_t row = run->source_row + start, offset = run->target_row + start;
        const int columns =
            p.lower ? std::min<int>(p.column_count, row + length - p.runs->source_row) : p.column_count;
        add_outer_products<T, length, kDepth, -1>(a + row, a_stride, b, b_stride, columns,
                                                  [&](int j) { return targets[j] + offset; });
      });
  }
};

template <class T>
void subtract(const Product<T>& p) {
  if (p.depth <= kMostRows) return with_count<SubtractShallow, T, kMostRows>(p.depth, p);
  const Run* run = p.runs;
  const int first = run->source_row, end = p.runs_end[-1].source_row + p.runs_end[-1].length;
  Pieces<T> pieces;
  for (int row = first; row < end;) {
    // A last vector on its own would leave the multipliers idle, so share the rows evenly with it.
    const int left = (end - row + kLanes<T> - 1) / kLanes<T>;
    const int vectors = left == kRowVectors + 1 ? (left + 1) / 2 : std::min(left, kRowVectors), top = row;
    for (int v = 0, piece = 0; v < vectors; ++v) {
      const int base = row, limit = std::min(base + kLanes<T>, end);
      do {
        const int run_end = run->source_row + run->length, stop = std::min(run_end, limit);
        pieces.offsets[piece] = run->target_row - run->source_row + base;
        pieces.lanes[piece++] = Lanes(row - base, stop - base);
        run += stop == run_end;
        row = stop;
      } while (row < limit);
      pieces.ends[v] = piece;
    }
    const int columns = p.lower ? std::min(p.column_count, row - first) : p.column_count;
    with_count<MultiplyRows, T, kRowVectors>(vectors, p, pieces, top, columns);
  }
}

// c -= a b', for plain matrices.
template <class T>
void subtract(T* c, int64_t c_stride, const T* a, int64_t a_stride, const T* b, int64_t b_stride, int rows,
              int columns, int depth) {
  constexpr int kCached = 16 * kColumns;
  const Run all{0, 0, rows};
  T* targets[kCached];
  for (int j = 0; j < columns && rows > 0; j += kCached) {
    const int count = std::min(kCached, columns - j);
    for (int i = 0; i < count; ++i) targets[i] = c + (j + i) * c_stride;
    for (int k = 0; k < depth; k += kCached)
      subtract(Product<T>{a + k * a_stride, a_stride, b + j + k * b_stride, b_stride,
                          std::min(kCached, depth - k), &all, &all + 1, targets, count, false});
  }
}

// Factors kWidth columns that have had all their updates. `top` is the first one's diagonal entry. A pivot
// that is not above its threshold is pinned: its column, diagonal included, becomes zero.
template <class T, int kWidth>
struct FactorColumns {
  static void run(T* top, int64_t stride, int rows, const T* thresholds) {
    // The square is factored as L D L', which keeps the square roots off the chain of dependent operations.
    T square[kWidth][kWidth], ratios[kWidth][kWidth], scales[kWidth];
    bool kept[kWidth];
    SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) {
      SOLVER_UNROLL for (int i = j; i < kWidth; ++i) square[j][i] = top[j * stride + i];
    }
    SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) {
      kept[j] = square[j][j] > thresholds[j];
      if (__builtin_expect(!kept[j], 0)) {
        SOLVER_UNROLL for (int i = j; i < kWidth; ++i) square[j][i] = i == j;
      }
      const T inverse = 1 / square[j][j];
      scales[j] = kept[j] ? std::sqrt(inverse) : 0;
      top[j * stride + j] = scales[j];
      SOLVER_UNROLL for (int k = j + 1; k < kWidth; ++k) {
        ratios[j][k] = square[j][k] * inverse;
        top[j * stride + k] = square[j][k] * scales[j];
        SOLVER_UNROLL for (int i = k; i < kWidth; ++i) square[k][i] -= square[j][i] * ratios[j][k];
      }
    }
    for (int row = kWidth; row < rows; row += kLanes<T>) {
      const Lanes lanes = first_lanes<T>(rows - row);
      Vector<T> x[kWidth];
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) x[j] = load(top + j * stride + row, lanes);
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) {
        if (!kept[j]) x[j] = Vector<T>{};
        SOLVER_UNROLL for (int k = j + 1; k < kWidth; ++k) x[k] -= x[j] * ratios[j][k];
        store(top + j * stride + row, x[j] * scales[j], lanes);
      }
    }
  }
};

template <class T>
void factor_panel(T* panel, int height, int width, const T* thresholds) {
  for (int j = 0; j < width; j += kColumns) {
    T* top = panel + int64_t{j} * height + j;
    if (j)
      subtract(top, height, panel + j, height, panel + j, height, height - j, std::min(kColumns, width - j),
               j);
    with_count<FactorColumns, T, kColumns>(width - j, top, int64_t{height}, height - j, thresholds + j);
  }
}
