// Products with one batch element of a block Jacobian. Compiled once for each instruction set.

template <class T, int kRows>
struct MultiplyCost {
  static SOLVER_INLINE void run(const Structure& structure, const Group& group, const int32_t* members,
                                const T* block, const T* x, T* out) {
    const int64_t width = group.width();
    Vector<T> sums[kRows] = {};
    for (int slot = 0; slot < group.slots; ++slot) {
      const T *from = x + structure.offsets[members[slot]], *columns = block + group.slot_columns[slot];
      for (int j = 0, size = group.slot_size(slot); j < size; j += kLanes<T>) {
        const Lanes lanes = first_lanes<T>(size - j);
        const Vector<T> v = load(from + j, lanes);
        SOLVER_UNROLL for (int i = 0; i < kRows; ++i) sums[i] += load(columns + i * width + j, lanes) * v;
      }
    }
    SOLVER_UNROLL for (int i = 0; i < kRows; ++i) out[i] = sum_lanes<T>(sums[i]);
  }
};

template <class T>
void multiply(const Structure& structure, const Group& group, const T* blocks, int rows, const T* x, T* out) {
  constexpr int kRows = 6;
  for (int64_t cost = 0; cost < group.costs; ++cost)
    for (int i = 0; i < rows; i += kRows)
      with_count<MultiplyCost, T, kRows>(rows - i, structure, group, group.blocks.data() + cost * group.slots,
                                         blocks + (cost * rows + i) * group.width(), x,
                                         out + cost * rows + i);
}

// Adds J' r to `gradient` and the squared norms of J's columns to `diagonal`. For compensated sums, `carries`
// has room for two such vectors.
template <class T, bool kGradient, bool kDiagonal>
void multiply_transposed(const Structure& structure, const Group& group, const T* blocks, int rows,
                         const T* residuals, T* gradient, T* diagonal, T* carries) {
  constexpr int64_t kCachedValues = 2048;
  const int64_t width = group.width(), slots = group.slots;
  const int64_t chunk = std::max<int64_t>(1, kCachedValues / std::max<int64_t>(1, rows * width));
  for (int64_t first = 0; first < group.costs; first += chunk) {
    const int64_t end = std::min(group.costs, first + chunk);
    for (int slot = 0; slot < slots; ++slot) {
      const int32_t* members = group.blocks.data() + slot;
      for (int j = 0; j < group.slot_size(slot); j += kLanes<T>) {
        const Lanes lanes = first_lanes<T>(group.slot_size(slot) - j);
        const T* row = blocks + first * rows * width + group.slot_columns[slot] + j;
        // Successive costs often share a block, whose sums then stay in registers.
        for (int64_t cost = first, i = first * rows; cost < end;) {
          const int block = members[cost * slots];
          while (++cost < end && members[cost * slots] == block) continue;
          const int at = structure.offsets[block] + j;
          const auto add = [&](T* sums, int64_t carry_at, Vector<T> run) __attribute__((always_inline)) {
            Vector<T> total = load(sums + at, lanes);
            if constexpr (kCompensated<T>) {
              store(carries + carry_at, add_run(total, run + load(carries + carry_at, lanes)), lanes);
            } else {
              total += run;
            }
            store(sums + at, total, lanes);
          };
          while (i < cost * rows) {
            Vector<T> products{}, squares{};
            for (const int64_t run_end = std::min(cost * rows, i + kTermsInRun); i < run_end;
                 ++i, row += width) {
              const Vector<T> v = load(row, lanes);
              if constexpr (kGradient) products += v * residuals[i];
              if constexpr (kDiagonal) squares += v * v;
            }
            if constexpr (kGradient) add(gradient, at, products);
            if constexpr (kDiagonal) add(diagonal, structure.size() + at, squares);
          }
        }
      }
    }
  }
}
