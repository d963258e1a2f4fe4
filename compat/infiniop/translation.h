// InfiniCore's statuses, devices and dtypes in Stridewise's terms, for all three libraries.
#pragma once

#include <infinirt.h>

#include <cstring>
#include <exception>
#include <iterator>

#include "stridewise/stridewise.h"

namespace infini {

// Ends a call of the interface with a status. `guarded` catches it.
struct Refusal {
  infiniStatus_t status;
};

inline void require(bool holds, infiniStatus_t otherwise) {
  if (!holds) throw Refusal{otherwise};
}

template <class T>
T* required(T* pointer) {
  require(pointer != nullptr, INFINI_STATUS_NULL_POINTER);
  return pointer;
}

inline void check(infiniStatus_t status) { require(status == INFINI_STATUS_SUCCESS, status); }

// InfiniCore has no status for a lack of memory or for a driver's error.
inline void check(sw_status status) {
  if (status == SW_OK) return;
  throw Refusal{status <= SW_ERROR_INDEX ? INFINI_STATUS_BAD_PARAM : INFINI_STATUS_INTERNAL_ERROR};
}

template <class Body>
infiniStatus_t guarded(const Body& body) noexcept {
  try {
    body();
    return INFINI_STATUS_SUCCESS;
  } catch (const Refusal& refusal) {
    return refusal.status;
  } catch (const std::exception&) {
    return INFINI_STATUS_INTERNAL_ERROR;
  }
}

struct Device {
  infiniDevice_t type = INFINI_DEVICE_CPU;
  int id = 0;  // the CPU answers to any

  bool is_cpu() const { return type == INFINI_DEVICE_CPU; }
  DLDevice native() const { return is_cpu() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, id}; }
};

inline Device existing_device(infiniDevice_t type, int id) {
  int count = 0;
  check(infinirtGetDeviceCount(type, &count));
  require(count > 0, INFINI_STATUS_DEVICE_TYPE_NOT_SUPPORTED);
  require(type == INFINI_DEVICE_CPU || (id >= 0 && id < count), INFINI_STATUS_DEVICE_NOT_FOUND);
  return {type, id};
}

inline Device current_device() {
  Device device;
  check(infinirtGetDevice(&device.type, &device.id));
  return device;
}

// In the order of the stream.
inline void copy_bytes(Device device, void* to, const void* from, size_t size, void* stream) {
  if (size == 0 || required(to) == required(from)) return;
  if (device.is_cpu()) {
    std::memmove(to, from, size);
  } else {
    check(sw_cuda_copy(device.native(), to, from, size, stream));
  }
}

struct Dtype {
  int bytes;
  uint8_t code = 0;            // DLPack's
  const char* name = nullptr;  // Stridewise's; null if its elements can only be copied
};

inline const Dtype& describe(infiniDtype_t dtype) {
  constexpr uint8_t kBool = 6;  // DLPack's older headers have no name for it
  static constexpr Dtype kDtypes[] = {{0},
                                      {1, kDLUInt, "uint8"},
                                      {1, kBool, "bool"},
                                      {1, kDLInt, "int8"},
                                      {2, kDLInt, "int16"},
                                      {4, kDLInt, "int32"},
                                      {8, kDLInt, "int64"},
                                      {1, kDLUInt, "uint8"},
                                      {2, kDLUInt, "uint16"},
                                      {4, kDLUInt, "uint32"},
                                      {8, kDLUInt, "uint64"},
                                      {1},
                                      {2, kDLFloat, "float16"},
                                      {4, kDLFloat, "float32"},
                                      {8, kDLFloat, "float64"},
                                      {2},
                                      {4},
                                      {8},
                                      {16},
                                      {2, kDLBfloat, "bfloat16"}};
  const auto index = static_cast<size_t>(dtype);
  require(index > 0 && index < std::size(kDtypes), INFINI_STATUS_BAD_TENSOR_DTYPE);
  return kDtypes[index];
}

}  // namespace infini
