// The records of the symbolic analysis. They are plain data, so that any device can read the same arrays.
//
// "Columns" and "rows" of the factor are scalar positions in elimination order. A supernode's values are one
// column-major panel of height x width, whose first `width` rows are its own columns. The panel's diagonal
// holds 1 / L_jj, or 0 for a pinned coordinate, whose row and column are 0 too. What lies above the diagonal
// is scratch.
#pragma once

#include <cstdint>

namespace solver {

// Supernodes are in postorder. One is wider than this only if it is a single block.
constexpr int kMaxWidth = 64;

// Values after the last panel of each batch element, so that a vector load may run past the end of a column.
constexpr int kPadding = 16;

struct Supernode {
  int64_t column, width, height;
  int64_t panel;       // Where its values start.
  int64_t rows_begin;  // rows[rows_begin + i] is the factor row of panel row i, ascending.
  int64_t parent;      // -1 for a root.
  int64_t updates_begin, updates_end;
  int64_t tiles_begin, tiles_end;
};

// What a descendant subtracts from a supernode. With S the source's panel, for every i >= j >= row with
// j < row + columns: target(map(i), map(j)) -= S(i, :) . S(j, :), where the runs give `map`. Sources ascend.
struct Update {
  int32_t source, row, columns;
  int32_t runs_begin, runs_end;
};

// map(source_row + i) = target_row + i for i < length. An update's runs ascend, and cover its rows without
// gaps.
struct Run {
  int32_t source_row, target_row, length;
};

// A non-zero block of A's lower triangle, at (row, column) of a supernode's panel: the sum of its terms.
// Tiles do not overlap. A diagonal tile (row == column) is the whole square.
struct Tile {
  int32_t supernode, row, column, height, width;
  int32_t terms_begin, terms_end;
};

// With M the block of this cost, it adds to tile(i, j) M(:, row + i) . M(:, column + j), for a
// Jacobian, and M(row + i, column + j), for a Hessian.
struct Term {
  int32_t group, cost, row, column;
};

}  // namespace solver
