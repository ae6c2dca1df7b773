#include "cholesky/tree.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

namespace solver {

EliminationTree::EliminationTree(const Structure& structure, const Graph& graph, const int64_t* order,
                                 int64_t count)
    : block_of_node(order, order + count), node_of_block(count, -1), parent(count, -1), height(count, 0) {
  if (count != structure.blocks()) throw std::invalid_argument("the order must list every block");
  for (int node = 0; node < count; ++node) {
    if (order[node] < 0 || order[node] >= count || node_of_block[order[node]] >= 0)
      throw std::invalid_argument("the order is not a permutation of the blocks");
    node_of_block[order[node]] = node;
  }
  find_parents(graph);
  postorder();  // Counting needs some postorder; the one that we want needs the counts.
  count_rows(structure, graph);
  postorder();
  for (int node = 0; node < count; ++node) {
    for (int j = 0; j < structure.block_size(block_of_node[node]); ++j) {
      const double rows = static_cast<double>(height[node] - j);
      nonzeros += rows;
      flops += rows * rows;
    }
  }
}

int64_t EliminationTree::critical_path(const Structure& structure) const {
  std::vector<int64_t> columns(parent.size(), 0);
  int64_t longest = 0;
  for (size_t node = 0; node < parent.size(); ++node) {
    longest = std::max(longest, columns[node] += structure.block_size(block_of_node[node]));
    if (const int up = parent[node]; up >= 0) columns[up] = std::max(columns[up], columns[node]);
  }
  return longest;
}

// Liu's algorithm, with path compression.
void EliminationTree::find_parents(const Graph& graph) {
  const int count = static_cast<int>(parent.size());
  std::vector<int32_t> ancestor(count, -1);
  for (int node = 0; node < count; ++node) {
    for (int block : graph.neighbours[block_of_node[node]]) {
      for (int i = node_of_block[block]; i >= 0 && i < node;) {
        const int next = ancestor[i];
        ancestor[i] = node;
        if (next < 0) parent[i] = node;
        i = next;
      }
    }
  }
}

// Gilbert, Ng and Peyton's method, weighted by block size. Row i of the factor is a subtree: add its weight
// at each of its neighbours below, take it off where two successive ones meet and above i, and sum over
// descendants.
void EliminationTree::count_rows(const Structure& structure, const Graph& graph) {
  const int count = static_cast<int>(parent.size());
  std::vector<int32_t> previous(count, -1), ancestor(count);
  std::iota(ancestor.begin(), ancestor.end(), 0);
  for (int node = 0; node < count; ++node) {
    const auto enter_row = [&](int row, int weight) {
      height[node] += weight;
      if (int meeting = previous[row]; meeting >= 0) {
        while (ancestor[meeting] != meeting) meeting = ancestor[meeting] = ancestor[ancestor[meeting]];
        height[meeting] -= weight;
      }
      previous[row] = node;
    };
    const int size = structure.block_size(block_of_node[node]);
    enter_row(node, size);
    for (int block : graph.neighbours[block_of_node[node]])
      if (node_of_block[block] > node) enter_row(node_of_block[block], structure.block_size(block));
    if (parent[node] >= 0) {
      ancestor[node] = parent[node];
      height[parent[node]] += height[node] - size;
    }
  }
}

void EliminationTree::postorder() {
  const int count = static_cast<int>(parent.size());
  std::vector<int32_t> descendants(count, 1), last_child(count, -1);
  for (int node = 0; node < count; ++node) {
    if (const int up = parent[node]; up >= 0) {
      descendants[up] += descendants[node];
      if (last_child[up] < 0 || height[node] >= height[last_child[up]]) last_child[up] = node;
    }
  }
  // Parents come after their children, so going backwards each subtree can take the end of the space that is
  // left.
  std::vector<int32_t> place(count), space_end(count);
  int roots_end = count;
  for (int node = count - 1; node >= 0; --node) {
    const int up = parent[node];
    if (up >= 0 && last_child[up] == node) {
      place[node] = place[up] - 1;
    } else {
      int& end = up < 0 ? roots_end : space_end[up];
      place[node] = end - 1;
      end -= descendants[node];
    }
    space_end[node] = place[node] - (last_child[node] < 0 ? 0 : descendants[last_child[node]]);
  }
  const auto old_blocks = block_of_node, old_parent = parent;
  const auto old_height = height;
  for (int node = 0; node < count; ++node) {
    block_of_node[place[node]] = old_blocks[node];
    node_of_block[old_blocks[node]] = place[node];
    parent[place[node]] = old_parent[node] < 0 ? -1 : place[old_parent[node]];
    height[place[node]] = old_height[node];
  }
}

}  // namespace solver
