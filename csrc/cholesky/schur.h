// Products with the Schur complement S = U - W V^-1 W' of a system's landmarks, which is never formed.
//
// With V = L L' for each landmark and E = L^-1 W', S x = U x - sum E'(E x): one pass over the E, which lie
// end to end. The arithmetic is float64 whatever the matrix's dtype, since that difference cancels.
#pragma once

#include "cholesky/numeric.h"
#include "cholesky/structure.h"

namespace solver {

// Where one batch element's values lie: U with the preconditioner's factors, and then each landmark's L and
// E. The blocks that are not landmarks are "kept"; their unknowns make the reduced system.
struct SchurLayout {
  struct Link {
    int32_t start, size;  // A kept block's unknowns in the reduced system.
    int32_t diagonal_at;  // As in `diagonal_at`.
  };
  struct Pair {
    int32_t block;
    int64_t at;
  };

  const Structure& structure;
  const Graph& graph;
  std::vector<int32_t> landmarks, kept;
  std::vector<int32_t> start;     // By block: its first reduced unknown, or -1 for a landmark.
  std::vector<int32_t> unknowns;  // The Pattern's unknown behind each reduced one.
  Lists<Link> links;              // By landmark, in the order of E's columns.
  Lists<Pair> pairs;              // By block: its row of U, ascending.
  std::vector<int32_t>
      diagonal_at;  // By kept block: its square of U, and right after that the preconditioner's.
  std::vector<int64_t> landmark_at;
  std::vector<int32_t> widths;   // By landmark: E's columns.
  std::vector<Use> other_costs;  // Those without a landmark.
  // Landmarks are split into parts that each have their own sums. Their number does not follow the threads',
  // so neither does the result.
  int parts = 1;

  // No two of the blocks that `is_landmark` marks may share a cost.
  SchurLayout(const Structure& structure, const Graph& graph, const bool* is_landmark);

  int64_t size() const { return static_cast<int64_t>(unknowns.size()); }
  int64_t storage() const { return landmark_at.back(); }
};

// One batch element's matrix.
template <class T>
struct SchurSystem {
  std::vector<Blocks<T>> groups;
  bool hessian;  // The blocks are summed as they are, not squared.
  const T* damping;
  const bool* fixed;
  double tolerance;
};

// Each takes one batch element. Vectors are over all unknowns or over the reduced ones, as named.
struct Schur {
  // Marks the coordinates whose pivot, in V or in the block diagonal of S, is too small, and deletes them.
  template <class T>
  static void prepare(const SchurLayout&, int threads, const SchurSystem<T>&, double* values, bool* singular);
  static void multiply(const SchurLayout&, int threads, const double* values, const double* x, double* y);
  static void precondition(const SchurLayout&, const double* values, const double* residual, double* step);
  // The reduced right-hand side, and L^-1 rhs at the landmarks' unknowns of `half`.
  static void reduce(const SchurLayout&, int threads, const double* values, const double* rhs,
                     double* reduced, double* half);
  // Turns `half` into the whole solution, given the reduced one.
  static void expand(const SchurLayout&, int threads, const double* values, const double* reduced,
                     double* half);
};

}  // namespace solver
