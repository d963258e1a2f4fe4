// An OpenCL library with devices that no test machine has, and that are always out of memory.

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/opencl/api.h"

using stridewise::opencl::Flags;
using stridewise::opencl::Handle;
using stridewise::opencl::Property;
using stridewise::opencl::Status;
namespace cl = stridewise::opencl;

namespace {

constexpr Status kInvalidValue = -30;

struct Device {
  int platform;
  const char* name;
  Flags type = cl::kGpuDevice;
  const char* version = "OpenCL 1.2 fake";
  const char* profile = "FULL_PROFILE";
  const char* extensions = "";
  uint32_t little_endian = 1;
  uint32_t compiler = 1;
  size_t work_items = 1024;
};

int platforms[] = {0, 1, 2};  // the second has no device
Device devices[] = {
    {.platform = 0, .name = "processor", .type = 2, .extensions = "cl_khr_fp64"},
    {.platform = 0, .name = "old", .version = "OpenCL 1.1 fake"},
    {.platform = 0, .name = "big-endian", .little_endian = 0},
    {.platform = 2, .name = "offline", .compiler = 0},
    {.platform = 2, .name = "embedded", .profile = "EMBEDDED_PROFILE"},
    {.platform = 2, .name = "narrow", .version = "OpenCL 3.0 fake", .work_items = 192},
    {.platform = 2,
     .name = "mobile",
     .profile = "EMBEDDED_PROFILE",
     .extensions = "cles_khr_int64"},
};
int object;

struct Answer {
  Status bytes(const void* data, size_t size) const {
    if (size_out != nullptr) *size_out = size;
    if (value != nullptr && room < size) return kInvalidValue;
    if (value != nullptr) std::memcpy(value, data, size);
    return cl::kSuccess;
  }
  Status operator()(const char* words) const { return bytes(words, std::strlen(words) + 1); }
  template <class Value>
  Status operator()(Value number) const {
    return bytes(&number, sizeof(number));
  }

  size_t room;
  void* value;
  size_t* size_out;
};

Handle create(Status* status) {
  *status = cl::kSuccess;
  return &object;
}

}  // namespace

extern "C" {

int contexts_created = 0;

Status clGetPlatformIDs(uint32_t room, Handle* list, uint32_t* count) {
  if (count != nullptr) *count = std::size(platforms);
  for (uint32_t index = 0; index < room; ++index) list[index] = &platforms[index];
  return cl::kSuccess;
}

Status clGetDeviceIDs(Handle platform, Flags, uint32_t room, Handle* list, uint32_t* count) {
  uint32_t found = 0;
  for (Device& device : devices) {
    if (device.platform != *static_cast<int*>(platform)) continue;
    if (found < room) list[found] = &device;
    ++found;
  }
  if (count != nullptr) *count = found;
  return found > 0 ? cl::kSuccess : -1;
}

Status clGetPlatformInfo(Handle, Property, size_t room, void* value, size_t* size) {
  return Answer{room, value, size}("fake");
}

Status clGetDeviceInfo(Handle handle, Property name, size_t room, void* value, size_t* size) {
  const Device& device = *static_cast<Device*>(handle);
  const Answer answer{room, value, size};
  if (name == cl::kDeviceName) return answer(device.name);
  if (name == cl::kDeviceType) return answer(device.type);
  if (name == cl::kDeviceVersion) return answer(device.version);
  if (name == cl::kDeviceLanguageVersion) return answer("OpenCL C 1.2");
  if (name == cl::kDeviceProfile) return answer(device.profile);
  if (name == cl::kDeviceExtensions) return answer(device.extensions);
  if (name == cl::kDeviceLittleEndian) return answer(device.little_endian);
  if (name == cl::kDeviceCompilerAvailable) return answer(device.compiler);
  if (name == cl::kDeviceAvailable) return answer(uint32_t{1});
  if (name == cl::kDeviceWorkGroupSize) return answer(size_t{1024});
  if (name == cl::kDeviceWorkItemSizes)
    return answer(std::array<size_t, 3>{device.work_items, 1, 1});
  if (name == cl::kDeviceGlobalMemory || name == cl::kDeviceLargestBuffer) {
    return answer(uint64_t{1} << 30);
  }
  return kInvalidValue;
}

Handle clCreateContext(const intptr_t*, uint32_t, const Handle*, void*, void*, Status* status) {
  ++contexts_created;
  return create(status);
}
Handle clCreateCommandQueue(Handle, Handle, Flags, Status* status) { return create(status); }
Handle clCreateBuffer(Handle, Flags, size_t, void*, Status* status) { return create(status); }
Status clEnqueueMigrateMemObjects(Handle, uint32_t, const Handle*, Flags, uint32_t, const Handle*,
                                  Handle*) {
  return cl::kAllocationFailure;
}
Status clFinish(Handle) { return cl::kOutOfHostMemory; }
Status clReleaseContext(Handle) { return cl::kSuccess; }
Status clReleaseCommandQueue(Handle) { return cl::kSuccess; }
Status clReleaseMemObject(Handle) { return cl::kSuccess; }

// These only have to be found.
void clCreateProgramWithSource() {}
void clCreateProgramWithBinary() {}
void clBuildProgram() {}
void clGetProgramBuildInfo() {}
void clCreateKernel() {}
void clSetKernelArg() {}
void clEnqueueNDRangeKernel() {}
void clEnqueueReadBuffer() {}
void clEnqueueWriteBuffer() {}
void clWaitForEvents() {}
void clEnqueueMarkerWithWaitList() {}
void clEnqueueBarrierWithWaitList() {}
void clGetCommandQueueInfo() {}
void clGetMemObjectInfo() {}
void clGetProgramInfo() {}
void clGetEventInfo() {}
void clGetEventProfilingInfo() {}
void clFlush() {}
void clRetainCommandQueue() {}
void clRetainMemObject() {}
void clReleaseProgram() {}
void clReleaseKernel() {}
void clReleaseEvent() {}
}
