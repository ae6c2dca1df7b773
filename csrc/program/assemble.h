// From a graph to instructions: selection, then scheduling and register allocation.
#pragma once

#include "program/code.h"
#include "program/graph.h"

namespace solver::program {

// An instruction whose operands are earlier steps. A tile of stores is one step, with an operand for each
// scalar.
struct Step {
  Op op;
  int count = 0;
  int args[kTile] = {};
  int array = 0,
      offset = 0;  // The operand or output and the scalar in it; for a constant or a look-up, its place in
                   // the pool.
  int tile = -1;   // For a load in a tile, the tile's first step.
};

// The outputs must hold no deferred derivative and no stop-gradient.
Code assemble(const Graph& graph, const std::vector<Refs>& operands, const std::vector<Refs>& outputs);

// How many nodes remain to be computed for these roots once products are fused into additions.
size_t count_instructions(const Graph& graph, const Refs& roots);

// Orders the steps so that few values are live at once, and fills in the instructions and the register count.
void schedule(const std::vector<Step>& steps, Code& code);

}  // namespace solver::program
