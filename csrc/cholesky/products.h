// Products with one batch element of a block Jacobian. Compiled once for each instruction set.

// Reads the unknowns of a group's costs in the order of their Jacobians' columns, a vector at a time. Narrow
// slots then share a vector, and a row of the Jacobian is read or written in whole vectors.
template <class T>
class Gather {
 public:
  Gather(const Structure& structure, const Group& group) : offsets_(structure.offsets.data()), group_(group) {
    for (int first = 0; first < group.width(); first += kLanes<T>) {
      for (int slot = 0; slot < group.slots; ++slot) {
        const int shift = first - group.slot_columns[slot];
        const int begin = std::max(0, -shift), end = std::min(kLanes<T>, group.slot_size(slot) - shift);
        if (begin < end) pieces_.push_back({slot, shift, Lanes(begin, end)});
      }
      starts_.push_back(static_cast<int>(pieces_.size()));
    }
  }

  // From this column on, which is a multiple of the lanes. Lanes past the last column are zero.
  SOLVER_INLINE Vector<T> operator()(const T* x, int64_t cost, int column) const {
    const int32_t* members = group_.blocks.data() + cost * group_.slots;
    const int* range = starts_.data() + column / kLanes<T>;
    Vector<T> v{};
    for (const Piece *p = pieces_.data() + range[0], *end = pieces_.data() + range[1]; p != end; ++p)
      v += load(x + offsets_[members[p->slot]] + p->shift, p->lanes);
    return v;
  }

 private:
  struct Piece {
    int slot, shift;  // Lane i holds entry shift + i of that slot's block.
    Lanes lanes;
  };

  const int32_t* offsets_;
  const Group& group_;
  std::vector<Piece> pieces_;
  std::vector<int> starts_{0};
};

// Some of the rows of each cost in [first, end).
template <class T, int kRows>
struct MultiplyCosts {
  static void run(const Gather<T>& gather, int64_t first, int64_t end, int64_t rows, int width,
                  const T* blocks, const T* x, T* out) {
    for (int64_t cost = first; cost < end; ++cost) {
      Vector<T> sums[kRows] = {};
      for (int j = 0; j < width; j += kLanes<T>) {
        const Lanes lanes = first_lanes<T>(width - j);
        const Vector<T> v = gather(x, cost, j);
        SOLVER_UNROLL for (int i = 0; i < kRows; ++i)
            __builtin_prefetch(blocks + (cost * rows + i) * width + j + kValuesAhead);
        SOLVER_UNROLL for (int i = 0; i < kRows; ++i) sums[i] +=
            load(blocks + (cost * rows + i) * width + j, lanes) * v;
      }
      SOLVER_UNROLL for (int i = 0; i < kRows; ++i) out[cost * rows + i] = sum_lanes<T>(sums[i]);
    }
  }
};

// Several passes over this many of a Jacobian's values find them in the first-level cache.
inline int64_t cached_costs(int64_t rows, int64_t width) {
  constexpr int64_t kCachedValues = 2048;
  return std::max<int64_t>(1, kCachedValues / std::max<int64_t>(1, rows * width));
}

template <class T>
void multiply(const Structure& structure, const Group& group, int64_t begin, int64_t end, const T* blocks,
              int rows, const T* x, T* out) {
  constexpr int kRows = 6;
  const Gather<T> gather(structure, group);
  const int width = group.width();
  for (int64_t first = begin, chunk = cached_costs(rows, width); first < end; first += chunk)
    for (int64_t i = 0; i < rows; i += kRows)
      with_count<MultiplyCosts, T, kRows>(rows - i, gather, first, std::min(end, first + chunk), rows, width,
                                          blocks + i * width, x, out + i);
}

// Adds J' r to `gradient` and the squared norms of J's columns to `diagonal`. For compensated sums, `carries`
// has room for two such vectors.
template <class T, bool kGradient, bool kDiagonal>
void multiply_transposed(const Structure& structure, const Group& group, const T* blocks, int rows,
                         const T* residuals, T* gradient, T* diagonal, T* carries) {
  const int64_t width = group.width(), slots = group.slots, chunk = cached_costs(rows, width);
  const int64_t ahead = chunk * rows * width;
  for (int64_t first = 0; first < group.costs; first += chunk) {
    const int64_t end = std::min(group.costs, first + chunk);
    for (int slot = 0; slot < slots; ++slot) {
      const int32_t* members = group.blocks.data() + slot;
      for_segments(group.slot_size(slot), [&](int j, auto length) {
        using Row = Segment<T, length>;
        const T* row = blocks + first * rows * width + group.slot_columns[slot] + j;
        // Successive costs often share a block, whose sums then stay in registers.
        for (int64_t cost = first, i = first * rows; cost < end;) {
          const int block = members[cost * slots];
          while (++cost < end && members[cost * slots] == block) continue;
          const int at = structure.offsets[block] + j;
          const auto add = [&](T* sums, int64_t carry_at, Row run) SOLVER_INLINE_LAMBDA {
            Row total = Row::at(sums + at);
            if constexpr (kCompensated<T>) {
              add_run(total, run + Row::at(carries + carry_at)).store(carries + carry_at);
            } else {
              total += run;
            }
            total.store(sums + at);
          };
          while (i < cost * rows) {
            Row products{}, squares{};
            for (const int64_t run_end = std::min(cost * rows, i + kTermsInRun); i < run_end;
                 ++i, row += width) {
              __builtin_prefetch(row + ahead);
              const Row v = Row::at(row);
              if constexpr (kGradient) products += v * residuals[i];
              if constexpr (kDiagonal) squares += v * v;
            }
            if constexpr (kGradient) add(gradient, at, products);
            if constexpr (kDiagonal) add(diagonal, structure.size() + at, squares);
          }
        }
      });
    }
  }
}

// Writes each cost's block of the sum of u v' over the terms, for u like the residuals and v like the
// unknowns.
template <class T, int kTerms>
struct OuterProducts {
  static void run(const Structure& structure, const Group& group, int rows, const T* const* us,
                  const T* const* vs, T* blocks) {
    const Gather<T> gather(structure, group);
    const int width = group.width();
    for (int64_t cost = 0; cost < group.costs; ++cost) {
      for (int j = 0; j < width; j += kLanes<T>) {
        Vector<T> right[kTerms];
        SOLVER_UNROLL for (int t = 0; t < kTerms; ++t) right[t] = gather(vs[t], cost, j);
        for (int64_t row = cost * rows; row < (cost + 1) * rows; ++row) {
          Vector<T> sum{};
          SOLVER_UNROLL for (int t = 0; t < kTerms; ++t) sum += right[t] * us[t][row];
          store(blocks + row * width + j, sum, first_lanes<T>(width - j));
        }
      }
    }
  }
};

template <class T>
void outer_products(const Structure& structure, const Group& group, int rows, int terms, const T* const* us,
                    const T* const* vs, T* blocks) {
  with_count<OuterProducts, T, kOuterTerms>(terms, structure, group, rows, us, vs, blocks);
}
