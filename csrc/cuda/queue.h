// Where torch's memory and streams meet the kernels. Everything here needs the GIL.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>

#include "common/buffer.h"
#include "cuda/kernels.h"
#include "cuda/schedule.h"

// The tests' host build runs on CPU tensors.
#ifndef SOLVER_CUDA_MEMORY
#define SOLVER_CUDA_MEMORY kCuda
#endif

namespace solver::cuda {

namespace py = pybind11;

inline void* address(py::handle tensor) {
  return reinterpret_cast<void*>(tensor.attr("data_ptr")().cast<uintptr_t>());
}

// One call's stream and scratch memory. Torch hands freed memory only to later work on the same stream, so
// the scratch may be dropped while kernels that use it are still waiting.
class Queue {
 public:
  explicit Queue(py::object torch_stream)
      : torch_stream(std::move(torch_stream)),
        device(this->torch_stream.attr("device")),
        stream(reinterpret_cast<Stream>(this->torch_stream.attr("cuda_stream").cast<uintptr_t>())) {
    select_device(this->torch_stream.attr("device_index").cast<int>());
  }

  Buffer buffer(py::handle tensor, const char* name) const {
    const Buffer buffer(tensor, name, Device::SOLVER_CUDA_MEMORY);
    if (!device.equal(tensor.attr("device"))) buffer.fail("is on the wrong device");
    if (buffer.size() && !address(tensor)) buffer.fail("has no memory of its own");
    return buffer;
  }

  template <class T>
  T* optional(py::handle tensor, const char* name, int64_t size) const {
    return tensor.is_none() ? nullptr : buffer(tensor, name).as<T>(size);
  }

  template <class T>
  T* scratch(int64_t size) {
    if (size == 0) return nullptr;
    const py::module_ torch = py::module_::import("torch");
    held_.push_back(torch.attr("empty")(size * sizeof(T), py::arg("dtype") = torch.attr("uint8"),
                                        py::arg("device") = device));
    return static_cast<T*>(address(held_.back()));
  }

  // The host does not wait.
  template <class Record, int kInArgument>
  void fill(Table<Record, kInArgument>& table, const std::vector<Record>& records) {
    static_assert(sizeof(Record) % 8 == 0);
    table.size = narrowed(records.size());
    const int first = std::min(kInArgument, table.size);
    std::copy_n(records.begin(), first, table.first);
    Record* rest = scratch<Record>(table.size - first);
    send(stream, rest, records.data() + first, (table.size - first) * sizeof(Record));
    table.rest = rest;
  }

  const py::object torch_stream, device;
  const Stream stream;

 private:
  std::vector<py::object> held_;
};

// Tables that stay on a device. The host waits for each copy, so that any stream may read it afterwards.
class Resident {
 public:
  explicit Resident(const Queue& queue) : device_(queue.device), stream_(queue.stream) {}

  template <class T>
  const T* keep(const std::vector<T>& records) {
    if (records.empty()) return nullptr;
    const py::array_t<uint8_t> bytes(records.size() * sizeof(T),
                                     reinterpret_cast<const uint8_t*>(records.data()), py::none());
    const py::object host = py::module_::import("torch").attr("from_numpy")(bytes);
    tensors_.push_back(host.attr("to")(device_, py::arg("copy") = true));
    return static_cast<const T*>(address(tensors_.back()));
  }

  template <class Item>
  ItemLists<Item> keep(const HostLists<Item>& lists) {
    return {{static_cast<int64_t>(lists.starts.size()) - 1, static_cast<int64_t>(lists.long_ones.size()),
             keep(lists.long_ones)},
            keep(lists.starts),
            keep(lists.items)};
  }

  // On another stream than their own, torch must be told not to recycle the tables under a running kernel.
  void use(const Queue& queue) const {
    require(device_.equal(queue.device), "these tables are on another device");
    if (queue.stream != stream_)
      for (const py::object& tensor : tensors_) tensor.attr("record_stream")(queue.torch_stream);
  }

 private:
  py::object device_;
  Stream stream_;
  std::vector<py::object> tensors_;
};

template <class Work>
void with_dtype(const Buffer& buffer, Work&& work) {
  if (buffer.dtype() == Dtype::kFloat32) return work(float{});
  if (buffer.dtype() == Dtype::kFloat64) return work(double{});
  buffer.fail("must be float32 or float64");
}

// The rows of a NumPy array of `Field`s, as records.
template <class Record, class Field = Record>
std::vector<Record> records(py::handle source) {
  const auto array = source.cast<py::array_t<Field, py::array::c_style>>();
  require(std::is_same_v<Record, Field> ||
              (array.ndim() == 2 && array.shape(1) * sizeof(Field) == sizeof(Record)),
          "a table has the wrong shape; rebuild all the extensions");
  const auto* first = reinterpret_cast<const Record*>(array.data());
  return {first, first + array.size() * sizeof(Field) / sizeof(Record)};
}

}  // namespace solver::cuda
