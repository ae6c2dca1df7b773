// Assembly and factorisation. Each level factors its panels, and then subtracts them from all later ones.
#include <cmath>
#include <limits>

#include "cuda/sums.cuh"

namespace solver::cuda {
namespace {

template <class T>
struct Assembly {
  using Value = T;
  const int32_t* tile_of_entry;
  const PlacedTile* tiles;
  const Term* terms;
  const Blocks<T>*groups, *hessians;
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
      if (hessians && hessians[term.group].rows && share.row == 0) {
        const Blocks<T> hessian = hessians[term.group];
        sum += block_of(hessian, element, term.cost)[(term.column + j) * hessian.width + term.row + i];
      }
      if (!groups) continue;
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

// Adds the damping, and notes what each pivot must exceed. The floor keeps 1 / pivot finite.
template <class T>
__global__ void damp(Factorisation plan, System<T> system, int64_t batch, T floor, T infinity, T* values) {
  const int64_t element = global_thread() / plan.size, column = global_thread() % plan.size;
  if (element >= batch) return;
  const int64_t unknown = element * plan.size + plan.permutation[column];
  values += element * plan.storage;
  T& diagonal = values[plan.diagonals[column]];
  if (system.damping) diagonal += system.damping[unknown];
  const T threshold = system.tolerance * std::fabs(diagonal);  // A NaN must survive.
  values[plan.panel_values + plan.size + column] = system.fixed && system.fixed[unknown] ? infinity
                                                   : threshold < floor                   ? floor
                                                                                         : threshold;
}

// One thread for each row of a slab. Every thread works out every pivot, and every slab of a panel its
// square, all with the same arithmetic: that costs no time, and saves a barrier for each column and a launch.
template <class T>
__global__ void __launch_bounds__(kSlabRows)
    factor_slabs(Factorisation plan, Level level, const bool* fixed, T* values, bool* singular, bool* ok) {
  const int slabs = level.slabs_end - level.slabs_begin, thread = threadIdx.x;
  const int64_t element = blockIdx.x / slabs;
  const Slab slab = plan.slabs[level.slabs_begin + blockIdx.x % slabs];
  const Panel panel = plan.panels[slab.panel];
  values += element * plan.storage;
  T* const scales = values + plan.panel_values + panel.column;
  T* const stored = values + panel.offset;
  T* const thresholds = shared<T>();
  T* const columns = thresholds + panel.width;  // kSlabRows x width, column-major.

  const bool in_square = thread < panel.width;
  const int row = in_square ? thread : thread + slab.row;
  const int length = in_square ? thread + 1 : row < panel.width + panel.below ? panel.width : 0;
  for (int j = 0; j < length; ++j) columns[j * kSlabRows + thread] = stored[int64_t{j} * panel.stride + row];
  if (in_square) thresholds[thread] = scales[plan.size + thread];

  T own_scale = 0;
  for (int j = 0; j < panel.width; ++j) {
    __syncthreads();
    if (j >= length) continue;
    T pivot = columns[j * kSlabRows + j], value = columns[j * kSlabRows + thread];
    for (int k = 0; k < j; ++k) {
      const T above = columns[k * kSlabRows + j];
      pivot -= above * above;
      value -= above * columns[k * kSlabRows + thread];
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
    singular[unknown] = own_scale == 0 && !(fixed && fixed[unknown]);
    if (singular[unknown]) ok[element] = false;  // Whoever else writes here writes the same.
  }
}

// A lane's entries of a patch: rows lane % 8 and 8 further, in four neighbouring columns.
constexpr int kLaneRows = 2, kLaneColumns = 4, kRowLanes = kPatch / kLaneRows;
static_assert(kRowLanes * kPatch / kLaneColumns == kWarp);

__device__ bool has(unsigned mask, int bit) { return mask >> bit & 1; }

// Where a source keeps this row of a patch. If it lacks the row, another will do: the result is not used.
__device__ int rank(unsigned mask, int bit) { return has(mask, bit) ? __popc(mask & ((1u << bit) - 1)) : 0; }

template <class T>
__device__ void add_product(const Product product, const T* values, int row, int column,
                            T (&sums)[kLaneRows][kLaneColumns]) {
  if (!(product.columns >> column & ((1 << kLaneColumns) - 1))) return;
  int left[kLaneRows], right[kLaneColumns];
  for (int i = 0; i < kLaneRows; ++i) left[i] = product.row + rank(product.rows, row + i * kRowLanes);
  for (int j = 0; j < kLaneColumns; ++j) right[j] = product.column + rank(product.columns, column + j);
  T dots[kLaneRows][kLaneColumns] = {};
  const T* source = values + product.source;
#pragma unroll 4
  for (int k = 0; k < product.depth; ++k, source += product.stride)
    for (int i = 0; i < kLaneRows; ++i)
      for (int j = 0; j < kLaneColumns; ++j) dots[i][j] += source[left[i]] * source[right[j]];
  for (int i = 0; i < kLaneRows; ++i)
    for (int j = 0; j < kLaneColumns; ++j)
      if (has(product.rows, row + i * kRowLanes) && has(product.columns, column + j))
        sums[i][j] += dots[i][j];
}

constexpr int kPatchesPerBlock = 4;  // With a warp for each.
constexpr int kWarpsPerLongPatch = 8;

// kWarps warps take turns at a patch's products. More than one make a thread block of their own.
template <class T, int kWarps>
__global__ void __launch_bounds__(kWarp*(kWarps > 1 ? kWarps : kPatchesPerBlock))
    update_patches(Factorisation plan, int first, int count, int64_t batch, T* values) {
  const int64_t task = global_thread() / (kWarp * kWarps), element = task / count;
  if (element >= batch) return;
  const Patch patch = plan.patches[first + task % count];
  const int lane = threadIdx.x % kWarp, turn = threadIdx.x / kWarp % kWarps;
  const int row = lane % kRowLanes, column = lane / kRowLanes * kLaneColumns;
  values += element * plan.storage;

  T sums[kLaneRows][kLaneColumns] = {};
  for (int p = patch.products_begin + turn; p < patch.products_end; p += kWarps)
    add_product(plan.products[p], values, row, column, sums);

  const auto part = [&](int warp, int i, int j) -> T& {
    return shared<T>()[((warp * kLaneRows + i) * kLaneColumns + j) * kWarp + lane];
  };
  if constexpr (kWarps > 1) {
    for (int i = 0; i < kLaneRows; ++i)
      for (int j = 0; j < kLaneColumns; ++j) part(turn, i, j) = sums[i][j];
    __syncthreads();
    if (turn > 0) return;
  }
  for (int i = 0; i < kLaneRows; ++i) {
    for (int j = 0; j < kLaneColumns; ++j) {
      for (int warp = 1; warp < kWarps; ++warp) sums[i][j] += part(warp, i, j);
      if (has(patch.rows, row + i * kRowLanes) && has(patch.columns, column + j))
        values[patch.offset + int64_t{column + j} * patch.stride + row + i * kRowLanes] -= sums[i][j];
    }
  }
}

}  // namespace

template <class T>
void factor(Stream stream, int64_t batch, const Factorisation& plan, const System<T>& system, T* values,
            bool* singular, bool* ok) {
  fill(stream, ok, true, batch);
  fill(stream, values, 0, batch * plan.storage * sizeof(T));
  sum_lists(stream, "assembling the system", batch, plan.entries,
            Assembly<T>{plan.tile_of_entry, plan.tiles, plan.terms, system.groups, system.hessians, values,
                        plan.storage});
  launch(stream, "damping the system", damp<T>, {divide_up(batch * plan.size, kSumThreads), kSumThreads},
         plan, system, batch, std::numeric_limits<T>::min(), std::numeric_limits<T>::infinity(), values);
  for (const Level* level = plan.levels; level != plan.levels_end; ++level) {
    launch(stream, "factoring panels", factor_slabs<T>,
           {batch * (level->slabs_end - level->slabs_begin), kSlabRows,
            (kSlabRows + 1) * level->width * sizeof(T)},
           plan, *level, system.fixed, values, singular, ok);
    const int short_ones = level->long_patches_begin - level->patches_begin;
    launch(stream, "updating panels", update_patches<T, 1>,
           {divide_up(batch * short_ones, kPatchesPerBlock), kWarp * kPatchesPerBlock}, plan,
           level->patches_begin, short_ones, batch, values);
    const int long_ones = level->patches_end - level->long_patches_begin;
    launch(stream, "updating panels", update_patches<T, kWarpsPerLongPatch>,
           {batch * long_ones, kWarp * kWarpsPerLongPatch, kWarpsPerLongPatch * kPatch * kPatch * sizeof(T)},
           plan, level->long_patches_begin, long_ones, batch, values);
  }
}

template void factor(Stream, int64_t, const Factorisation&, const System<float>&, float*, bool*, bool*);
template void factor(Stream, int64_t, const Factorisation&, const System<double>&, double*, bool*, bool*);

}  // namespace solver::cuda
