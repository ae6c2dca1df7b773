#include "cholesky/qr.h"

#include <cmath>
#include <limits>

#include "common/parallel.h"

namespace solver {
namespace {

template <class T>
constexpr T kError = 16 * std::numeric_limits<T>::epsilon();  // Relative, of a column.

template <class T>
T dot(const T* a, const T* b, int64_t count) {
  if (count > 256) return dot(a, b, count / 2) + dot(a + count / 2, b + count / 2, count - count / 2);
  T lanes[4] = {};
  for (; count >= 4; count -= 4, a += 4, b += 4)
    for (int i = 0; i < 4; ++i) lanes[i] += a[i] * b[i];
  for (int i = 0; i < count; ++i) lanes[0] += a[i] * b[i];
  return (lanes[0] + lanes[1]) + (lanes[2] + lanes[3]);
}

// One element's J, by columns, above `size` rows of zeros.
template <class T>
std::vector<T> dense_columns(const Structure& structure, const System<T>& system, int64_t element,
                             int64_t height) {
  std::vector<T> dense(height * structure.size());
  int64_t row = 0;
  for (size_t g = 0; g < system.groups.size(); ++g) {
    const Group& group = structure.groups[g];
    for (int64_t cost = 0; cost < group.costs; ++cost) {
      const T* entry = system.groups[g].of(element, cost);
      for (int i = 0; i < system.groups[g].rows; ++i, ++row)
        for (int slot = 0; slot < group.slots; ++slot) {
          const int32_t* unknowns =
              &structure.unknowns[structure.offsets[group.blocks[cost * group.slots + slot]]];
          for (int j = 0; j < group.slot_size(slot); ++j) dense[unknowns[j] * height + row] += *entry++;
        }
    }
  }
  return dense;
}

}  // namespace

template <class T>
void DenseQr<T>::factor(const Structure& structure, Batch batch, const System<T>& system, T* values,
                        bool* singular, bool* ok) {
  const int64_t size = structure.size();
  int64_t height = size;
  for (const Blocks<T>& group : system.groups) height += group.costs * group.rows;
  parallel_for(batch.size, batch.threads, [&](int64_t element, int) {
    std::vector<T> dense = dense_columns(structure, system, element, height);
    std::vector<T> diagonal(size), multiples(size);
    T* upper = values + element * size * size;
    std::fill_n(upper, size * size, T(0));
    ok[element] = true;
    for (int64_t j = 0, unknown = element * size; j < size; ++j, ++unknown) {
      T* column = &dense[j * height];
      if (system.damping) column[height - size + j] = std::sqrt(system.damping[unknown]);
      diagonal[j] = dot(column, column, height);
      for (int64_t i = 0; i < j; ++i) {
        if (upper[i * size + i] == 0) continue;
        const T* unit = &dense[i * height];
        const T share = upper[i * size + j] = dot(unit, column, height);
        for (int64_t k = 0; k < height; ++k) column[k] -= share * unit[k];
      }
      const T pivot = dot(column, column, height);
      T terms = diagonal[j];
      for (int64_t i = j; i-- > 0;) {  // Back-substitution.
        const T* row = upper + i * size;
        multiples[i] = row[i] * (row[j] - dot(row + i + 1, &multiples[i + 1], j - i - 1));
        terms += multiples[i] * multiples[i] * diagonal[i];
      }
      const T threshold = std::max(
          {system.tolerance * diagonal[j], kError<T> * kError<T> * terms, std::numeric_limits<T>::min()});
      const bool fixed = system.fixed && system.fixed[unknown];
      singular[unknown] = !fixed && !(pivot > threshold);
      ok[element] &= !singular[unknown];
      if (fixed || singular[unknown]) {
        for (int64_t i = 0; i < j; ++i) upper[i * size + j] = 0;
        continue;
      }
      const T scale = upper[j * size + j] = 1 / std::sqrt(pivot);
      for (int64_t k = 0; k < height; ++k) column[k] *= scale;
    }
  });
}

template <class T>
void DenseQr<T>::solve(const Structure& structure, Batch batch, const T* values, const T* rhs,
                       int64_t columns, T* x) {
  const int64_t size = structure.size();
  for (int64_t element = 0; element < batch.size; ++element) {
    const T* upper = values + element * size * size;
    for (int64_t column = 0; column < columns; ++column) {
      const int64_t first = element * size * columns + column;
      const auto entry = [&](int64_t j) -> T& { return x[first + j * columns]; };
      const auto settle = [&](int64_t j, T sum) {
        entry(j) = upper[j * size + j] == 0 ? 0 : sum * upper[j * size + j];
      };
      for (int64_t j = 0; j < size; ++j) {
        T sum = rhs[first + j * columns];
        for (int64_t i = 0; i < j; ++i) sum -= upper[i * size + j] * entry(i);
        settle(j, sum);
      }
      for (int64_t j = size; j-- > 0;) {
        T sum = entry(j);
        for (int64_t i = j + 1; i < size; ++i) sum -= upper[j * size + i] * entry(i);
        settle(j, sum);
      }
    }
  }
}

template struct DenseQr<float>;
template struct DenseQr<double>;

}  // namespace solver
