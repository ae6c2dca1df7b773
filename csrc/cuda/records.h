// The plain data that kernels read. See docs/internals/cuda.md.
#pragma once

#include <cstdint>

#include "program/instruction.h"

namespace solver::cuda {

// Records that change from call to call. The first ones travel in the kernel's argument, which has 4 KB.
template <class Record, int kInArgument>
struct Table {
  Record first[kInArgument];
  const Record* rest;
  int size;

  SOLVER_HOST_DEVICE Record operator[](int i) const {
    Record record =
        first[i < kInArgument ? i : 0];  // Choosing between addresses would make the load generic.
    if (i >= kInArgument) record = rest[i - kInArgument];
    return record;
  }
};

// ---- Sums over lists

constexpr int kLongList = 128;   // A longer list is summed by a thread block, a shorter one by a thread.
constexpr int kTallCost = 2048;  // With more rows than this in one cost, every list counts as long.

// Which of a kernel's outputs have a long list. If all have, `long_ones` is not read.
struct Outputs {
  int64_t count, long_count;
  const int32_t* long_ones;
};

// Output i sums items[starts[i] : starts[i + 1]].
template <class Item>
struct ItemLists {
  Outputs outputs;
  const int32_t* starts;
  const Item* items;
};

// One group's Jacobians or Hessians, (batch, costs, rows, width), and residuals, (batch, costs, rows).
template <class T>
struct Blocks {
  const T *values, *residuals;
  int64_t costs, rows, width;
};

template <class T>
using Groups = Table<Blocks<T>, 16>;

// A column of one cost's Jacobian.
struct Column {
  int32_t group, cost, column;
};

// A `Tile` of cholesky/layout.h, with its place in the factor and among all the tiles' entries.
struct PlacedTile {
  int64_t offset;
  int32_t stride, height, first_entry;
  int32_t terms_begin, terms_end;
};

// ---- The factor

constexpr int kPanelWidth = 32;  // Wider supernodes are cut.
constexpr int kSlabRows = 64;    // The rows, square included, that one thread block factors.
constexpr int kPatch = 16;       // The side of the part of a panel that one warp updates.
constexpr int kLongPatch = 32;   // A patch with more products than this is shared by several warps.

// Consecutive columns of a supernode, from their diagonal down: a square, and the rows below it.
//
// The square's lower triangle keeps its unfactored values, which every slab of the panel reads. L(i, j) of
// the square is thus stored at (j, i), and 1 / L(j, j) in a vector of its own; 0 there marks a pinned column.
struct Panel {
  int64_t offset;  // Of the square's first entry.
  int32_t stride;  // Between columns.
  int32_t column, width, below;
  int32_t rows_begin;  // Of the rows below, in `unknown_of_row` and in a solve's contributions.
};

// A panel's square, and as many of the rows below it as fit, from `row` on.
struct Slab {
  int32_t panel, row;
};

// A source panel's share of a patch. Bit i of `rows` tells that the source has the patch's row i; those that
// it has are consecutive there, from `row` on. Likewise for the columns.
struct Product {
  int64_t source;
  int32_t stride, depth, row, column;
  uint16_t rows, columns;
};

// A patch is up to kPatch x kPatch entries of a panel, from which one level's panels subtract their products.
// A strip is patches, one below the other, whose products differ only in their rows, which follow each other.
// A column of a dense front is one strip, so the tables grow with the front's area and not with its flops.
struct Strip {
  int64_t offset;  // Of its first patch, as are its products.
  int32_t stride;
  int32_t first_patch;  // Counted within its `Strips`.
  int32_t products_begin, products_end;
  uint16_t rows, columns;  // The union of its products' masks.
};

struct Strips {
  int32_t begin, end, patches;
};

// Panels that need only earlier levels.
struct Level {
  int32_t panels_begin, panels_end;
  int32_t slabs_begin, slabs_end;
  Strips short_strips, long_strips;
  int32_t width;  // The largest of its panels'.
  int32_t work;   // The most values that a solve reads for one of its panels.
};

// ---- Residual programs

// Consecutive instructions with one opcode. Loads and stores also share their operand or output, `array`.
struct alignas(16) OpcodeRun {
  program::Op op;
  int32_t array, begin, end;
};

// The rest of a `program::Instruction`, which one load fetches.
struct alignas(16) Fields {
  int32_t target, a, b, c;
};

// Instance (b, k) reads its scalars from data + b * batch_stride + (index ? index[k] : k) * row_stride.
struct Source {
  const void* data;
  const int32_t* index;
  int64_t batch_stride, row_stride;
  bool boolean;  // Otherwise it has the program's dtype.
};

struct Destination {
  void* data;
  int32_t size;  // Scalars per instance.
  bool boolean;
};

}  // namespace solver::cuda
