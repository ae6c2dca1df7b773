// Assembles and factors one supernode, left-looking. Compiled once for each instruction set.

constexpr int kTileColumns = 9, kUpdatesAhead = 3;
constexpr int kTermsAhead = 12,
              kBytesAhead = 768;  // Costs are read in elimination order, which no hardware foresees.

// Sums one vector of rows and kWidth columns of a tile in registers.
template <class T, int kWidth>
struct SumTerms {
  static void run(const Symbolic& symbolic, const System<T>& system, int64_t element, const Tile& tile,
                  int column, T* out, int64_t stride) {
    const Term *terms = symbolic.terms.data(), *last = &symbolic.terms.back();
    const Blocks<T>* groups = system.groups.data();
    const Blocks<T>* hessians = system.hessians.empty() ? nullptr : system.hessians.data();
    for (int row = tile.row == tile.column ? column : 0; row < tile.height; row += kLanes<T>) {
      const Lanes lanes = first_lanes<T>(tile.height - row);
      Vector<T> sums[kWidth] = {}, totals[kWidth] = {};
      int room = kTermsInRun;
      const auto count_term = [&]() __attribute__((always_inline)) {
        if (!kCompensated<T> || --room) return;
        SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) sums[j] = add_run(totals[j], sums[j]);
        room = kTermsInRun;
      };
      for (const Term *term = terms + tile.terms_begin, *end = terms + tile.terms_end; term != end; ++term) {
        if (row == 0 && last - term >= kTermsAhead) {
          const Term& ahead = term[kTermsAhead];
          if (ahead.row == ahead.column) {
            const Blocks<T>& group = (hessians ? hessians : groups)[ahead.group];
            prefetch(group.of(element, ahead.cost),
                     std::min<int64_t>(kBytesAhead, sizeof(T) * group.rows * group.width));
          }
        }
        const Blocks<T>& group = groups[term->group];
        const int64_t width = group.width;
        if (hessians && hessians[term->group].rows) {
          const T* from = hessians[term->group].of(element, term->cost) + term->row + row;
          from += (term->column + column) * width;
          SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) sums[j] += load(from + j * width, lanes);
          count_term();
          if (!group.rows) continue;
        }
        const T* block = group.of(element, term->cost);
        const T* left = block + term->row + row;
        const T* right = block + term->column + column;
        for (int i = group.rows; i > 0; --i, left += width, right += width) {
          const Vector<T> v = load(left, lanes);
          SOLVER_UNROLL for (int j = 0; j < kWidth; ++j) sums[j] += v * right[j];
          count_term();
        }
      }
      SOLVER_UNROLL for (int j = 0; j < kWidth; ++j)
          store(out + j * stride + row, kCompensated<T> ? totals[j] + sums[j] : sums[j], lanes);
    }
  }
};

template <class T>
void assemble(const Symbolic& symbolic, const Supernode& node, const System<T>& system, int64_t element,
              T* panel) {
  std::memset(panel, 0, sizeof(T) * node.height * node.width);
  for (int64_t t = node.tiles_begin; t < node.tiles_end; ++t) {
    const Tile& tile = symbolic.tiles[t];
    for (int j = 0; j < tile.width; j += kTileColumns)
      with_count<SumTerms, T, kTileColumns>(tile.width - j, symbolic, system, element, tile, j,
                                            panel + (tile.column + j) * node.height + tile.row, node.height);
  }
}

// Sources lie all over the factor. Their records are fetched first, and their values some updates later.
template <class T>
SOLVER_INLINE void prefetch_updates(const Symbolic& symbolic, size_t u, const T* values) {
  if (u + 2 * kUpdatesAhead >= symbolic.updates.size()) return;
  __builtin_prefetch(&symbolic.supernodes[symbolic.updates[u + 2 * kUpdatesAhead].source].panel);
  const Update& update = symbolic.updates[u + kUpdatesAhead];
  const Supernode& source = symbolic.supernodes[update.source];
  if (source.width > kMostRows) return;  // A deep update's own work hides the wait.
  __builtin_prefetch(symbolic.rows.data() + source.rows_begin + update.row);
  for (int64_t k = 0; k < source.width; ++k)
    prefetch(values + source.panel + k * source.height + update.row,
             std::min<int64_t>(kBytesAhead, sizeof(T) * (source.height - update.row)));
}

// Factors a task's supernodes. With `progress`, other threads are working on the same element.
template <class T>
void factor_task(const Symbolic& symbolic, Task task, const System<T>& system, int64_t element, T* values,
                 bool* singular, Progress* progress, FactorScratch<T>& scratch) {
  const int64_t base = element * symbolic.size();
  // Assembly runs one supernode ahead, so that its masked stores have landed by the time that they are read.
  const auto prepare = [&](int s) {
    if (s == task.end) return;
    const Supernode& node = symbolic.supernodes[s];
    for (int j = 0; system.damping && j < node.width; j += 5)
      __builtin_prefetch(system.damping + base + symbolic.permutation[node.column + j]);
    assemble(symbolic, node, system, element, values + node.panel);
  };
  prepare(task.begin);
  for (int s = task.begin; s < task.end; ++s) {
    const Supernode& node = symbolic.supernodes[s];
    const int32_t* unknowns = symbolic.permutation.data() + node.column;
    T *panel = values + node.panel, *thresholds = scratch.thresholds.data();
    T** columns = scratch.columns.data();

    prepare(s + 1);
    for (int j = 0; j < node.width; ++j) {
      T& diagonal = panel[j * node.height + j];
      if (system.damping) diagonal += system.damping[base + unknowns[j]];
      // The floor keeps 1 / pivot finite; it comes second so that a NaN survives.
      thresholds[j] = std::max(system.tolerance * std::abs(diagonal), std::numeric_limits<T>::min());
      if (system.fixed && system.fixed[base + unknowns[j]])
        thresholds[j] = std::numeric_limits<T>::infinity();
    }

    for (int64_t u = node.updates_begin; u < node.updates_end; ++u) {
      prefetch_updates(symbolic, u, values);
      const Update& update = symbolic.updates[u];
      const Supernode& source = symbolic.supernodes[update.source];
      const int32_t* rows = symbolic.rows.data() + source.rows_begin + update.row;
      for (int j = 0; j < update.columns; ++j) columns[j] = panel + (rows[j] - node.column) * node.height;
      if (progress) progress->wait(element, update.source);
      const T* from = values + source.panel;
      subtract(Product<T>{from, source.height, from + update.row, source.height,
                          static_cast<int>(source.width), symbolic.runs.data() + update.runs_begin,
                          symbolic.runs.data() + update.runs_end, columns, update.columns, true});
    }

    factor_panel(panel, static_cast<int>(node.height), static_cast<int>(node.width), thresholds);
    for (int j = 0; j < node.width; ++j)
      if (panel[j * node.height + j] == 0) singular[base + unknowns[j]] = true;
    if (progress) progress->finish(element, s);
  }
}
