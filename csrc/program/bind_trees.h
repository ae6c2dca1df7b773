// Takes nested tuples of arrays apart, and puts them together again. See solver/_program/trees.py.
//
// Each pointwise call does both, as does each run of a recorded step. In Python that is a sixth of a small
// solve.
#pragma once

#include <pybind11/pybind11.h>

namespace solver::program {

namespace py = pybind11;

class Trees {
 public:
  Trees(py::tuple array_types, py::type outline) : array_types_(array_types), outline_(outline) {}

  py::object flatten(py::handle tree, py::list& arrays, Py_ssize_t leading) const {
    if (PyTuple_Check(tree.ptr()))
      return map(tree, [&](py::handle branch) { return flatten(branch, arrays, leading); });
    if (!is_array(tree)) return py::reinterpret_borrow<py::object>(tree);
    arrays.append(tree);
    const py::object dtype = tree.attr(dtype_), shape = tree.attr(shape_);
    const auto rest =
        py::reinterpret_steal<py::object>(PyTuple_GetSlice(shape.ptr(), leading, PY_SSIZE_T_MAX));
    if (!rest) throw py::error_already_set();
    return make(outline_, 2, [&](Py_ssize_t i) { return i ? rest : dtype; });
  }

  py::object unflatten(py::handle outlines, const py::list& arrays, size_t& next) const {
    if (py::type::handle_of(outlines).is(outline_)) return arrays[next++];
    if (!PyTuple_Check(outlines.ptr())) return py::reinterpret_borrow<py::object>(outlines);
    return map(outlines, [&](py::handle branch) { return unflatten(branch, arrays, next); });
  }

 private:
  bool is_array(py::handle object) const {
    for (const py::handle type : array_types_)
      if (PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()))) return true;
    return false;
  }

  // A tuple of that type, named or not, whose entries are entry(0), entry(1) and so on.
  template <class Entry>
  static py::object make(py::handle type, Py_ssize_t size, Entry&& entry) {
    auto* kind = reinterpret_cast<PyTypeObject*>(type.ptr());
    PyObject* made = kind == &PyTuple_Type ? PyTuple_New(size) : kind->tp_alloc(kind, size);
    if (!made) throw py::error_already_set();
    auto tuple = py::reinterpret_steal<py::object>(made);
    for (Py_ssize_t i = 0; i < size; ++i) PyTuple_SET_ITEM(made, i, py::object(entry(i)).release().ptr());
    return tuple;
  }

  template <class Function>
  static py::object map(py::handle tuple, Function&& function) {
    return make(py::type::handle_of(tuple), PyTuple_GET_SIZE(tuple.ptr()),
                [&](Py_ssize_t i) { return function(PyTuple_GET_ITEM(tuple.ptr(), i)); });
  }

  static py::object interned(const char* text) {
    return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
  }

  const py::tuple array_types_;
  const py::type outline_;
  const py::object dtype_ = interned("dtype"), shape_ = interned("shape");
};

inline void bind_trees(py::module_& module) {
  py::class_<Trees>(module, "Trees")
      .def(py::init<py::tuple, py::type>())
      .def("flatten",
           [](const Trees& trees, py::handle tree, Py_ssize_t leading) {
             py::list arrays;
             const py::object outlines = trees.flatten(tree, arrays, leading);
             return py::make_tuple(arrays, outlines);
           })
      .def("unflatten", [](const Trees& trees, py::handle outlines, const py::list& arrays) {
        size_t next = 0;
        return trees.unflatten(outlines, arrays, next);
      });
}

}  // namespace solver::program
