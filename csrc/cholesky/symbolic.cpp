#include "cholesky/symbolic.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace solver {
namespace {

// The model of time that shapes supernodes and tasks, in multiply-adds.
constexpr double kScatterCost = 6;      // Of subtracting one value of an update from its target.
constexpr double kUpdateCost = 600;     // Of starting an update.
constexpr double kSupernodeCost = 2e3;  // Of starting a supernode.
constexpr double kSmallestTask = 3e5;   // Worth handing to another thread.
constexpr int kTwinColumns = 12;  // Of a supernode of twins. The zeros between them grow with its square.
constexpr double kSubtreeShare = 1.0 / 64;

constexpr size_t kUsualRuns = 4;  // In an update, at most. Room for them costs nothing until it is used.

class Analysis {
 public:
  Analysis(const Structure& structure, const Graph& graph, const EliminationTree& tree, Symbolic& out)
      : structure_(structure), graph_(graph), tree_(tree), out_(out), panel_row_(structure.blocks()) {
    number_columns();
    split(amalgamate());
    find_rows();
    const Lists<Source> sources = find_sources();
    tile_of_node_.assign(nodes(), -1);
    reserve(out_.terms, count_terms());
    reserve(out_.tiles, graph.neighbours.items.size() / 2 + nodes());
    reserve(out_.updates, sources.items.size());
    reserve(out_.runs, kUsualRuns * sources.items.size());
    for (int s = 0; s < count(); ++s) {
      index_panel(s);
      list_updates(s, sources[s]);
      list_tiles(s);
    }
    find_levels();
    find_tasks();
  }

 private:
  struct Source {
    int32_t supernode, index,
        row;  // Where the target's nodes start in `below_[supernode]`, and in its panel.
  };

  int nodes() const { return structure_.blocks(); }
  int count() const { return static_cast<int>(first_node_.size()) - 1; }
  int width(int first, int end) const { return column_[end] - column_[first]; }
  int size(int node) const { return width(node, node + 1); }

  // One for each pair of a cost's slots, and another where the two hold the same block.
  size_t count_terms() const {
    size_t terms = 0;
    for (const Group& group : structure_.groups) terms += group.costs * group.slots * (group.slots + 1) / 2;
    for (const auto& repeats : structure_.repeats) terms += repeats.size();
    return terms;
  }

  void number_columns() {
    out_.permutation.reserve(structure_.size());
    for (int block : tree_.block_of_node) {
      column_.push_back(out_.size());
      for (int i = structure_.offsets[block]; i < structure_.offsets[block + 1]; ++i)
        out_.permutation.push_back(structure_.unknowns[i]);
    }
    column_.push_back(out_.size());
  }

  // Siblings without children that have the same neighbours, as the depths of one frame do. Side by side they
  // make one update, and each is too little work to repay its own.
  bool are_twins(int a, int b) const {
    const auto is_leaf = [&](int node) { return node == 0 || tree_.parent[node - 1] != node; };
    const auto own = graph_.neighbours[tree_.block_of_node[a]],
               other = graph_.neighbours[tree_.block_of_node[b]];
    return tree_.parent[a] >= 0 && is_leaf(a) && is_leaf(b) &&
           std::equal(own.first, own.last, other.first, other.last);
  }

  // Chains of nodes with equal structure, each joined to its last child where multiplying the zeros that this
  // adds costs less than a separate update. Returns the first node of each, and then the number of nodes.
  std::vector<int32_t> amalgamate() const {
    std::vector<int32_t> firsts;
    for (int first = 0, end; first < nodes(); first = end) {
      for (end = first + 1; end < nodes() && tree_.parent[end - 1] == end &&
                            tree_.height[end - 1] == size(end - 1) + tree_.height[end];)
        ++end;
      if (first > 0 && end == first + 1 && width(firsts.back(), end) <= kTwinColumns &&
          are_twins(first - 1, first))
        continue;
      if (first > 0 && tree_.parent[first - 1] == first) {
        const double columns = width(firsts.back(), first);
        const double rows = tree_.height[first - 1] - size(first - 1), joined_rows = tree_.height[first];
        const double added = columns * (joined_rows - rows) * (joined_rows + rows + columns) / 2;
        if (added <= kScatterCost * rows * rows / 2 + kUpdateCost) continue;
      }
      firsts.push_back(first);
    }
    firsts.push_back(nodes());
    return firsts;
  }

