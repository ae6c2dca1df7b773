// Products with a block Jacobian, and sums of indexed rows.
#include "cuda/sums.cuh"

namespace solver::cuda {
namespace {

template <class T>
struct RowTimesVector {
  using Value = T;
  Blocks<T> group;
  const int32_t* columns;
  const T* x;
  int64_t size;
  T* out;

  __device__ int64_t length(int64_t) const { return group.width; }
  __device__ T partial(int64_t element, int64_t row, Share share) const {
    const T* values = block_of(group, element, 0) + row * group.width;
    const int32_t* unknowns = columns + row / group.rows * group.width;
    Accumulator sum = 0;
    for (int64_t j = share.first(); j < group.width; j += share.step())
      sum += values[j] * x[element * size + unknowns[j]];
    return static_cast<T>(sum);
  }
  __device__ void store(int64_t element, int64_t row, T total) const {
    out[element * group.costs * group.rows + row] = total;
  }
};

// The gradient and the diagonal share a launch: elements from `gradients` on stand for the diagonal's.
template <class T>
struct ByUnknown {
  using Value = T;
  Groups<T> groups;
  ItemLists<Column> columns;
  int64_t gradients;
  T *gradient_out, *diagonal_out;

  __device__ int64_t length(int64_t unknown) const {
    return columns.starts[unknown + 1] - columns.starts[unknown];
  }
  __device__ T partial(int64_t element, int64_t unknown, Share share) const {
    return element < gradients ? gradient(element, unknown, share)
                               : diagonal(element - gradients, unknown, share);
  }
  __device__ void store(int64_t element, int64_t unknown, T total) const {
    if (element < gradients)
      gradient_out[element * columns.outputs.count + unknown] = total;
    else
      diagonal_out[(element - gradients) * columns.outputs.count + unknown] = total;
  }

  __device__ T gradient(int64_t element, int64_t unknown, Share share) const {
    const Column* uses = columns.items + columns.starts[unknown];
    Accumulator sum = 0;
    for (int64_t u = share.item, end = length(unknown); u < end; u += share.item_step) {
      const Blocks<T> group = groups[uses[u].group];
      const T* column = block_of(group, element, uses[u].cost) + uses[u].column;
      const T* residual = group.residuals + (element * group.costs + uses[u].cost) * group.rows;
      for (int64_t i = share.row; i < group.rows; i += share.row_step)
        sum += column[i * group.width] * residual[i];
    }
    return static_cast<T>(sum);
  }

  static __device__ bool same_cost(Column a, Column b) { return a.cost == b.cost && a.group == b.group; }

  // A cost that holds an unknown twice has the sum of two columns for it. The first use stands for both.
  __device__ T diagonal(int64_t element, int64_t unknown, Share share) const {
    const Column* uses = columns.items + columns.starts[unknown];
    Accumulator sum = 0;
    for (int64_t u = share.item, end = length(unknown); u < end; u += share.item_step) {
      const Column use = uses[u];
      if (u > 0 && same_cost(use, uses[u - 1])) continue;
      int64_t next = u + 1;
      while (next < end && same_cost(use, uses[next])) ++next;
      const Blocks<T> group = groups[use.group];
      for (int64_t i = share.row; i < group.rows; i += share.row_step) {
        const T* row = block_of(group, element, use.cost) + i * group.width;
        T value = row[use.column];
        for (int64_t repeat = u + 1; repeat < next; ++repeat) value += row[uses[repeat].column];
        sum += value * value;
      }
    }
    return static_cast<T>(sum);
  }
};

// An output is a row of the result and a column of it. For long lists, the column counts as part of the batch
// element, so that one table of long lists serves every width.
template <class T, bool kLong>
struct Rows {
  using Value = T;
  ItemLists<int32_t> lists;
  const T* in;
  int64_t count, width;
  T* out;

  struct Place {
    int64_t element, row, column;
  };
  __device__ Place place(int64_t element, int64_t output) const {
    return kLong ? Place{element / width, output, element % width}
                 : Place{element, output / width, output % width};
  }
  __device__ int64_t length(int64_t output) const {
    const int64_t row = place(0, output).row;
    return lists.starts[row + 1] - lists.starts[row];
  }
  __device__ T partial(int64_t element, int64_t output, Share share) const {
    const Place at = place(element, output);
    Accumulator sum = 0;
    for (int64_t i = int64_t{lists.starts[at.row]} + share.first(); i < lists.starts[at.row + 1];
         i += share.step())
      sum += in[(at.element * count + lists.items[i]) * width + at.column];
    return static_cast<T>(sum);
  }
  __device__ void store(int64_t element, int64_t output, T total) const {
    const Place at = place(element, output);
    out[(at.element * lists.outputs.count + at.row) * width + at.column] = total;
  }
};

}  // namespace

template <class T>
void Products<T>::multiply(Stream stream, int64_t batch, Blocks<T> group, const int32_t* columns, const T* x,
                           int64_t size, T* out) {
  const int64_t rows = group.costs * group.rows;
  sum_lists(stream, "multiplying by the Jacobian", batch, {rows, group.width > kLongList ? rows : 0, nullptr},
            RowTimesVector<T>{group, columns, x, size, out});
}

template <class T>
void Products<T>::sum_columns(Stream stream, int64_t batch, const Groups<T>& groups, ItemLists<Column> uses,
                              T* gradient, T* diagonal) {
  const int64_t gradients = gradient ? batch : 0, diagonals = diagonal ? batch : 0;
  sum_lists(stream, "summing the Jacobian's columns", gradients + diagonals, uses.outputs,
            ByUnknown<T>{groups, uses, gradients, gradient, diagonal});
}

template <class T>
void Products<T>::sum_rows(Stream stream, int64_t batch, ItemLists<int32_t> lists, const T* in, int64_t count,
                           int64_t width, T* out) {
  sum_short(stream, "summing rows", batch, lists.outputs.count * width,
            Rows<T, false>{lists, in, count, width, out});
  sum_long(stream, "summing rows", batch * width, lists.outputs, Rows<T, true>{lists, in, count, width, out});
}

template struct Products<float>;
template struct Products<double>;

}  // namespace solver::cuda
