// Products with one batch element of a block Jacobian. Compiled once for each instruction set.

// `gathered` has room for one cost's unknowns.
template <class T>
void multiply(const Structure& structure, const Group& group, const T* block, int rows, const T* x, T* out,
              T* gathered) {
  const int width = group.width();
  const int32_t* member = group.blocks.data();
  for (int64_t cost = 0; cost < group.costs; ++cost) {
    for (int slot = 0; slot < group.slots; ++slot) {
      const T* from = x + structure.offsets[*member++];
      for (int j = group.slot_columns[slot]; j < group.slot_columns[slot + 1]; ++j) gathered[j] = *from++;
    }
    for (int i = 0; i < rows; ++i, block += width) {
      Vector<T> sum{};
      for (int j = 0; j < width; j += kLanes<T>) {
        const Lanes lanes = first_lanes<T>(width - j);
        sum += load(block + j, lanes) * load(gathered + j, lanes);
      }
      *out++ = sum_lanes<T>(sum);
    }
  }
}

// Adds J' r to `gradient` and the squared norms of J's columns to `diagonal`.
template <class T, bool kGradient, bool kDiagonal>
void multiply_transposed(const Structure& structure, const Group& group, const T* blocks, int rows,
                         const T* residuals, T* gradient, T* diagonal) {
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
          Vector<T> products{}, squares{};
          for (; i < cost * rows; ++i, row += width) {
            const Vector<T> v = load(row, lanes);
            if constexpr (kGradient) products += v * residuals[i];
            if constexpr (kDiagonal) squares += v * v;
          }
          const int at = structure.offsets[block] + j;
          if constexpr (kGradient) store(gradient + at, load(gradient + at, lanes) + products, lanes);
          if constexpr (kDiagonal) store(diagonal + at, load(diagonal + at, lanes) + squares, lanes);
        }
      }
    }
  }
}
