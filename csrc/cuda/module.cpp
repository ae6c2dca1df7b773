// The Python interface, which solver/_cuda_native.pyi describes. Importing it makes no CUDA call.
#include <pybind11/stl.h>

#include "cuda/bind_program.h"
#include "cuda/bind_sparse.h"

PYBIND11_MODULE(_cuda_native, module) {
  using namespace solver::cuda;
  module.attr("RUNTIME") = runtime_version();
  module.attr("ARCHITECTURES") = architectures();

  // Local, so that the tests can load the host build beside the real one.
  py::class_<Queue>(module, "Queue", py::module_local())
      .def(py::init<py::object>())
      .def("obstacle", [](const Queue&) { return obstacle(); });

  py::class_<DeviceIndex>(module, "Index", py::module_local())
      .def(py::init<const Queue&, py::handle, int64_t>())
      .def("sum_rows", &DeviceIndex::sum_rows);

  py::class_<DeviceCode>(module, "Code", py::module_local())
      .def(py::init<const Queue&, py::handle>())
      .def("run", &DeviceCode::run);

  py::class_<DeviceProducts>(module, "Products", py::module_local())
      .def(py::init<const Queue&, int64_t, const std::vector<py::array_t<int32_t>>&>())
      .def("matvec", &DeviceProducts::matvec)
      .def("rmatvec", &DeviceProducts::rmatvec);

  py::class_<DeviceCholesky>(module, "Cholesky", py::module_local())
      .def(py::init<const Queue&, py::handle, py::handle, py::handle>())
      .def_property_readonly("storage", &DeviceCholesky::storage)
      .def_property_readonly("levels", &DeviceCholesky::levels)
      .def("factor", &DeviceCholesky::factor)
      .def("solve", &DeviceCholesky::solve);
}
