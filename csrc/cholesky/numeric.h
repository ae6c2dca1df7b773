// The CPU's numeric phase. Every array has the batch as its first axis, and has been checked by the caller.
#pragma once

#include "cholesky/symbolic.h"

namespace solver {

// One group's blocks: batch x costs x rows x width.
template <class T>
struct Blocks {
  const T* values;
  int64_t costs;
  int rows, width;

  const T* of(int64_t element, int64_t cost) const {
    return values + (element * costs + cost) * rows * width;
  }
};

template <class T>
struct System {
  std::vector<Blocks<T>> groups;    // The Jacobian, which is squared. It may have no rows.
  std::vector<Blocks<T>> hessians;  // Summed as they are. Likewise, or empty.
  const T* damping;                 // May be null.
  const bool* fixed;                // May be null.
  T tolerance;
};

constexpr int kOuterTerms = 2;  // At most, in `outer`.

struct Batch {
  int64_t size;
  int threads;
};

template <class T>
struct Numeric {
  static void matvec(const Structure&, Batch, const std::vector<Blocks<T>>&, const T* x,
                     const std::vector<T*>& out);
  // Without `gradient`, `residuals` is not read. `diagonal` may be null too.
  static void rmatvec(const Structure&, Batch, const std::vector<Blocks<T>>&,
                      const std::vector<const T*>& residuals, T* gradient, T* diagonal);
  // For each group, the blocks of the sum of u v' over the terms: us[term][group] and vs[term].
  static void outer(const Structure&, Batch, const std::vector<Blocks<T>>& shapes,
                    const std::vector<std::vector<const T*>>& us, const std::vector<const T*>& vs,
                    const std::vector<T*>& out);
  static void factor(const Symbolic&, Batch, const System<T>&, T* values, bool* singular, bool* ok);
  // rhs and x are size x columns, row-major.
  static void solve(const Symbolic&, Batch, const T* values, const T* rhs, int64_t columns, T* x);
  // The square blocks of the inverse that start at the given factor columns. `scratch` is as large as
  // `values`.
  static void invert(const Symbolic&, Batch, const T* values, const std::vector<int32_t>& columns, int size,
                     T* scratch, T* out);
};

}  // namespace solver
