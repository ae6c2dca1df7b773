// The Python interface of look-ups and of their adjoint: see tables.py and table_gradients.py in
// solver/_program.
#pragma once

#include "common/launch.h"
#include "common/pages.h"
#include "program/bind_nodes.h"

namespace solver::program {

inline int64_t checked_table_size(const Graph& graph, int64_t table) {
  const int size = graph.table_size(checked(graph, table));
  if (!size) throw std::invalid_argument("a node is not a table");
  return size;
}

inline Ref checked_address(const Graph& graph, int64_t address) {
  const Ref ref = checked(graph, address);
  if (ref != kZero && (is_negated(ref) || graph.node(ref).op != Op::kLocate))
    throw std::invalid_argument("a node is not an address");
  return ref;
}

inline Nodes locate_nodes(Graph& graph, const Nodes& addresses, const Nodes& indices, int size, int stride) {
  if (shape_of(addresses) != shape_of(indices)) throw std::invalid_argument("operands differ in shape");
  return tabulate(shape_of(indices), [&](size_t i) {
    return graph.look_up(Op::kLocate, {0, 0, size, stride}, checked_address(graph, addresses.data()[i]),
                         checked(graph, indices.data()[i]));
  });
}

inline Nodes read_nodes(Graph& graph, int table, const Nodes& addresses, const Nodes& offsets, bool pads) {
  if (shape_of(addresses) != shape_of(offsets)) throw std::invalid_argument("operands differ in shape");
  const int64_t size = checked_table_size(graph, table);
  return tabulate(shape_of(offsets), [&](size_t i) {
    const int64_t offset = offsets.data()[i];
    if (offset < 0 || offset >= size) throw std::invalid_argument("an offset is outside its table");
    return graph.look_up(Op::kRead, {table, int(offset), int(size - offset), 0, 0, 0, 0, pads},
                         checked_address(graph, addresses.data()[i]));
  });
}

// `points` has one more axis than `offsets`, for the coordinates.
inline Nodes nearest_nodes(Graph& graph, int table, const Nodes& points, const Nodes& offsets, int rows,
                           int stride, int step) {
  const int width = points.ndim() ? int(points.shape(points.ndim() - 1)) : 0;
  if (width < 1 || width > 3 || points.size() != offsets.size() * width || rows < 1 || stride < 0 || step < 0)
    throw std::invalid_argument("the points or the rows have the wrong shape");
  const int64_t end =
      checked_table_size(graph, table) - int64_t(rows - 1) * stride - int64_t(width - 1) * step;
  return tabulate(shape_of(offsets), [&](size_t i) {
    const int64_t offset = offsets.data()[i];
    if (offset < 0 || offset >= end) throw std::invalid_argument("a row is outside its table");
    Ref x[3] = {kZero, kZero, kZero};
    for (int k = 0; k < width; ++k) x[k] = checked(graph, points.data()[i * width + k]);
    return graph.look_up(Op::kNearest, {table, int(offset), rows, stride, width, step}, x[0], x[1], x[2]);
  });
}

// (3, n): the node, the address and the offset of each read of a table that the roots are computed from.
inline Nodes reads_of(const Graph& graph, int table, const Nodes& roots) {
  Refs reads;
  for (Ref ref : graph.reachable(checked(graph, roots)))
    if (graph.node(ref).op == Op::kRead && graph.access(ref).table == table) reads.push_back(ref);
  return tabulate({3, py::ssize_t(reads.size())}, [&](size_t i) {
    const Ref read = reads[i % reads.size()];
    const Ref fields[] = {read, graph.node(read).args[0], graph.access(read).offset};
    return fields[i / reads.size()];
  });
}

// From zero, total[firsts[i] + addresses[i, which[r]] + offsets[r]] += cotangents[i, r], for each instance i
// and each read r that was inside its table. One thread adds them, so their order is fixed.
inline void add_reads(py::handle cotangents, py::handle addresses, py::handle firsts, py::handle which,
                      py::handle offsets, py::handle total) {
  const Buffer terms(cotangents, "cotangents"), starts(addresses, "addresses"), sums(total, "total");
  const Buffer tables(firsts, "firsts"), choices(which, "which");
  const int64_t instances = tables.size(), reads = choices.size(), size = sums.size();
  const int64_t width = instances ? starts.size() / instances : 0;
  const int64_t *first = tables.as<const int64_t>(instances), *column = choices.as<const int64_t>(reads);
  const int64_t* offset = Buffer(offsets, "offsets").as<const int64_t>(reads);
  if (std::any_of(column, column + reads, [&](int64_t k) { return k < 0 || (instances && k >= width); }))
    throw std::invalid_argument("a read has no address");
  with_dtype(Argument(total, "total"), [&](auto zero) {
    using T = decltype(zero);
    // All instances add a few reads at a time. Those of an image then fall in a few channels, which stay in
    // cache.
    constexpr int64_t kReadsAtOnce = 64 / sizeof(T);
    const T *term = terms.as<const T>(instances * reads), *start = starts.as<const T>(instances * width);
    T* const sum = sums.as<T>(size);
    const auto address = [&](int64_t i, int64_t r) {
      return same_bits<Address<T>>(start[i * width + column[r]]);
    };
    py::gil_scoped_release released;
    prefer_huge_pages(sum, size * sizeof(T));
    // Each piece of the total is cleared at its first term, and so is still in cache for the next ones.
    constexpr int64_t kPiece = 4096;
    std::vector<char> cleared((size + kPiece - 1) / kPiece);
    const auto clear = [&](int64_t piece) {
      if (!cleared[piece])
        std::fill(sum + piece * kPiece, sum + std::min(size, (piece + 1) * kPiece), zero),
            cleared[piece] = true;
    };
    for (int64_t begin = 0; begin < reads; begin += kReadsAtOnce)
      for (int64_t i = 0; i < instances; ++i)
        for (int64_t r = begin; r < std::min(begin + kReadsAtOnce, reads); ++r) {
          const uint64_t place = first[i] + address(i, r) + offset[r];
          if (address(i, r) < 0 || place >= uint64_t(size)) continue;
          clear(place / kPiece);
          sum[place] += term[i * reads + r];
        }
    for (size_t piece = 0; piece < cleared.size(); ++piece) clear(piece);
  });
}

inline void bind_lookups(py::module_& module, py::class_<Graph>& graph) {
  module.def("add_reads", add_reads);
  graph.def("table", &Graph::table)
      .def("is_table",
           [](const Graph& graph, int64_t node) { return graph.table_size(checked(graph, node)) > 0; })
      .def("locate", locate_nodes)
      .def("read", read_nodes)
      .def("nearest", nearest_nodes)
      .def("reads_of", reads_of);
}

}  // namespace solver::program
