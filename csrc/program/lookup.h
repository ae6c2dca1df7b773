// The instructions that read a table in place. A table is an operand whose scalars are not loaded one by one.
// Shared by the CPU interpreter and the CUDA kernel, so it must stay compilable by nvcc.
//
// An address counts scalars from the start of a table. Its register holds the bits of an integer, since
// float32 cannot count beyond 2^24. Zero has the same bits either way, and -1 stands for any place outside
// the table.
#pragma once

#include <cstring>
#include <type_traits>

#include "program/instruction.h"

namespace solver::program {

// What is fixed about a look-up. Its instruction's field c is the number of this record.
struct Access {
  int32_t table;   // kRead, kNearest: the operand. In a graph, the table's node.
  int32_t offset;  // kRead: is added to the address. kNearest: the address of the first row.
  int32_t size;    // kLocate, kNearest: the length of the axis. kRead: the bound on the address.
  int32_t stride;  // kLocate, kNearest: the distance between neighbours along the axis.
  int32_t width;   // kNearest: the coordinates in a row, from 1 to 3.
  int32_t step;    // kNearest: the distance between them. kRead: the distance to a later read, to prefetch.
  int32_t third;   // kNearest: the register of the point's third coordinate.
  int32_t pads;    // kRead: outside the table it gives 0, and not NaN.
};

template <class T>
using Address = std::conditional_t<sizeof(T) == 8, int64_t, int32_t>;

template <class To, class From>
SOLVER_HOST_DEVICE To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
SOLVER_HOST_DEVICE T locate(const Access& axis, T address, T index) {
  const auto start = same_bits<Address<T>>(address);
  const bool inside = start >= 0 && index >= 0 && index < T(axis.size);
  return same_bits<T>(Address<T>(inside ? start + int64_t(index) * axis.stride : -1));
}

template <class T>
SOLVER_HOST_DEVICE T read(const Access& access, const T* table, T address) {
  const auto at = same_bits<std::make_unsigned_t<Address<T>>>(address);
  return at < uint32_t(access.size) ? table[access.offset + at] : access.pads ? T(0) : T(NAN);
}

// As in torch's argmin, the first of equals wins, and NaN is least. Each square is rounded before it is
// added, or the rows (u, v) and (v, u) would not tie.
template <class T>
SOLVER_HOST_DEVICE T nearest(const Access& rows, const T* table, T x, T y, T z) {
  T least = T(INFINITY);
  int32_t found = 0;
  for (int32_t row = 0; row < rows.size && least == least; ++row) {
    const T* entry = table + rows.offset + row * rows.stride;
    T distance = 0;
    for (int k = 0; k < rows.width; ++k) {
      const T difference = entry[k * rows.step] - (k == 0 ? x : k == 1 ? y : z);
      distance += std::fma(difference, difference, T(0));
    }
    if (!(distance >= least)) least = distance, found = row;
  }
  return T(found);
}

}  // namespace solver::program
