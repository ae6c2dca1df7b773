// The look-ups of lookup.h on one block of instances. Included once for each instruction set, by kernels.h.

template <class T, int kVectors>
struct Lookups {
  using M = Math<T>;
  using V = typename M::V;
  static constexpr int kLanes = kVectors * M::kLanes;

  __attribute__((noinline)) static void run(const Instruction& at, const Access access,
                                            const Workspace<T>& space) {
    const auto lanes = [&](int number) { return space.registers + ptrdiff_t(number) * kLanes; };
    T* const target = lanes(at.target);
    const T *a = lanes(at.a), *b = lanes(at.b), *c = lanes(access.third);
    if (at.op == Op::kLocate) {
      for (int lane = 0; lane < kLanes; ++lane) target[lane] = locate(access, a[lane], b[lane]);
      return;
    }
    const Rows<const T>& tables = space.operands[access.table];
    const bool shared = tables.spread == Spread::kUniform;
    if (at.op == Op::kRead) {
      const auto read_all = [&](auto table_of) {
        for (int lane = 0; lane < kLanes; ++lane) {
          const int64_t later = same_bits<Address<T>>(a[lane]) + int64_t(access.offset) + access.step;
          __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(table_of(lane)) + later * sizeof(T)));
          target[lane] = read(access, table_of(lane), a[lane]);
        }
      };
      shared ? read_all([table = tables.first](int) { return table; }) : tables.visit(read_all);
    } else if (shared) {
      nearest_in_one_table(access, tables.first, {(const V*)a, (const V*)b, (const V*)c}, (V*)target);
    } else {
      tables.visit([&](auto table_of) {
        for (int lane = 0; lane < space.active; ++lane)
          target[lane] = nearest(access, table_of(lane), a[lane], b[lane], c[lane]);
      });
      std::fill(target + space.active, target + kLanes, target[space.active - 1]);
    }
  }

  static void nearest_in_one_table(const Access& rows, const T* table, const V* const (&point)[3],
                                   V* target) {
    V least[kVectors], found[kVectors] = {};
    for (V& x : least) x = M::all(INFINITY);
    for (int32_t row = 0; row < rows.size; ++row) {
      const T* entry = table + rows.offset + row * rows.stride;
      V distances[kVectors] = {};
      for (int k = 0; k < rows.width; ++k)
        for (int u = 0; u < kVectors; ++u) {
          const V difference = entry[k * rows.step] - point[k][u];
          distances[u] += M::fma(difference, difference, V{});
        }
      for (int u = 0; u < kVectors; ++u) {
        const V distance = distances[u] == distances[u] ? distances[u] : M::all(-1);
        found[u] = distance < least[u] ? M::all(T(row)) : found[u];
        least[u] = distance < least[u] ? distance : least[u];
      }
    }
    for (int u = 0; u < kVectors; ++u) target[u] = found[u];
  }
};
