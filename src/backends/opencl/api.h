// The part of OpenCL 1.2 that the library calls, declared here so that the build needs no headers.
// The tests compare it with CL/cl.h.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <type_traits>

#include "backends/gpu/shared_library.h"

namespace stridewise::opencl {

using Handle = void*;  // of any OpenCL object
using Status = int32_t;
using Property = uint32_t;
using Flags = uint64_t;

inline constexpr Status kSuccess = 0;
inline constexpr Status kAllocationFailure = -4;
inline constexpr Status kOutOfResources = -5;
inline constexpr Status kOutOfHostMemory = -6;
inline constexpr Status kProfilingUnavailable = -7;
inline constexpr Status kInvalidBufferSize = -61;
inline constexpr Status kComplete = 0;  // of a command; below it are errors

inline constexpr Property kPlatformVersion = 0x0901;
inline constexpr Property kPlatformName = 0x0902;
inline constexpr Property kDeviceType = 0x1000;
inline constexpr Property kDeviceComputeUnits = 0x1002;
inline constexpr Property kDeviceWorkGroupSize = 0x1004;
inline constexpr Property kDeviceWorkItemSizes = 0x1005;
inline constexpr Property kDeviceLargestBuffer = 0x1010;
inline constexpr Property kDeviceParameterSize = 0x1017;
inline constexpr Property kDeviceSingleConfig = 0x101B;
inline constexpr Property kDeviceGlobalMemory = 0x101F;
inline constexpr Property kDeviceLocalMemory = 0x1023;
inline constexpr Property kDeviceLittleEndian = 0x1026;
inline constexpr Property kDeviceAvailable = 0x1027;
inline constexpr Property kDeviceCompilerAvailable = 0x1028;
inline constexpr Property kDeviceName = 0x102B;
inline constexpr Property kDriverVersion = 0x102D;
inline constexpr Property kDeviceProfile = 0x102E;
inline constexpr Property kDeviceVersion = 0x102F;
inline constexpr Property kDeviceExtensions = 0x1030;
inline constexpr Property kDeviceLanguageVersion = 0x103D;
inline constexpr Property kContextPlatform = 0x1084;
inline constexpr Property kQueueContext = 0x1090;
inline constexpr Property kQueueProperties = 0x1093;
inline constexpr Property kMemoryType = 0x1100;
inline constexpr Property kMemorySize = 0x1102;
inline constexpr Property kMemoryHostPointer = 0x1103;
inline constexpr Property kMemoryContext = 0x1106;
inline constexpr Property kMemoryParent = 0x1107;
inline constexpr Property kMemoryOffset = 0x1108;
inline constexpr Property kProgramBinarySizes = 0x1165;
inline constexpr Property kProgramBinaries = 0x1166;
inline constexpr Property kProgramBuildLog = 0x1183;
inline constexpr Property kEventStatus = 0x11D3;
inline constexpr Property kProfilingEnd = 0x1283;

inline constexpr uint32_t kBufferObject = 0x10F0;
inline constexpr Flags kGpuDevice = 1 << 2;
inline constexpr Flags kAnyDevice = 0xFFFFFFFF;
inline constexpr Flags kCorrectlyRounded = 1 << 7;
inline constexpr Flags kOutOfOrderQueue = 1 << 0;
inline constexpr Flags kProfilingQueue = 1 << 1;
inline constexpr Flags kReadWrite = 1 << 0;
inline constexpr Flags kContentUndefined = 1 << 1;

// Every entry point, under its own name.
struct Api {
  explicit Api(const gpu::SharedLibrary& library);

  using Info = Status(Handle, Property, size_t, void*, size_t*);
  using Action = Status(Handle);
  using Fence = Status(Handle, uint32_t, const Handle*, Handle*);

  Status (*clGetPlatformIDs)(uint32_t, Handle*, uint32_t*);
  Status (*clGetDeviceIDs)(Handle, Flags, uint32_t, Handle*, uint32_t*);
  Handle (*clCreateContext)(const intptr_t*, uint32_t, const Handle*, void*, void*, Status*);
  Handle (*clCreateCommandQueue)(Handle, Handle, Flags, Status*);
  Handle (*clCreateBuffer)(Handle, Flags, size_t, void*, Status*);
  Handle (*clCreateProgramWithSource)(Handle, uint32_t, const char**, const size_t*, Status*);
  Handle (*clCreateProgramWithBinary)(Handle, uint32_t, const Handle*, const size_t*, const char**,
                                      Status*, Status*);
  Status (*clBuildProgram)(Handle, uint32_t, const Handle*, const char*, void*, void*);
  Status (*clGetProgramBuildInfo)(Handle, Handle, Property, size_t, void*, size_t*);
  Handle (*clCreateKernel)(Handle, const char*, Status*);
  Status (*clSetKernelArg)(Handle, uint32_t, size_t, const void*);
  Status (*clEnqueueNDRangeKernel)(Handle, Handle, uint32_t, const size_t*, const size_t*,
                                   const size_t*, uint32_t, const Handle*, Handle*);
  Status (*clEnqueueReadBuffer)(Handle, Handle, uint32_t, size_t, size_t, void*, uint32_t,
                                const Handle*, Handle*);
  Status (*clEnqueueWriteBuffer)(Handle, Handle, uint32_t, size_t, size_t, const void*, uint32_t,
                                 const Handle*, Handle*);
  Status (*clEnqueueMigrateMemObjects)(Handle, uint32_t, const Handle*, Flags, uint32_t,
                                       const Handle*, Handle*);
  Status (*clWaitForEvents)(uint32_t, const Handle*);
  Fence *clEnqueueMarkerWithWaitList, *clEnqueueBarrierWithWaitList;
  Info *clGetPlatformInfo, *clGetDeviceInfo, *clGetCommandQueueInfo, *clGetMemObjectInfo,
      *clGetProgramInfo, *clGetEventInfo, *clGetEventProfilingInfo;
  Action *clFlush, *clFinish, *clRetainCommandQueue, *clRetainMemObject, *clReleaseContext,
      *clReleaseCommandQueue, *clReleaseMemObject, *clReleaseProgram, *clReleaseKernel,
      *clReleaseEvent;
};

// As "CL_INVALID_VALUE".
std::string status_name(Status status);

// A property of an object: a number, a handle or a string. Zero or empty if the driver has none.
template <class Value, class Function>
Value property(const Function& info, Handle object, Property name) {
  Value value{};
  if constexpr (std::is_same_v<Value, std::string>) {
    size_t bytes = 0;
    if (info(object, name, 0, nullptr, &bytes) != kSuccess) return {};
    value.resize(bytes + 1);
    if (info(object, name, bytes, value.data(), nullptr) != kSuccess) return {};
    value.resize(value.find('\0'));
  } else {
    if (info(object, name, sizeof(Value), &value, nullptr) != kSuccess) return {};
  }
  return value;
}

}  // namespace stridewise::opencl
