// The part of DLPack's C exchange interface (version 1) through which newer torch describes a tensor without
// running any Python.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

namespace solver::dlpack {

constexpr int32_t kCpu = 1;
constexpr uint8_t kInt = 0, kFloat = 2, kBool = 6;

struct Tensor {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

// Returns 0, or -1 with a Python error set. The result holds until control returns to Python.
using Describe = int (*)(void* object, Tensor* out);

// Null where the class offers no such function.
inline Describe describer_of(pybind11::handle tensor_class) {
  struct Table {
    uint32_t major, minor;
    void *previous, *allocate, *to_managed, *from_managed;
    Describe describe;
  };
  const char* name = "dlpack_exchange_api";
  const pybind11::object capsule = getattr(tensor_class, "__dlpack_c_exchange_api__", pybind11::none());
  if (!PyCapsule_IsValid(capsule.ptr(), name)) return nullptr;
  const auto* table = static_cast<const Table*>(PyCapsule_GetPointer(capsule.ptr(), name));
  return table->major == 1 ? table->describe : nullptr;
}

}  // namespace solver::dlpack
