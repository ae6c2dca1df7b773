// The native copy of a Pattern, and the graph of its blocks.
#pragma once

#include <cstdint>
#include <vector>

#include "common/pages.h"

namespace solver {

// For a list that may be long.
template <class T>
void reserve(std::vector<T>& list, size_t count) {
  list.reserve(count);
  prefer_huge_pages(list.data(), sizeof(T) * count);
}

struct Group {
  int64_t costs = 0;
  int slots = 0;
  std::vector<int32_t> blocks;        // costs x slots
  std::vector<int32_t> slot_columns;  // Where each slot starts in a cost's Jacobian, and then the width.

  int width() const { return slot_columns.back(); }
  int slot_size(int slot) const { return slot_columns[slot + 1] - slot_columns[slot]; }
};

// Two slots of one cost that hold the same block.
struct Repeat {
  int32_t cost, first_slot, second_slot;
};

// One of a Pattern's groups: costs x slots block numbers.
struct Members {
  const int64_t* blocks;
  int64_t costs, slots;
};

// Blocks that always stand side by side in their costs, such as a camera's pose and its intrinsics, or the
// scalar parameters of a curve, are fused into one. So "block" and "slot" mean the fused ones from here on.
struct Structure {
  std::vector<int32_t> offsets;  // Of each block in `unknowns`, and then their number.
  std::vector<int32_t> unknowns;
  bool reordered = false;  // unknowns[i] != i for some i.
  std::vector<Group> groups;
  std::vector<std::vector<Repeat>> repeats;  // By group.
  std::vector<int32_t> pattern_offsets;      // The first unknown of each of the Pattern's own blocks.

  Structure(const int64_t* block_sizes, int64_t count, const std::vector<Members>& members);

  int blocks() const { return static_cast<int>(offsets.size()) - 1; }
  int size() const { return offsets.back(); }
  int block_size(int block) const { return offsets[block + 1] - offsets[block]; }
};

// Lists stored end to end.
template <class T>
struct Lists {
  std::vector<int64_t> starts{0};
  std::vector<T> items;

  struct Range {
    const T *first, *last;
    const T* begin() const { return first; }
    const T* end() const { return last; }
  };
  Range operator[](int64_t i) const { return {items.data() + starts[i], items.data() + starts[i + 1]}; }
  void end_list() { starts.push_back(static_cast<int64_t>(items.size())); }

  // Calls generate(add) twice, where add(list, item) appends to one of `count` lists.
  template <class Generate>
  static Lists gather(int64_t count, Generate&& generate) {
    Lists lists;
    lists.starts.assign(count + 2, 0);
    generate([&](int64_t list, const T&) { ++lists.starts[list + 2]; });
    for (int64_t i = 0; i < count; ++i) lists.starts[i + 2] += lists.starts[i + 1];
    reserve(lists.items, lists.starts.back());
    lists.items.resize(lists.starts.back());
    generate([&](int64_t list, const T& item) { lists.items[lists.starts[list + 1]++] = item; });
    lists.starts.pop_back();
    return lists;
  }
};

struct Use {
  int32_t group, cost, slot;
};

struct Graph {
  Lists<Use> uses;            // Of each block, by group and then by cost.
  Lists<int32_t> neighbours;  // The other blocks that share a cost with it.

  explicit Graph(const Structure& structure);
};

// Narrows a count that the layout keeps in 32 bits, or throws.
int32_t narrow(int64_t count);

}  // namespace solver
