// A kernel call. Given tensors, it is checked and run at once. Given placeholders (see
// solver/_program/placeholder.py), it is recorded. program/runner.h then checks it once for each graph, and
// runs it on memory of its own.
#pragma once

#include <pybind11/stl.h>

#include <optional>

#include "common/buffer.h"
#include "common/frame.h"

namespace solver {

// Where a launch finds one of its arrays.
template <class T>
struct Pointer {
  T* fixed = nullptr;
  int placeholder = -1;

  bool shared(const Frame& frame) const { return placeholder >= 0 && frame.arrays[placeholder].shared; }
  T* first(const Frame& frame) const {
    return placeholder < 0 ? fixed : reinterpret_cast<T*>(frame.arrays[placeholder].data);
  }
  // A batch element's row of `size` values. A tensor among placeholders is shared by all.
  T* row(const Frame& frame, int64_t element, int64_t size) const {
    return first(frame) + (placeholder < 0 || shared(frame) ? 0 : element * size);
  }
  // For a kernel that needs a row for each batch element.
  T* operator()(const Frame& frame) const {
    if (shared(frame) && frame.batch > 1) throw std::logic_error("this kernel takes no shared array");
    return first(frame);
  }
};

// From an int, or from a Size of solver/_program/sizes.py.
inline Size size_from(pybind11::handle size) {
  if (PyLong_Check(size.ptr())) return {size.cast<int64_t>(), {}};
  return {size.attr("constant").cast<int64_t>(), size.attr("terms").cast<decltype(Size::terms)>()};
}

// A tensor, or a placeholder, which has a batch of one. It holds no reference to either.
class Argument {
 public:
  Argument(pybind11::handle object, const char* name) : name_(name) {
    static const pybind11::handle storage = PyUnicode_InternFromString("recorded_storage");
    if (!PyObject_HasAttr(object.ptr(), storage.ptr())) {
      tensor_.emplace(object, name);
      size_.constant = tensor_->size(), dtype_ = tensor_->dtype();
      return;
    }
    const pybind11::tuple found = object.attr(storage);
    number_ = found[0].cast<int>(), size_ = size_from(found[1]);
    dtype_ = static_cast<Dtype>(found[2].cast<int>());
    found[3].cast<pybind11::list>()[2] = pybind11::len(found[4]);  // Its span reaches to this launch.
  }

  Dtype dtype() const { return dtype_; }
  int64_t size(const Binding& binding) const { return size_(binding); }
  bool is_placeholder() const { return !tensor_; }

  // The array, which must hold exactly `size` values of type T.
  template <class T>
  Pointer<T> as(const Binding& binding, int64_t size) const {
    if (tensor_) return {tensor_->as<T>(size)};
    if (dtype_ != dtype_of<T>() || size != size_(binding)) fail();
    return {nullptr, number_};
  }

  // Likewise an index. A recording's first placeholders stand for those of the binding.
  const int64_t* as_index(const Binding& binding, int64_t size) const {
    if (tensor_) return tensor_->as<const int64_t>(size);
    if (dtype_ != Dtype::kInt64 || binding.indices.at(number_).second != size) fail();
    return binding.indices[number_].first;
  }

 private:
  [[noreturn]] void fail() const {
    throw std::invalid_argument(std::string(name_) + " has the wrong size or dtype");
  }

  const char* name_;
  std::optional<Buffer> tensor_;
  int number_ = -1;
  Size size_;
  Dtype dtype_;
};

inline std::vector<Argument> arguments(const pybind11::sequence& arrays, const char* name) {
  std::vector<Argument> all;
  all.reserve(arrays.size());
  for (const pybind11::object array : arrays) all.emplace_back(array, name);
  return all;
}

// Records a call on this placeholder. `owners` is whatever else the call refers to.
inline void record(pybind11::handle placeholder, Unbound call, pybind11::handle owners = Py_None) {
  const auto destroy = [](void* pointer) { delete static_cast<Unbound*>(pointer); };
  placeholder.attr("recorder").attr("add")(pybind11::capsule(new Unbound(std::move(call)), +destroy), owners);
}

// Runs a call on tensors.
template <class Call>
void run_now(const Call& call, int64_t batch, int threads) {
  Binding none;
  const auto launch = call(none);
  pybind11::gil_scoped_release released;
  launch(Frame{nullptr, batch, threads});
}

// Calls work(T{}) for the argument's floating type.
template <class Work>
void with_dtype(const Argument& argument, Work&& work) {
  argument.dtype() == Dtype::kFloat32 ? work(float{}) : work(double{});
}

}  // namespace solver
