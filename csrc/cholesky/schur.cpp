#include "cholesky/schur.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "common/isa.h"
#include "common/pages.h"
#include "common/parallel.h"

namespace solver {
namespace {

#define SOLVER_KERNELS "cholesky/schur_kernels.h"
#include "common/for_each_isa.h"

constexpr int64_t kMostParts = 16;
// A part has at least this many values for each of its own sums, so that adding those up takes little time.
constexpr int64_t kValuesPerSum = 8;

}  // namespace

SchurLayout::SchurLayout(const Structure& structure, const Graph& graph, const bool* is_landmark)
    : structure(structure), graph(graph), start(structure.blocks(), -1), diagonal_at(structure.blocks()) {
  for (int32_t block = 0; block < structure.blocks(); ++block) {
    (is_landmark[block] ? landmarks : kept).push_back(block);
    if (is_landmark[block]) continue;
    start[block] = narrow(size());
    const auto first = structure.unknowns.begin() + structure.offsets[block];
    unknowns.insert(unknowns.end(), first, first + structure.block_size(block));
  }
  std::vector<int32_t> row;
  int64_t at = 0;
  for (int32_t block = 0; block < structure.blocks(); pairs.end_list(), ++block) {
    if (is_landmark[block]) continue;
    row.assign(1, block);
    for (const int32_t other : graph.neighbours[block])
      if (!is_landmark[other]) row.push_back(other);
    std::sort(row.begin(), row.end());
    for (const int32_t other : row) {
      pairs.items.push_back({other, at});
      if (other == block) diagonal_at[block] = narrow(at);
      at += int64_t{other == block ? 2 : 1} * structure.block_size(block) * structure.block_size(other);
    }
  }
  landmark_at.push_back(at);
  reserve(links.items, graph.neighbours.items.size() / 2);
  for (const int32_t block : landmarks) {
    int64_t width = 0;
    for (const int32_t other : graph.neighbours[block]) {
      if (is_landmark[other]) throw std::invalid_argument("two landmarks share a cost");
      links.items.push_back({start[other], structure.block_size(other), diagonal_at[other]});
      width += structure.block_size(other);
    }
    links.end_list();
    widths.push_back(narrow(width));
    const int64_t size = structure.block_size(block);
    landmark_at.push_back(landmark_at.back() + (size + width) * size);
  }
  for (int32_t g = 0; g < narrow(structure.groups.size()); ++g) {
    const Group& group = structure.groups[g];
    const int32_t* blocks = group.blocks.data();
    for (int32_t cost = 0; cost < group.costs; ++cost, blocks += group.slots)
      if (std::none_of(blocks, blocks + group.slots, [&](int32_t block) { return is_landmark[block]; }))
        other_costs.push_back({g, cost, 0});
  }
  parts = std::clamp<int64_t>(storage() / (kValuesPerSum * landmark_at[0] + 1), 1, kMostParts);
}

template <class T>
void Schur::prepare(const SchurLayout& s, int threads, const SchurSystem<T>& system, double* values,
                    bool* singular) {
  SOLVER_DISPATCH(prepare(s, threads, system, values, singular));
}
template void Schur::prepare(const SchurLayout&, int, const SchurSystem<float>&, double*, bool*);
template void Schur::prepare(const SchurLayout&, int, const SchurSystem<double>&, double*, bool*);

void Schur::multiply(const SchurLayout& s, int threads, const double* values, const double* x, double* y) {
  SOLVER_DISPATCH(multiply(s, threads, values, x, y));
}

void Schur::precondition(const SchurLayout& s, const double* values, const double* residual, double* step) {
  SOLVER_DISPATCH(precondition(s, values, residual, step));
}

void Schur::reduce(const SchurLayout& s, int threads, const double* values, const double* rhs,
                   double* reduced, double* half) {
  SOLVER_DISPATCH(reduce(s, threads, values, rhs, reduced, half));
}

void Schur::expand(const SchurLayout& s, int threads, const double* values, const double* reduced,
                   double* half) {
  SOLVER_DISPATCH(expand(s, threads, values, reduced, half));
}

}  // namespace solver
