// Turns the CPU solver's symbolic analysis into the lists that the kernels gather from. It runs on the host,
// once for each pattern, and checks every index that a kernel will follow.
#pragma once

#include <stdexcept>
#include <vector>

#include "cholesky/layout.h"
#include "cuda/records.h"

namespace solver::cuda {

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline int32_t narrowed(size_t count) {
  // The margin lets a kernel step past the end of a list.
  if (count > INT32_MAX - 1024)
    throw std::length_error("the problem is too large for the GPU: a count in its structure exceeds 2^31");
  return static_cast<int32_t>(count);
}

// The host's side of `ItemLists`.
template <class Item>
struct HostLists {
  std::vector<int32_t> starts, long_ones;
  std::vector<Item> items;

  HostLists() = default;

  // Calls generate(add) twice, where add(list, item) appends to one of `count` lists.
  template <class Generate>
  HostLists(int64_t count, Generate&& generate) : starts(narrowed(count) + 1) {
    size_t total = 0;
    generate([&](int64_t list, const Item&) {
      require(list >= 0 && list < count, "an index is out of range");
      narrowed(++total);
      ++starts[list + 1];
    });
    for (int32_t list = 0; list < count; ++list) {
      if (starts[list + 1] > kLongList) long_ones.push_back(list);
      starts[list + 1] += starts[list];
    }
    items.resize(total);
    std::vector<int32_t> next = starts;
    generate([&](int64_t list, const Item& item) { items[next[list]++] = item; });
  }
};

struct GroupShape {
  int64_t costs, width;
};

// The parts of cholesky/symbolic.h that the schedule is made from.
struct Analysis {
  std::vector<GroupShape> groups;
  std::vector<int32_t> permutation, rows;
  std::vector<Supernode> supernodes;
  std::vector<Tile> tiles;
  std::vector<Term> terms;
};

struct Schedule {
  int64_t panel_values = 0;
  std::vector<int64_t> diagonals;  // Where each column's diagonal entry is.
  std::vector<PlacedTile> tiles;
  std::vector<int32_t> tile_of_entry, long_entries;
  std::vector<Level> levels;
  std::vector<Panel> panels;  // Level by level, as are the next three.
  std::vector<Slab> slabs;
  std::vector<Strip> strips;
  std::vector<Product> products;
  std::vector<int32_t> unknown_of_row;  // For the rows below each panel's square.
  HostLists<int32_t> contributions;     // Of those rows, the ones that stand for each column.

  explicit Schedule(const Analysis& analysis);

  int64_t bytes() const;
};

}  // namespace solver::cuda
