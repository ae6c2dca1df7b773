// Assembly and factorisation. Each level factors its panels, and then subtracts them from all later ones.
#include <cmath>
#include <limits>

#include "cuda/levels.cuh"
#include "cuda/sums.cuh"

namespace solver::cuda {
namespace {

template <class T>
struct Assembly {
  using Value = T;
  const int32_t* tile_of_entry;
  const PlacedTile* tiles;
  const Term* terms;
  Groups<T> groups, hessians;
  T* values;
  int64_t storage;

  __device__ int64_t length(int64_t entry) const {
    const PlacedTile& tile = tiles[tile_of_entry[entry]];
    return tile.terms_end - tile.terms_begin;
  }
  __device__ T partial(int64_t element, int64_t entry, Share share) const {
    const PlacedTile tile = tiles[tile_of_entry[entry]];
    const int within = static_cast<int>(entry) - tile.first_entry;
    const int i = within % tile.height, j = within / tile.height;
    Accumulator sum = 0;
    for (int64_t t = int64_t{tile.terms_begin} + share.item; t < tile.terms_end; t += share.item_step) {
      const Term term = terms[t];
      if (hessians.size && hessians[term.group].rows && share.row == 0) {
        const Blocks<T> hessian = hessians[term.group];
        sum += block_of(hessian, element, term.cost)[(term.column + j) * hessian.width + term.row + i];
      }
      if (!groups.size) continue;
      const Blocks<T> group = groups[term.group];
      const T* block = block_of(group, element, term.cost);
      for (int64_t k = share.row; k < group.rows; k += share.row_step)
        sum += block[k * group.width + term.row + i] * block[k * group.width + term.column + j];
    }
    return static_cast<T>(sum);
  }
  __device__ void store(int64_t element, int64_t entry, T total) const {
    const PlacedTile tile = tiles[tile_of_entry[entry]];
    const int within = static_cast<int>(entry) - tile.first_entry;
    values[element * storage + tile.offset + int64_t{within / tile.height} * tile.stride +
           within % tile.height] = total;
  }
};

// Where the factorisation of a batch writes.
template <class T>
struct Results {
  T* values;
  const bool* fixed;
  bool *singular, *ok;
};

// Adds the damping, and notes what each pivot must exceed. The floor keeps 1 / pivot finite. One more thread
// than there are columns sets the element's status.
template <class T>
__global__ void damp(Factorisation plan, const T* damping, T tolerance, int64_t batch, T floor, T infinity,
                     Results<T> out) {
  const int64_t element = global_thread() / (plan.size + 1), column = global_thread() % (plan.size + 1);
  if (element >= batch) return;
  if (column == plan.size) {
    out.ok[element] = true;
    return;
  }
  const int64_t unknown = element * plan.size + plan.permutation[column];
  T* const values = out.values + element * plan.storage;
  T& diagonal = values[plan.diagonals[column]];
  if (damping) diagonal += damping[unknown];
  const T threshold = tolerance * std::fabs(diagonal);  // A NaN must survive.
  values[plan.panel_values + plan.size + column] = out.fixed && out.fixed[unknown] ? infinity
                                                   : threshold < floor             ? floor
                                                                                   : threshold;
}

// The shared memory of a team that factors a slab.
__host__ __device__ int slab_values(const Level& level) { return (kSlabRows + 1) * level.width; }

// One thread for each row of a slab. Every thread works out every pivot, and every slab of a panel its
// square, all with the same arithmetic: that costs no time, and saves a barrier for each column and a launch.
// A team whose slab lies beyond the level's is idle.
template <class T>
__device__ void factor_slab(const Factorisation& plan, const Level& level, int64_t element, int number,
                            int team, const Results<T>& out) {
  const int thread = threadIdx.x % kSlabRows;
  const Slab slab = number < level.slabs_end ? plan.slabs[number] : Slab{};
  const Panel panel = number < level.slabs_end ? plan.panels[slab.panel] : Panel{};
  T* const scales = out.values + element * plan.storage + plan.panel_values + panel.column;
  T* const stored = out.values + element * plan.storage + panel.offset;
  T* const thresholds = shared<T>() + (panel.width ? team * slab_values(level) : 0);
  T* const columns = thresholds + panel.width;  // kSlabRows x width, column-major.

  const bool in_square = thread < panel.width;
  const int row = in_square ? thread : thread + slab.row;
  const int length = in_square ? thread + 1 : row < panel.width + panel.below ? panel.width : 0;
  for (int j = 0; j < length; ++j) columns[j * kSlabRows + thread] = stored[int64_t{j} * panel.stride + row];
  if (in_square) thresholds[thread] = scales[plan.size + thread];

  T own_scale = 0;
  for (int j = 0; j < level.width; ++j) {
    __syncthreads();
    if (j >= length) continue;
    T pivot = columns[j * kSlabRows + j], value = columns[j * kSlabRows + thread];
    for (int k = 0; k < j; ++k) {
      const T above = columns[k * kSlabRows + j];
      pivot = std::fma(-above, above, pivot);
      value = std::fma(-above, columns[k * kSlabRows + thread], value);
    }
    const bool kept = pivot > thresholds[j];
    const T scale = kept ? std::sqrt(1 / pivot) : 0;
    if (thread == j)
      own_scale = scale;
    else
      columns[j * kSlabRows + thread] = kept ? value * scale : 0;
  }

  if (!in_square) {
    for (int j = 0; j < length; ++j)
      stored[int64_t{j} * panel.stride + row] = columns[j * kSlabRows + thread];
  } else if (slab.row == 0) {
    for (int j = 0; j < row; ++j) stored[int64_t{row} * panel.stride + j] = columns[j * kSlabRows + thread];
    scales[row] = own_scale;
    const int64_t unknown = element * plan.size + plan.permutation[panel.column + row];
    out.singular[unknown] = own_scale == 0 && !(out.fixed && out.fixed[unknown]);
    if (out.singular[unknown]) out.ok[element] = false;  // Whoever else writes here writes the same.
  }
}

template <class T>
__global__ void __launch_bounds__(kSlabRows) factor_slabs(Factorisation plan, Level level, Results<T> out) {
  const int slabs = level.slabs_end - level.slabs_begin;
  factor_slab(plan, level, blockIdx.x / slabs, level.slabs_begin + blockIdx.x % slabs, 0, out);
}

// A lane's entries of a patch: rows lane % 8 and 8 further, in four neighbouring columns.
constexpr int kLaneRows = 2, kLaneColumns = 4, kRowLanes = kPatch / kLaneRows;
static_assert(kRowLanes * kPatch / kLaneColumns == kWarp);

__device__ bool has(unsigned mask, int bit) { return mask >> bit & 1; }

// Where a source keeps this row of a patch. If it lacks the row, another will do: the result is not used.
__device__ int rank(unsigned mask, int bit) { return has(mask, bit) ? __popc(mask & ((1u << bit) - 1)) : 0; }

template <class T>
__device__ void add_product(const Product product, int patch, const T* values, int row, int column,
                            T (&sums)[kLaneRows][kLaneColumns]) {
  if (!(product.columns >> column & ((1 << kLaneColumns) - 1))) return;
  const int first_row = product.row + patch * __popc(product.rows);
  int left[kLaneRows], right[kLaneColumns];
  for (int i = 0; i < kLaneRows; ++i) left[i] = first_row + rank(product.rows, row + i * kRowLanes);
  for (int j = 0; j < kLaneColumns; ++j) right[j] = product.column + rank(product.columns, column + j);
  T dots[kLaneRows][kLaneColumns] = {};
  const T* source = values + product.source;
#pragma unroll 4
  for (int k = 0; k < product.depth; ++k, source += product.stride)
    for (int i = 0; i < kLaneRows; ++i)
      for (int j = 0; j < kLaneColumns; ++j)
        dots[i][j] = std::fma(source[left[i]], source[right[j]], dots[i][j]);
  for (int i = 0; i < kLaneRows; ++i)
    for (int j = 0; j < kLaneColumns; ++j)
      if (has(product.rows, row + i * kRowLanes) && has(product.columns, column + j))
        sums[i][j] += dots[i][j];
}

constexpr int kPatchesPerBlock = 4;  // With a warp for each.
constexpr int kWarpsPerLongPatch = 8;

// Every strip has a patch or more, which leaves nothing to search where none has several.
__device__ Strip strip_of(const Factorisation& plan, const Strips& strips, int patch) {
  const int count = strips.end - strips.begin, spare = strips.patches - count;
  int low = patch > spare ? patch - spare : 0, high = patch < count ? patch : count - 1;
  while (low < high) {
    const int middle = high - (high - low) / 2;
    plan.strips[strips.begin + middle].first_patch <= patch ? low = middle : high = middle - 1;
  }
  return plan.strips[strips.begin + low];
}

// kWarps warps take turns at a patch's products. More than one make a thread block of their own.
template <class T, int kWarps>
__device__ void update_patch(const Factorisation& plan, const Strips& strips, int number, T* values) {
  const Strip strip = strip_of(plan, strips, number);
  const int patch = number - strip.first_patch;
  const int lane = threadIdx.x % kWarp, turn = threadIdx.x / kWarp % kWarps;
  const int row = lane % kRowLanes, column = lane / kRowLanes * kLaneColumns;

  T sums[kLaneRows][kLaneColumns] = {};
  for (int p = strip.products_begin + turn; p < strip.products_end; p += kWarps)
    add_product(plan.products[p], patch, values, row, column, sums);

  const auto part = [&](int warp, int i, int j) -> T& {
    return shared<T>()[((warp * kLaneRows + i) * kLaneColumns + j) * kWarp + lane];
  };
  if constexpr (kWarps > 1) {
    for (int i = 0; i < kLaneRows; ++i)
      for (int j = 0; j < kLaneColumns; ++j) part(turn, i, j) = sums[i][j];
    __syncthreads();
    if (turn > 0) return;
  }
  T* const target = values + strip.offset + patch * kPatch;
  for (int i = 0; i < kLaneRows; ++i) {
    for (int j = 0; j < kLaneColumns; ++j) {
      for (int warp = 1; warp < kWarps; ++warp) sums[i][j] += part(warp, i, j);
      if (has(strip.rows, row + i * kRowLanes) && has(strip.columns, column + j))
        target[int64_t{column + j} * strip.stride + row + i * kRowLanes] -= sums[i][j];
    }
  }
}

template <class T, int kWarps>
__global__ void __launch_bounds__(kWarp*(kWarps > 1 ? kWarps : kPatchesPerBlock))
    update_patches(Factorisation plan, Strips strips, int64_t batch, T* values) {
  const int64_t task = global_thread() / (kWarp * kWarps), element = task / strips.patches;
  if (element < batch)
    update_patch<T, kWarps>(plan, strips, task % strips.patches, values + element * plan.storage);
}

template <class T>
__host__ __device__ Tasks slab_tasks(const Level& level) {
  return {level.slabs_end - level.slabs_begin, kSlabRows, slab_values(level) * int{sizeof(T)}};
}

Tasks patch_tasks(const Level& level) { return {level.short_strips.patches, kWarp, 0}; }

template <class T>
__global__ void __launch_bounds__(kWalkThreads) factor_top(Factorisation plan, int first, Results<T> out) {
  const int64_t element = blockIdx.x;
  for (int number = first; number < plan.level_count; ++number) {
    const Level level = plan.levels[number];
    const int team = threadIdx.x / kSlabRows, teams = slab_tasks<T>(level).teams(blockDim.x);
    for (int slab = level.slabs_begin; slab < level.slabs_end; slab += teams) {
      factor_slab(plan, level, element, team < teams ? slab + team : level.slabs_end, team, out);
      __syncthreads();
    }
    for (int patch = threadIdx.x / kWarp; patch < level.short_strips.patches; patch += blockDim.x / kWarp)
      update_patch<T, 1>(plan, level.short_strips, patch, out.values + element * plan.storage);
    __syncthreads();
  }
}

template <class T>
int64_t rounds(const Level& level) {
  if (level.long_strips.patches) return INT64_MAX;
  return std::max(slab_tasks<T>(level).rounds(), patch_tasks(level).rounds());
}

}  // namespace

template <class T>
void factor(Stream stream, int64_t batch, const Factorisation& plan, const System<T>& system, T* values,
            bool* singular, bool* ok) {
  const Results<T> out{values, system.fixed, singular, ok};
  fill(stream, values, 0, batch * plan.storage * sizeof(T));
  sum_lists(stream, "assembling the system", batch, plan.entries,
            Assembly<T>{plan.tile_of_entry, plan.tiles, plan.terms, system.groups, system.hessians, values,
                        plan.storage});
  launch(stream, "damping the system", damp<T>,
         {divide_up(batch * (plan.size + 1), kSumThreads), kSumThreads}, plan, system.damping,
         system.tolerance, batch, std::numeric_limits<T>::min(), std::numeric_limits<T>::infinity(), out);
  const int top = first_walked_level(plan, batch, rounds<T>);
  for (const Level* level = plan.host_levels; level != plan.host_levels + top; ++level) {
    launch(stream, "factoring panels", factor_slabs<T>,
           {batch * (level->slabs_end - level->slabs_begin), kSlabRows, slab_values(*level) * sizeof(T)},
           plan, *level, out);
    launch(stream, "updating panels", update_patches<T, 1>,
           {divide_up(batch * level->short_strips.patches, kPatchesPerBlock), kWarp * kPatchesPerBlock}, plan,
           level->short_strips, batch, values);
    launch(stream, "updating panels", update_patches<T, kWarpsPerLongPatch>,
           {batch * level->long_strips.patches, kWarp * kWarpsPerLongPatch,
            kWarpsPerLongPatch * kPatch * kPatch * sizeof(T)},
           plan, level->long_strips, batch, values);
  }
  Grid grid{top < plan.level_count ? batch : 0, 0};
  for (int level = top; level < plan.level_count; ++level) {
    slab_tasks<T>(plan.host_levels[level]).make_room(grid);
    patch_tasks(plan.host_levels[level]).make_room(grid);
  }
  launch(stream, "factoring the top levels", factor_top<T>, grid, plan, top, out);
}

template void factor(Stream, int64_t, const Factorisation&, const System<float>&, float*, bool*, bool*);
template void factor(Stream, int64_t, const Factorisation&, const System<double>&, double*, bool*, bool*);

}  // namespace solver::cuda
