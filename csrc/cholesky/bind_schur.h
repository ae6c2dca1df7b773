// The Python boundary of schur.h, for module.cpp to include after its own helpers. Every tensor but the
// matrix and its damping is float64 or bool, with the batch first.
#pragma once

#include "cholesky/schur.h"

namespace solver {
namespace {

// Calls work(values, element) for each batch element, without the GIL.
template <class Work>
void for_elements(const SchurLayout& s, py::handle values, int64_t batch, Work&& work) {
  double* all = Buffer(values, "values").as<double>(batch * s.storage());
  py::gil_scoped_release released;
  for (int64_t element = 0; element < batch; ++element) work(all + element * s.storage(), element);
}

// A (batch, size) tensor, as a function from an element to its row.
template <class T = double>
auto rows_of(py::handle tensor, const char* name, int64_t batch, int64_t size) {
  T* data = Buffer(tensor, name).as<T>(batch * size);
  return [=](int64_t element) { return data + element * size; };
}

void schur_prepare(const SchurLayout& s, const py::list& blocks, bool hessian, py::handle damping,
                   py::handle fixed, double tolerance, py::handle values, py::handle singular, int64_t batch,
                   int threads) {
  with_dtype(Argument(damping, "damping"), [&](auto zero) {
    using T = decltype(zero);
    const Matrix<T> matrix(s.structure, arguments(blocks, "blocks"), {}, batch);
    const int64_t size = s.structure.size();
    const auto added = rows_of<const T>(damping, "damping", batch, size);
    const auto held = rows_of<const bool>(fixed, "fixed", batch, size);
    const auto flags = rows_of<bool>(singular, "singular", batch, size);
    for (const Blocks<T>& group : matrix.groups)
      require(!hessian || !batch || group.rows == group.width, "a Hessian's blocks must be square");
    for_elements(s, values, batch, [&](double* own, int64_t b) {
      SchurSystem<T> system{matrix.groups, hessian, added(b), held(b), tolerance};
      for (size_t g = 0; g < system.groups.size(); ++g) {
        Blocks<T>& group = system.groups[g];
        group.values = matrix.values[g].fixed;
        group.values = group.of(b, 0);
      }
      Schur::prepare(s, threads, system, own, flags(b));
    });
  });
}

void bind_schur(py::module_& m) {
  using Layout = const SchurLayout&;
  using py::handle;
  py::class_<SchurLayout>(m, "Schur")
      .def(py::init([](const BlockGraph& graph, const py::array_t<bool, py::array::c_style>& landmarks) {
             require(landmarks.size() == graph.structure.blocks(), "there must be one mark for each block");
             return new SchurLayout(graph.structure, graph, landmarks.data());
           }),
           py::keep_alive<1, 2>())
      .def_property_readonly("size", &SchurLayout::size)
      .def_property_readonly("storage", &SchurLayout::storage)
      .def_property_readonly("unknowns", member<int32_t, SchurLayout, int32_t>(&SchurLayout::unknowns))
      .def("prepare", &schur_prepare)
      .def("multiply",
           [](Layout s, handle values, handle x, handle y, int64_t batch, int threads) {
             const auto in = rows_of(x, "x", batch, s.size()), out = rows_of(y, "y", batch, s.size());
             for_elements(s, values, batch,
                          [&](double* own, int64_t b) { Schur::multiply(s, threads, own, in(b), out(b)); });
           })
      .def("precondition",
           [](Layout s, handle values, handle x, handle y, int64_t batch) {
             const auto in = rows_of(x, "x", batch, s.size()), out = rows_of(y, "y", batch, s.size());
             for_elements(s, values, batch,
                          [&](double* own, int64_t b) { Schur::precondition(s, own, in(b), out(b)); });
           })
      .def("reduce",
           [](Layout s, handle values, handle rhs, handle reduced, handle half, int64_t batch, int threads) {
             const auto in = rows_of(rhs, "rhs", batch, s.structure.size()),
                        out = rows_of(reduced, "reduced", batch, s.size()),
                        rest = rows_of(half, "half", batch, s.structure.size());
             for_elements(s, values, batch, [&](double* own, int64_t b) {
               Schur::reduce(s, threads, own, in(b), out(b), rest(b));
             });
           })
      .def("expand", [](Layout s, handle values, handle reduced, handle half, int64_t batch, int threads) {
        const auto in = rows_of(reduced, "reduced", batch, s.size()),
                   out = rows_of(half, "half", batch, s.structure.size());
        for_elements(s, values, batch,
                     [&](double* own, int64_t b) { Schur::expand(s, threads, own, in(b), out(b)); });
      });
}

}  // namespace
}  // namespace solver
