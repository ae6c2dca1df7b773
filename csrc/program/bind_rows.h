// The transpose of reading rows by an index: see solver/_program/rows.py.
#pragma once

#include <algorithm>
#include <vector>

#include "common/launch.h"
#include "common/parallel.h"

namespace solver::program {

// out[b, index[k]] = the sum of those values[b, k], in order and in double, for rows of `size` numbers.
inline void sum_rows(pybind11::handle values, pybind11::handle index, pybind11::handle out, int64_t batch,
                     int64_t rows, int64_t size, int threads) {
  constexpr int64_t kValuesPerThread = 1 << 16;
  const Buffer places(index, "index");
  const int64_t count = places.size(), *to = places.as<const int64_t>(count);
  if (std::any_of(to, to + count, [&](int64_t row) { return row < 0 || row >= rows; }))
    throw std::invalid_argument("an index is out of range");
  with_dtype(Argument(values, "values"), [&](auto zero) {
    using T = decltype(zero);
    const T* const from = Buffer(values, "values").as<const T>(batch * count * size);
    T* const result = Buffer(out, "out").as<T>(batch * rows * size);
    const int64_t useful = std::min(batch, batch * count * size / kValuesPerThread);
    std::atomic<int64_t> next{0};
    pybind11::gil_scoped_release released;
    parallel(int(std::clamp<int64_t>(useful, 1, std::max(threads, 1))), [&](int) {
      std::vector<double> sums;
      for (int64_t element; (element = next++) < batch;) {
        sums.assign(rows * size, 0);
        const T* term = from + element * count * size;
        for (int64_t k = 0; k < count; ++k, term += size)
          for (int64_t i = 0; i < size; ++i) sums[to[k] * size + i] += term[i];
        std::copy(sums.begin(), sums.end(), result + element * rows * size);
      }
    });
  });
}

}  // namespace solver::program
