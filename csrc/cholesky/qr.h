// Dense QR factorisation of J with the damping's root below it, by modified Gram-Schmidt, whose R is as
// accurate as Householder's. R'R is the normal equations' matrix, without the digits that forming J'J loses.
//
// A pivot is what remains of a column less multiples of the earlier ones, and must exceed the round-off of
// them all. Beside its own column alone, the round-off that a stiff cost leaves along a gauge would pass for
// a pivot.
#pragma once

#include "cholesky/numeric.h"

namespace solver {

// The factor is R, size x size by rows. Its diagonal holds 1 / R_jj, or 0 for a pinned coordinate, as in
// layout.h.
template <class T>
struct DenseQr {
  static void factor(const Structure&, Batch, const System<T>&, T* values, bool* singular, bool* ok);
  static void solve(const Structure&, Batch, const T* values, const T* rhs, int64_t columns, T* x);
};

}  // namespace solver
