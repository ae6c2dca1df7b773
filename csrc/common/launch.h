// A kernel call whose arguments have been checked. Given tensors, it runs at once. Given placeholders (see
// solver/_program/placeholder.py), it is recorded, and program/runner.h later runs it on memory of its own.
#pragma once

#include <functional>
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

// A tensor, or a placeholder, which has a batch of one.
class Argument {
 public:
  Argument(pybind11::handle object, const char* name) : object_(object), name_(name) {
    static const pybind11::handle storage = PyUnicode_InternFromString("recorded_storage");
    if (!PyObject_HasAttr(object.ptr(), storage.ptr())) {
      tensor_.emplace(object, name);
      size_ = tensor_->size(), dtype_ = tensor_->dtype();
      return;
    }
    const pybind11::tuple found = object.attr(storage);
    number_ = found[0].cast<int>(), size_ = found[1].cast<int64_t>();
    dtype_ = static_cast<Dtype>(found[2].cast<int>());
    found[3].cast<pybind11::list>()[2] = pybind11::len(found[4]);  // Its span reaches to this launch.
  }

  Dtype dtype() const { return dtype_; }
  int64_t size() const { return size_; }
  bool is_placeholder() const { return !tensor_; }

  // The array, which must hold exactly `size` values of type T.
  template <class T>
  Pointer<T> as(int64_t size) const {
    if (tensor_) return {tensor_->as<T>(size)};
    if (dtype_ != dtype_of<T>() || size != size_)
      throw std::invalid_argument(std::string(name_) + " has the wrong size or dtype");
    return {nullptr, number_};
  }

  // Runs or records a launch that writes this argument. `owners()` is whatever else the launch refers to.
  template <class Owners>
  void submit(Launch launch, int64_t batch, int threads, Owners&& owners) const {
    if (tensor_) {
      pybind11::gil_scoped_release released;
      return launch({nullptr, batch, threads});
    }
    const auto destroy = [](void* pointer) { delete static_cast<Launch*>(pointer); };
    object_.attr("recorder")
        .attr("add")(pybind11::capsule(new Launch(std::move(launch)), +destroy), owners());
  }

 private:
  pybind11::handle object_;
  const char* name_;
  std::optional<Buffer> tensor_;
  int number_ = -1;
  int64_t size_;
  Dtype dtype_;
};

// Calls work(T{}) for the argument's floating type.
template <class Work>
void with_dtype(const Argument& argument, Work&& work) {
  argument.dtype() == Dtype::kFloat32 ? work(float{}) : work(double{});
}

}  // namespace solver