  // Narrow panels stay in cache, waste little above their diagonal, and let threads share a large front.
  void split(const std::vector<int32_t>& firsts) {
    supernode_of_node_.resize(nodes());
    for (size_t i = 0; i + 1 < firsts.size(); ++i) {
      for (int node = firsts[i], end = firsts[i + 1]; node < end;) {
        const int first = node, left = width(first, end), even = left / ((left + kMaxWidth - 1) / kMaxWidth);
        do {
          supernode_of_node_[node++] = static_cast<int32_t>(first_node_.size());
        } while (node < end && width(first, node) < even && width(first, node + 1) <= kMaxWidth);
        first_node_.push_back(first);
      }
    }
    first_node_.push_back(nodes());
  }

  // A supernode's rows are its nodes' neighbours and its children's rows.
  void find_rows() {
    std::vector<int32_t> seen_by(nodes(), -1), first_child(count(), -1), sibling(count(), -1), found;
    reserve(out_.supernodes, count());
    for (int s = 0; s < count(); ++s) {
      const int first = first_node_[s], end = first_node_[s + 1];
      found.clear();
      const auto add = [&](int node) {
        if (node >= end && seen_by[node] != s) found.push_back(node);
        seen_by[node] = s;
      };
      for (int child = first_child[s]; child >= 0; child = sibling[child])
        for (int node : below_[child]) add(node);
      for (int node = first; node < end; ++node)
        for (int block : graph_.neighbours[tree_.block_of_node[node]]) add(tree_.node_of_block[block]);
      std::sort(found.begin(), found.end());
      below_.items.insert(below_.items.end(), found.begin(), found.end());
      below_.end_list();

      Supernode supernode{};
      supernode.column = column_[first];
      supernode.height = supernode.width = width(first, end);
      for (int node : found) supernode.height += size(node);
      supernode.panel = out_.storage;
      supernode.rows_begin = s ? out_.supernodes.back().rows_begin + out_.supernodes.back().height : 0;
      supernode.parent = found.empty() ? -1 : supernode_of_node_[found[0]];
      if (supernode.parent >= 0) sibling[s] = std::exchange(first_child[supernode.parent], s);
      out_.supernodes.push_back(supernode);
      out_.storage += supernode.height * supernode.width;
      out_.max_width = std::max<int>(out_.max_width, supernode.width);
      out_.max_height = std::max<int>(out_.max_height, supernode.height);
    }
    out_.storage += kPadding;
    const int64_t rows = count() ? out_.supernodes.back().rows_begin + out_.supernodes.back().height : 0;
    reserve(out_.rows, rows);
    out_.rows.resize(rows);
  }

  Lists<Source> find_sources() const {
    return Lists<Source>::gather(count(), [&](auto add) {
      for (int s = 0; s < count(); ++s) {
        int target = -1, index = 0, row = static_cast<int>(out_.supernodes[s].width);
        for (int node : below_[s]) {
          if (supernode_of_node_[node] != target)
            add(target = supernode_of_node_[node], Source{s, index, row});
          ++index;
          row += size(node);
        }
      }
    });
  }

  void index_panel(int s) {
    int32_t* rows = out_.rows.data() + out_.supernodes[s].rows_begin;
    int row = 0;
    const auto add = [&](int node) {
      panel_row_[node] = row;
      for (int column = column_[node]; column < column_[node + 1]; ++column) rows[row++] = column;
    };
    for (int node = first_node_[s]; node < first_node_[s + 1]; ++node) add(node);
    for (int node : below_[s]) add(node);
  }

  void list_updates(int s, Lists<Source>::Range sources) {
    Supernode& target = out_.supernodes[s];
    target.updates_begin = static_cast<int64_t>(out_.updates.size());
    double work = kSupernodeCost + target.height * target.width * (kScatterCost + target.width / 2.0);
    for (const Source& source : sources) {
      Update update{source.supernode, source.row, 0, narrow(out_.runs.size()), 0};
      const auto below = below_[source.supernode];
      int row = source.row, run_end = -1;
      for (const int32_t* node = below.first + source.index; node != below.last; ++node) {
        if (panel_row_[*node] != run_end) out_.runs.push_back({row, panel_row_[*node], 0});
        out_.runs.back().length += size(*node);
        run_end = panel_row_[*node] + size(*node);
        row += size(*node);
        if (*node < first_node_[s + 1]) update.columns += size(*node);
      }
      update.runs_end = narrow(out_.runs.size());
      out_.updates.push_back(update);
      const double depth = out_.supernodes[source.supernode].width;
      work += kUpdateCost + (depth + kScatterCost) * (row - source.row) * update.columns;
    }
    target.updates_end = static_cast<int64_t>(out_.updates.size());
    work_.push_back(work);
  }

