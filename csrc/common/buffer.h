// A checked view of a torch tensor's memory, read through DLPack or Python so that nothing links to libtorch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#include "common/dlpack.h"

namespace solver {

enum class Dtype { kFloat32, kFloat64, kInt32, kInt64, kBool };
enum class Device { kCpu, kCuda };

template <class T>
constexpr Dtype dtype_of() {
  using U = std::remove_const_t<T>;
  if constexpr (std::is_same_v<U, float>) return Dtype::kFloat32;
  if constexpr (std::is_same_v<U, double>) return Dtype::kFloat64;
  if constexpr (std::is_same_v<U, int32_t>) return Dtype::kInt32;
  if constexpr (std::is_same_v<U, int64_t>) return Dtype::kInt64;
  return Dtype::kBool;  // bool or uint8_t
}

// Does not own the memory: the caller's argument keeps the tensor alive. Construct it while holding the GIL.
class Buffer {
 public:
  Buffer(pybind11::handle tensor, const char* name, Device device = Device::kCpu) : name_(name) {
    static const Names& names = *new Names;  // Never freed: the interpreter may be gone by then.
    if (device == Device::kCpu && read_quickly(tensor, names)) return;
    if (!tensor.attr(device == Device::kCpu ? names.is_cpu : names.is_cuda).cast<bool>())
      fail("is on the wrong device");
    if (!tensor.attr(names.is_contiguous)().cast<bool>()) fail("is not contiguous");
    const pybind11::object dtype = tensor.attr(names.dtype);
    int kind = 0;
    while (kind < 5 && !dtype.is(names.dtypes[kind])) ++kind;
    if (kind == 5) fail("has an unsupported dtype");
    dtype_ = static_cast<Dtype>(kind);
    size_ = tensor.attr(names.numel)().cast<int64_t>();
    data_ = reinterpret_cast<void*>(tensor.attr(names.data_ptr)().cast<uintptr_t>());
  }

  Dtype dtype() const { return dtype_; }
  int64_t size() const { return size_; }
  int64_t bytes() const {
    return size_ * (dtype_ == Dtype::kBool                                 ? 1
                    : dtype_ == Dtype::kFloat32 || dtype_ == Dtype::kInt32 ? 4
                                                                           : 8);
  }
  void* data() const { return data_; }

  // The memory, which must hold exactly `size` values of type T.
  template <class T>
  T* as(int64_t size) const {
    if (dtype_ != dtype_of<T>()) fail("has the wrong dtype");
    if (size != size_) fail("holds " + std::to_string(size_) + " values, not " + std::to_string(size));
    return static_cast<T*>(data_);
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::invalid_argument(std::string(name_) + " " + cause);
  }

 private:
  struct Names {
    pybind11::module_ torch = pybind11::module_::import("torch");
    pybind11::object dtypes[5] = {torch.attr("float32"), torch.attr("float64"), torch.attr("int32"),
                                  torch.attr("int64"), torch.attr("bool")};
    static pybind11::object intern(const char* text) {
      return pybind11::reinterpret_steal<pybind11::object>(PyUnicode_InternFromString(text));
    }
    pybind11::object is_cpu = intern("is_cpu"), is_cuda = intern("is_cuda"), dtype = intern("dtype"),
                     is_contiguous = intern("is_contiguous"), numel = intern("numel"),
                     data_ptr = intern("data_ptr");
    pybind11::object tensor_class = torch.attr("Tensor");
    dlpack::Describe describe = dlpack::describer_of(tensor_class);
  };

  // For an ordinary, valid CPU tensor. On a small problem its five attributes take longer than the kernels
  // do.
  bool read_quickly(pybind11::handle tensor, const Names& names) {
    if (!names.describe || !pybind11::type::handle_of(tensor).is(names.tensor_class)) return false;
    dlpack::Tensor t;
    if (names.describe(tensor.ptr(), &t) != 0) return PyErr_Clear(), false;
    if (t.device_type != dlpack::kCpu || !t.data || (t.ndim && !t.strides)) return false;
    size_ = 1;
    for (int axis = t.ndim - 1; axis >= 0; size_ *= t.shape[axis--])
      if (t.shape[axis] != 1 && t.strides[axis] != size_) return false;
    data_ = static_cast<char*>(t.data) + t.byte_offset;
    if (t.code == dlpack::kBool) return dtype_ = Dtype::kBool, true;
    if (t.code == dlpack::kFloat) dtype_ = t.bits == 32 ? Dtype::kFloat32 : Dtype::kFloat64;
    if (t.code == dlpack::kInt) dtype_ = t.bits == 32 ? Dtype::kInt32 : Dtype::kInt64;
    return (t.code == dlpack::kFloat || t.code == dlpack::kInt) && (t.bits == 32 || t.bits == 64);
  }

  const char* name_;
  void* data_ = nullptr;
  int64_t size_ = 0;
  Dtype dtype_ = Dtype::kFloat64;
};

}  // namespace solver
