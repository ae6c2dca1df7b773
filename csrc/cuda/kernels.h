// What the .cu files offer to plain C++. Each function queues work on the stream and returns without waiting.
// Pointers are to device memory unless a comment says otherwise. The caller has checked sizes and indices.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "cholesky/layout.h"
#include "cuda/records.h"
#include "program/lookup.h"

namespace solver::cuda {

using Stream = void*;  // A cudaStream_t.

// ---- runtime.cu

void select_device(int index);
std::string obstacle();  // Why the selected device cannot run these kernels, or "".
int runtime_version();
std::vector<int> architectures();
void fill(Stream stream, void* to, int byte, size_t bytes);
// `from` is host memory, which may be freed on return; `bytes` is a multiple of 8.
void send(Stream stream, void* to, const void* from, size_t bytes);

// ---- products.cu

template <class T>
struct Products {
  // out = J x for one group, whose `columns` (costs, width) are numbers of unknowns.
  static void multiply(Stream stream, int64_t batch, Blocks<T> group, const int32_t* columns, const T* x,
                       int64_t size, T* out);
  // J' r and the diagonal of J'J, from the columns of each unknown. One of the two may be null.
  static void sum_columns(Stream stream, int64_t batch, const Groups<T>& groups, ItemLists<Column> uses,
                          T* gradient, T* diagonal);
  // Row i of `out` (batch, lists, width) sums the rows of `in` (batch, count, width) that list i names.
  static void sum_rows(Stream stream, int64_t batch, ItemLists<int32_t> lists, const T* in, int64_t count,
                       int64_t width, T* out);
};

// ---- factor.cu, solve.cu

// The device's copy of a `Schedule`. One batch element's factor is `panel_values`, then 1 / L(j, j) for each
// column, and then the threshold for each pivot.
struct Factorisation {
  int64_t size, panel_values, storage, rows_below;
  const int32_t* permutation;
  const int64_t* diagonals;
  Outputs entries;
  const int32_t* tile_of_entry;
  const PlacedTile* tiles;
  const Term* terms;
  const Panel* panels;
  const Slab* slabs;
  const Strip* strips;
  const Product* products;
  const int32_t *unknown_of_row, *contribution_starts, *contributions;
  int level_count;
  const Level *levels, *host_levels;
};

template <class T>
struct System {
  Groups<T> groups;    // The Jacobian, which is squared. It may be empty.
  Groups<T> hessians;  // Summed as they are. Likewise.
  const T* damping;    // (batch, size), or null.
  const bool* fixed;   // Likewise.
  T tolerance;
};

template <class T>
void factor(Stream stream, int64_t batch, const Factorisation& plan, const System<T>& system, T* values,
            bool* singular, bool* ok);

// `rhs` and `x` are (batch, size, count); `scratch` is (batch, at_once, rows_below), for so many
// right-hand sides at a time.
template <class T>
void solve(Stream stream, int64_t batch, const Factorisation& plan, const T* values, const T* rhs,
           int64_t count, int64_t at_once, T* scratch, T* x);

// ---- interpret.cu

template <class T>
struct Interpretation {
  const OpcodeRun* runs;
  int run_count;
  const Fields* fields;
  const double* constants;
  const program::Access* accesses;
  int64_t registers, batch, count;
  Table<Source, 40> operands;
  Table<Destination, 24> outputs;
  T* spill;  // Of `spill_size()` values, or null if that is 0.

  int64_t spill_size() const;
  void run(Stream stream) const;
};

}  // namespace solver::cuda
