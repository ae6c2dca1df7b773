// Arrays of nodes, as Python passes them.
#pragma once

#include <pybind11/numpy.h>

#include "program/graph.h"

namespace solver::program {

namespace py = pybind11;

template <class T>
using Numbers = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Nodes = Numbers<int64_t>;
using Shape = std::vector<py::ssize_t>;

inline Shape shape_of(const py::array& array) { return {array.shape(), array.shape() + array.ndim()}; }

inline Ref checked(const Graph& graph, int64_t ref) {
  if (ref < 0 || ref == 1 || ref >= 2 * int64_t(graph.size()))
    throw std::invalid_argument(std::to_string(ref) + " is not a node of this trace");
  return static_cast<Ref>(ref);
}

inline Refs checked(const Graph& graph, const Nodes& nodes) {
  for (py::ssize_t i = 0; i < nodes.size(); ++i) checked(graph, nodes.data()[i]);
  return {nodes.data(), nodes.data() + nodes.size()};
}

template <class T = int64_t, class Entry>
Numbers<T> tabulate(const Shape& shape, Entry entry) {
  Numbers<T> result(shape);
  T* data = result.mutable_data();
  for (py::ssize_t i = 0, size = result.size(); i < size; ++i) data[i] = entry(i);
  return result;
}

}  // namespace solver::program
