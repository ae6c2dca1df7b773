#include "cholesky/structure.h"

#include <algorithm>
#include <limits>
#include <stdexcept>
#include <utility>

namespace solver {

int32_t narrow(int64_t count) {
  if (count > std::numeric_limits<int32_t>::max())
    throw std::length_error("the problem is too large: a count in its structure exceeds 2^31");
  return static_cast<int32_t>(count);
}

namespace {

constexpr int32_t kNone = -1, kUnused = -2;

void check(const Members& group, const int64_t* block_sizes, int64_t count) {
  for (int64_t cost = 0; cost < group.costs; ++cost) {
    for (int64_t slot = 0; slot < group.slots; ++slot) {
      const int64_t block = group.blocks[cost * group.slots + slot];
      if (block < 0 || block >= count) throw std::invalid_argument("a block number is out of range");
      if (block_sizes[block] != block_sizes[group.blocks[slot]])
        throw std::invalid_argument("a slot mixes block sizes");
    }
  }
}

// The block that each block is fused with on its right, if any.
std::vector<int32_t> find_successors(const std::vector<Members>& groups, int64_t count) {
  std::vector<int32_t> next(count, kUnused), previous(count, kUnused);
  const auto agree = [](int32_t& known, int64_t seen) {
    known = known == kUnused || known == seen ? static_cast<int32_t>(seen) : kNone;
  };
  for (const Members& group : groups) {
    for (const int64_t* row = group.blocks; row != group.blocks + group.costs * group.slots;
         row += group.slots) {
      for (int64_t slot = 0; slot < group.slots; ++slot) {
        agree(next[row[slot]], slot + 1 < group.slots ? row[slot + 1] : kNone);
        agree(previous[row[slot]], slot > 0 ? row[slot - 1] : kNone);
      }
    }
  }
  for (int64_t block = 0; block < count; ++block)
    if (next[block] < 0 || previous[next[block]] != block) next[block] = kNone;
  // A group's costs must keep one shape, so two slots are fused in all of them or in none.
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Members& group : groups) {
      for (int64_t slot = 0; slot + 1 < group.slots; ++slot) {
        int64_t fused = 0;
        for (int64_t cost = 0; cost < group.costs; ++cost)
          fused += next[group.blocks[cost * group.slots + slot]] >= 0;
        if (fused == 0 || fused == group.costs) continue;
        for (int64_t cost = 0; cost < group.costs; ++cost)
          next[group.blocks[cost * group.slots + slot]] = kNone;
        changed = true;
      }
    }
  }
  return next;
}

std::vector<Repeat> find_repeats(const Group& group) {
  std::vector<Repeat> repeats;
  for (int cost = 0; cost < group.costs; ++cost) {
    const int32_t* row = group.blocks.data() + int64_t{cost} * group.slots;
    for (int slot = 1; slot < group.slots; ++slot)
      for (int other = 0; other < slot; ++other)
        if (row[other] == row[slot]) repeats.push_back({cost, other, slot});
  }
  return repeats;
}

}  // namespace

Structure::Structure(const int64_t* block_sizes, int64_t count, const std::vector<Members>& members)
    : offsets{0}, pattern_offsets{0} {
  for (int64_t i = 0; i < count; ++i) {
    if (block_sizes[i] < 1) throw std::invalid_argument("block sizes must be positive");
    pattern_offsets.push_back(narrow(int64_t{pattern_offsets.back()} + narrow(block_sizes[i])));
  }
  for (const Members& group : members) check(group, block_sizes, count);

  const std::vector<int32_t> next = find_successors(members, count);
  std::vector<int32_t> fused(count, 0);  // The fused block that each block starts, if any.
  for (int32_t block : next)
    if (block >= 0) fused[block] = kNone;
  unknowns.reserve(pattern_offsets.back());
  for (int first = 0; first < count; ++first) {
    if (fused[first] == kNone) continue;
    fused[first] = blocks();
    for (int block = first; block >= 0; block = next[block])
      for (int i = pattern_offsets[block]; i < pattern_offsets[block + 1]; ++i) unknowns.push_back(i);
    offsets.push_back(static_cast<int32_t>(unknowns.size()));
  }
  reordered = !std::is_sorted(unknowns.begin(), unknowns.end());

  for (const Members& given : members) {
    Group group{narrow(given.costs), 0, {}, {0}};
    reserve(group.blocks, given.costs * given.slots);
    for (int64_t i = 0; i < given.costs * given.slots; ++i)
      if (fused[given.blocks[i]] != kNone) group.blocks.push_back(fused[given.blocks[i]]);
    group.slots = given.costs ? narrow(group.blocks.size() / given.costs) : 0;
    for (int slot = 0; slot < group.slots; ++slot)
      group.slot_columns.push_back(narrow(int64_t{group.width()} + block_size(group.blocks[slot])));
    repeats.push_back(find_repeats(group));
    groups.push_back(std::move(group));
  }
}

Graph::Graph(const Structure& structure) {
  uses = Lists<Use>::gather(structure.blocks(), [&](auto add) {
    for (int g = 0; g < static_cast<int>(structure.groups.size()); ++g) {
      const Group& group = structure.groups[g];
      const int32_t* block = group.blocks.data();
      for (int cost = 0; cost < group.costs; ++cost)
        for (int slot = 0; slot < group.slots; ++slot) add(*block++, Use{g, cost, slot});
    }
  });
  std::vector<int32_t> seen_by(structure.blocks(), -1);
  reserve(neighbours.items, uses.items.size());
  for (int block = 0; block < structure.blocks(); ++block) {
    seen_by[block] = block;
    for (const Use& use : uses[block]) {
      const Group& group = structure.groups[use.group];
      for (int slot = 0; slot < group.slots; ++slot) {
        const int other = group.blocks[int64_t{use.cost} * group.slots + slot];
        if (seen_by[other] != block) neighbours.items.push_back(other);
        seen_by[other] = block;
      }
    }
    neighbours.end_list();
  }
}

}  // namespace solver
