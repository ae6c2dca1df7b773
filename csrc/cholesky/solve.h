// Triangular solves. Compiled once for each instruction set.
//
// Each supernode works on a dense copy `x` of its rows of the vector.

// A solve reads each value of the factor once, in pieces too short for the hardware to see what comes next.
constexpr int64_t kValuesAhead = 256;

template <class T, int kWidth>
struct Forward {
  static void run(const T* top, int64_t stride, int rows, T* x) {
    const int64_t ahead = std::max(kValuesAhead, kColumns * stride);
    T solved[kWidth];
    SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) {
      T sum = x[j];
      SOLVER_UNROLL for (int k = 0; k < j; ++k) sum -= top[k * stride + j] * solved[k];
      const T scale = top[j * stride + j];
      x[j] = solved[j] = scale == 0 ? 0 : sum * scale;
    }
    for (int row = kWidth; row < rows; row += kLanes<T>) {
      Vector<T> sum = load(x + row);
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) __builtin_prefetch(top + j * stride + row + ahead);
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) sum -= load(top + j * stride + row) * solved[j];
      store(x + row, sum);
    }
  }
};

template <class T, int kWidth>
struct Backward {
  static void run(const T* top, int64_t stride, int rows, T* x) {
    const int64_t ahead = std::max(kValuesAhead, kColumns * stride);
    Vector<T> sums[kWidth] = {};
    for (int row = kWidth; row < rows; row += kLanes<T>) {
      const Lanes lanes = first_lanes<T>(rows - row);
      const Vector<T> known = load(x + row, lanes);
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) __builtin_prefetch(top + j * stride + row - ahead);
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) sums[j] += load(top + j * stride + row, lanes) * known;
    }
    T solved[kWidth];
    SOLVER_UNROLL for (int j = kWidth - 1; j >= 0; --j) {
      T sum = x[j] - sum_lanes<T>(sums[j]);
      SOLVER_UNROLL for (int k = kWidth - 1; k > j; --k) sum -= top[j * stride + k] * solved[k];
      const T scale = top[j * stride + j];
      x[j] = solved[j] = scale == 0 ? 0 : sum * scale;
    }
  }
};

// `vectors` holds `count` right-hand sides end to end, in elimination order; they share each panel while it
// is in cache. `x` has room for the tallest panel and the padding.
template <class T>
void solve_forward(const Symbolic& symbolic, const T* values, T* vectors, int count, T* x) {
  for (const Supernode& node : symbolic.supernodes) {
    const int32_t* rows = symbolic.rows.data() + node.rows_begin;
    const int height = static_cast<int>(node.height), width = static_cast<int>(node.width);
    for (int64_t c = 0; c < count; ++c) {
      T* vector = vectors + c * symbolic.size();
      // A column of the identity stays zero except on the way from its supernode to the root.
      if (std::all_of(vector + node.column, vector + node.column + width, [](T v) { return v == 0; }))
        continue;
      for (int i = 0; i < height; ++i) x[i] = vector[rows[i]];
      for (int j = 0; j < width; j += kColumns)
        with_count<Forward, T, kColumns>(width - j, values + node.panel + j * node.height + j, node.height,
                                         height - j, x + j);
      for (int i = 0; i < height; ++i) vector[rows[i]] = x[i];
    }
  }
}

template <class T>
void solve_backward(const Symbolic& symbolic, const T* values, T* vectors, int count, T* x) {
  for (size_t s = symbolic.supernodes.size(); s-- > 0;) {
    const Supernode& node = symbolic.supernodes[s];
    const int32_t* rows = symbolic.rows.data() + node.rows_begin;
    const int height = static_cast<int>(node.height), width = static_cast<int>(node.width);
    for (int64_t c = 0; c < count; ++c) {
      T* vector = vectors + c * symbolic.size();
      for (int i = 0; i < height; ++i) x[i] = vector[rows[i]];
      for (int j = (width - 1) / kColumns * kColumns; j >= 0; j -= kColumns)
        with_count<Backward, T, kColumns>(width - j, values + node.panel + j * node.height + j, node.height,
                                          height - j, x + j);
      for (int i = 0; i < width; ++i) vector[node.column + i] = x[i];
    }
  }
}
