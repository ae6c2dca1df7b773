// The symbolic analysis: everything about the factor that does not depend on values, batch size or device.
#pragma once

#include "cholesky/layout.h"
#include "cholesky/tree.h"

namespace solver {

// Consecutive supernodes that one CPU thread factors.
struct Task {
  int32_t begin, end;
};

struct Symbolic {
  std::vector<int32_t> permutation;  // The unknown in each column of the factor.
  std::vector<Supernode> supernodes;
  std::vector<int32_t> rows;
  std::vector<Update> updates;
  std::vector<Run> runs;
  std::vector<Tile> tiles;
  std::vector<Term> terms;
  Lists<int32_t> levels;  // Supernodes by their height in the tree: a level needs only the levels before it.
  std::vector<Task> tasks;  // Each needs only the tasks before it.
  int64_t storage = 0;      // Values in one batch element's factor, with padding.
  int max_width = 0, max_height = 0;
  double work = 0;  // The time to factor one element, roughly, in multiply-adds.

  Symbolic(const Structure& structure, const Graph& graph, const EliminationTree& tree);

  int size() const { return static_cast<int>(permutation.size()); }
  int supernode_of_column(int column) const;
};

}  // namespace solver
