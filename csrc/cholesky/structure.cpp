#include "cholesky/structure.h"

#include <limits>
#include <stdexcept>

namespace solver {

int32_t narrow(int64_t count) {
  if (count > std::numeric_limits<int32_t>::max())
    throw std::length_error("the problem is too large: a count in its structure exceeds 2^31");
  return static_cast<int32_t>(count);
}

Structure::Structure(const int64_t* block_sizes, int64_t count) : offsets{0} {
  for (int64_t i = 0; i < count; ++i) {
    if (block_sizes[i] < 1) throw std::invalid_argument("block sizes must be positive");
    offsets.push_back(narrow(int64_t{offsets.back()} + narrow(block_sizes[i])));
  }
}

void Structure::add_group(const int64_t* members, int64_t costs, int64_t slots) {
  Group group{narrow(costs), narrow(slots), {}, {0}};
  group.blocks.reserve(costs * slots);
  std::vector<Repeat> found;
  for (int cost = 0; cost < costs; ++cost) {
    const int64_t* row = members + cost * slots;
    for (int slot = 0; slot < slots; ++slot) {
      if (row[slot] < 0 || row[slot] >= blocks())
        throw std::invalid_argument("a block number is out of range");
      const int block = static_cast<int>(row[slot]);
      if (cost == 0) group.slot_columns.push_back(narrow(int64_t{group.width()} + block_size(block)));
      if (block_size(block) != group.slot_size(slot)) throw std::invalid_argument("a slot mixes block sizes");
      for (int other = 0; other < slot; ++other)
        if (row[other] == block) found.push_back({cost, other, slot});
      group.blocks.push_back(block);
    }
  }
  group.slot_columns.resize(slots + 1);
  groups.push_back(std::move(group));
  repeats.push_back(std::move(found));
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
  neighbours.items.reserve(uses.items.size());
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
