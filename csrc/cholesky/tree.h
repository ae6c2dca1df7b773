// The elimination tree of the block graph under an ordering, and the size of the factor, in nearly linear
// time.
#pragma once

#include "cholesky/structure.h"

namespace solver {

// A node is a block's place in the elimination order, which is rearranged into a postorder of the tree that
// puts each node's tallest child last. That changes no fill, and makes the best candidates for a supernode
// adjacent.
struct EliminationTree {
  std::vector<int32_t> block_of_node, node_of_block;
  std::vector<int32_t> parent;  // -1 for a root.
  std::vector<int64_t> height;  // Scalar rows in the node's first column of the factor.
  double nonzeros = 0, flops = 0;

  EliminationTree(const Structure& structure, const Graph& graph, const int64_t* order, int64_t count);

  // The most columns on a path from a leaf to a root: the pivots that have to be taken one after another.
  int64_t critical_path(const Structure& structure) const;

 private:
  void find_parents(const Graph& graph);
  void count_rows(const Structure& structure, const Graph& graph);
  void postorder();
};

}  // namespace solver