  void list_tiles(int s) {
    std::vector<Tile>& tiles = out_.tiles;
    out_.supernodes[s].tiles_begin = static_cast<int64_t>(tiles.size());
    for (int node = first_node_[s]; node < first_node_[s + 1]; ++node) {
      const auto for_each_term = [&](auto visit) {
        for (const Use& use : graph_.uses[tree_.block_of_node[node]]) {
          const Group& group = structure_.groups[use.group];
          for (int slot = 0; slot < group.slots; ++slot) {
            const int other = tree_.node_of_block[group.blocks[int64_t{use.cost} * group.slots + slot]];
            if (other >= node)
              visit(other, Term{use.group, use.cost, group.slot_columns[slot], group.slot_columns[use.slot]});
          }
        }
      };
      const int first_tile = narrow(tiles.size());
      for_each_term([&](int other, const Term&) {
        if (tile_of_node_[other] < first_tile) {
          tile_of_node_[other] = narrow(tiles.size());
          tiles.push_back({s, panel_row_[other], panel_row_[node], size(other), size(node), 0, 0});
        }
        ++tiles[tile_of_node_[other]].terms_end;
      });
      int64_t end = static_cast<int64_t>(out_.terms.size());
      for (size_t t = first_tile; t < tiles.size(); ++t) {
        const int terms = tiles[t].terms_end;
        tiles[t].terms_begin = tiles[t].terms_end = narrow(end);
        end += terms;
        work_[s] += terms * (kUpdateCost / 2 + kScatterCost * tiles[t].height * tiles[t].width);
      }
      out_.terms.resize(narrow(end));
      for_each_term(
          [&](int other, const Term& term) { out_.terms[tiles[tile_of_node_[other]].terms_end++] = term; });
    }
    out_.supernodes[s].tiles_end = static_cast<int64_t>(tiles.size());
  }

  void find_levels() {
    std::vector<int32_t> level(count(), 0);
    int levels = 0;
    for (int s = 0; s < count(); ++s) {
      levels = std::max(levels, level[s] + 1);
      if (const int64_t up = out_.supernodes[s].parent; up >= 0)
        level[up] = std::max(level[up], level[s] + 1);
    }
    out_.levels = Lists<int32_t>::gather(levels, [&](auto add) {
      for (int s = 0; s < count(); ++s) add(level[s], s);
    });
  }

  // A small subtree is one task, and so is each supernode above those. Tasks are sorted by the time when they
  // could start, so that threads drawing them in order work on different branches and seldom wait.
  void find_tasks() {
    out_.work = std::accumulate(work_.begin(), work_.end(), 0.0);
    std::vector<double> subtree = work_, ready(count(), 0), starts;
    for (int s = 0; s < count(); ++s)
      if (const int64_t up = out_.supernodes[s].parent; up >= 0) subtree[up] += subtree[s];
    const auto inside_small_subtree = [&](int s) {
      const int64_t up = out_.supernodes[s].parent;
      return up >= 0 && subtree[up] <= kSubtreeShare * out_.work;
    };
    std::vector<Task> tasks;
    for (int begin = 0, end = 0; begin < count(); begin = end) {
      double work = 0, start = 0;
      do {
        work += work_[end];
        start = std::max(start, ready[end++]);
      } while (end < count() && (work < kSmallestTask || inside_small_subtree(end - 1)));
      for (int s = begin; s < end; ++s)
        if (const int64_t up = out_.supernodes[s].parent; up >= 0)
          ready[up] = std::max(ready[up], start + work);
      tasks.push_back({begin, end});
      starts.push_back(start);
    }
    std::vector<int32_t> order(tasks.size());
    std::iota(order.begin(), order.end(), 0);
    std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return starts[a] < starts[b]; });
    for (int task : order) out_.tasks.push_back(tasks[task]);
  }

  const Structure& structure_;
  const Graph& graph_;
  const EliminationTree& tree_;
  Symbolic& out_;
  std::vector<int32_t> column_, supernode_of_node_, first_node_;
  Lists<int32_t> below_;            // The nodes in each supernode's rows, apart from its own.
  std::vector<int32_t> panel_row_;  // Of each node, in the supernode last indexed.
  std::vector<int32_t> tile_of_node_;
  std::vector<double> work_;
};

}  // namespace

Symbolic::Symbolic(const Structure& structure, const Graph& graph, const EliminationTree& tree) {
  Analysis(structure, graph, tree, *this);
}

int Symbolic::supernode_of_column(int column) const {
  const auto after = std::upper_bound(supernodes.begin(), supernodes.end(), column,
                                      [](int c, const Supernode& s) { return c < s.column; });
  return static_cast<int>(after - supernodes.begin()) - 1;
}

}  // namespace solver
