// Which OpenCL devices are found, and whether our declarations are OpenCL's.

#include "backends/opencl/api.h"
#include "backends/opencl/discovery.h"
#include "checks.h"

#if __has_include(<CL/cl.h>)
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#endif

namespace stridewise::opencl {
namespace {

#ifdef CL_VERSION_1_2
static_assert(kSuccess == CL_SUCCESS);
static_assert(kAllocationFailure == CL_MEM_OBJECT_ALLOCATION_FAILURE);
static_assert(kOutOfResources == CL_OUT_OF_RESOURCES);
static_assert(kOutOfHostMemory == CL_OUT_OF_HOST_MEMORY);
static_assert(kProfilingUnavailable == CL_PROFILING_INFO_NOT_AVAILABLE);
static_assert(kInvalidBufferSize == CL_INVALID_BUFFER_SIZE);
static_assert(kComplete == CL_COMPLETE);
static_assert(kPlatformVersion == CL_PLATFORM_VERSION);
static_assert(kPlatformName == CL_PLATFORM_NAME);
static_assert(kDeviceType == CL_DEVICE_TYPE);
static_assert(kDeviceComputeUnits == CL_DEVICE_MAX_COMPUTE_UNITS);
static_assert(kDeviceWorkGroupSize == CL_DEVICE_MAX_WORK_GROUP_SIZE);
static_assert(kDeviceWorkItemSizes == CL_DEVICE_MAX_WORK_ITEM_SIZES);
static_assert(kDeviceLargestBuffer == CL_DEVICE_MAX_MEM_ALLOC_SIZE);
static_assert(kDeviceParameterSize == CL_DEVICE_MAX_PARAMETER_SIZE);
static_assert(kDeviceSingleConfig == CL_DEVICE_SINGLE_FP_CONFIG);
static_assert(kDeviceGlobalMemory == CL_DEVICE_GLOBAL_MEM_SIZE);
static_assert(kDeviceLocalMemory == CL_DEVICE_LOCAL_MEM_SIZE);
static_assert(kDeviceLittleEndian == CL_DEVICE_ENDIAN_LITTLE);
static_assert(kDeviceAvailable == CL_DEVICE_AVAILABLE);
static_assert(kDeviceCompilerAvailable == CL_DEVICE_COMPILER_AVAILABLE);
static_assert(kDeviceName == CL_DEVICE_NAME);
static_assert(kDriverVersion == CL_DRIVER_VERSION);
static_assert(kDeviceProfile == CL_DEVICE_PROFILE);
static_assert(kDeviceVersion == CL_DEVICE_VERSION);
static_assert(kDeviceExtensions == CL_DEVICE_EXTENSIONS);
static_assert(kDeviceLanguageVersion == CL_DEVICE_OPENCL_C_VERSION);
static_assert(kContextPlatform == CL_CONTEXT_PLATFORM);
static_assert(kQueueContext == CL_QUEUE_CONTEXT);
static_assert(kQueueProperties == CL_QUEUE_PROPERTIES);
static_assert(kMemoryType == CL_MEM_TYPE);
static_assert(kMemorySize == CL_MEM_SIZE);
static_assert(kMemoryHostPointer == CL_MEM_HOST_PTR);
static_assert(kMemoryContext == CL_MEM_CONTEXT);
static_assert(kMemoryParent == CL_MEM_ASSOCIATED_MEMOBJECT);
static_assert(kMemoryOffset == CL_MEM_OFFSET);
static_assert(kProgramBinarySizes == CL_PROGRAM_BINARY_SIZES);
static_assert(kProgramBinaries == CL_PROGRAM_BINARIES);
static_assert(kProgramBuildLog == CL_PROGRAM_BUILD_LOG);
static_assert(kEventStatus == CL_EVENT_COMMAND_EXECUTION_STATUS);
static_assert(kProfilingEnd == CL_PROFILING_COMMAND_END);
static_assert(kBufferObject == CL_MEM_OBJECT_BUFFER);
static_assert(kGpuDevice == CL_DEVICE_TYPE_GPU);
static_assert(kAnyDevice == CL_DEVICE_TYPE_ALL);
static_assert(kCorrectlyRounded == CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT);
static_assert(kOutOfOrderQueue == CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE);
static_assert(kProfilingQueue == CL_QUEUE_PROFILING_ENABLE);
static_assert(kReadWrite == CL_MEM_READ_WRITE);
static_assert(kContentUndefined == CL_MIGRATE_MEM_OBJECT_CONTENT_UNDEFINED);

// Our handles are untyped, so any pointer stands for any other.
template <class Type>
using Passed = std::conditional_t<std::is_pointer_v<Type>, void*, Type>;
template <class Result, class... Parameters>
auto passed(Result (*)(Parameters...)) -> Passed<Result> (*)(Passed<Parameters>...);
#define SAME_SIGNATURE(name) \
  static_assert(std::is_same_v<decltype(passed(Api::name)), decltype(passed(&::name))>)
SAME_SIGNATURE(clGetPlatformIDs);
SAME_SIGNATURE(clGetDeviceIDs);
SAME_SIGNATURE(clCreateContext);
SAME_SIGNATURE(clCreateCommandQueue);
SAME_SIGNATURE(clCreateBuffer);
SAME_SIGNATURE(clCreateProgramWithSource);
SAME_SIGNATURE(clCreateProgramWithBinary);
SAME_SIGNATURE(clBuildProgram);
SAME_SIGNATURE(clGetProgramBuildInfo);
SAME_SIGNATURE(clCreateKernel);
SAME_SIGNATURE(clSetKernelArg);
SAME_SIGNATURE(clEnqueueNDRangeKernel);
SAME_SIGNATURE(clEnqueueReadBuffer);
SAME_SIGNATURE(clEnqueueWriteBuffer);
SAME_SIGNATURE(clEnqueueMigrateMemObjects);
SAME_SIGNATURE(clWaitForEvents);
SAME_SIGNATURE(clEnqueueMarkerWithWaitList);
SAME_SIGNATURE(clEnqueueBarrierWithWaitList);
SAME_SIGNATURE(clGetPlatformInfo);
SAME_SIGNATURE(clGetDeviceInfo);
SAME_SIGNATURE(clGetCommandQueueInfo);
SAME_SIGNATURE(clGetMemObjectInfo);
SAME_SIGNATURE(clGetProgramInfo);
SAME_SIGNATURE(clGetEventInfo);
SAME_SIGNATURE(clGetEventProfilingInfo);
SAME_SIGNATURE(clFlush);
SAME_SIGNATURE(clFinish);
SAME_SIGNATURE(clRetainCommandQueue);
SAME_SIGNATURE(clRetainMemObject);
SAME_SIGNATURE(clReleaseContext);
SAME_SIGNATURE(clReleaseCommandQueue);
SAME_SIGNATURE(clReleaseMemObject);
SAME_SIGNATURE(clReleaseProgram);
SAME_SIGNATURE(clReleaseKernel);
SAME_SIGNATURE(clReleaseEvent);
#endif

gpu::Discovery discover_in(const char* library) {
  const Variable chosen("STRIDEWISE_OPENCL_LIBRARY", library);
  return discover();
}

TEST(OpenClDiscovery, SaysWhichLoaderIsMissing) {
  const gpu::Discovery found = discover_in("/nowhere/libOpenCL.so");
  EXPECT_TRUE(found.devices.empty());
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "could not open the OpenCL loader", found.absence);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "/nowhere/libOpenCL.so", found.absence);
}

#ifdef __GLIBC__
TEST(OpenClDiscovery, SaysWhatAnotherLibraryLacks) {
  EXPECT_EQ(discover_in("libm.so.6").absence, "libm.so.6 lacks the function clGetPlatformIDs");
}
#endif

TEST(OpenClDiscovery, NumbersTheUsableDevicesWithGpusFirst) {
  const gpu::Discovery found = discover_in(FAKE_OPENCL);
  std::string list;
  for (const auto& device : found.devices) {
    list += text(device->name(), " is ", device->description(), "; ");
  }
  ASSERT_EQ(list,
            "opencl:0 is narrow (fake); opencl:1 is mobile (fake); opencl:2 is processor (fake); ");
  EXPECT_EQ(found.devices[2]->id(), (DeviceId{4, 2}));
  EXPECT_NE(found.devices[0]->compiler_identity(), found.devices[1]->compiler_identity());

  const gpu::Limits& narrow = found.devices[0]->limits();
  const gpu::Limits& processor = found.devices[2]->limits();
  EXPECT_EQ(narrow.block_threads, 128);
  EXPECT_EQ(processor.block_threads, 256);
  EXPECT_EQ(processor.grid_blocks, (1 << 23) - 1);
  EXPECT_FALSE(narrow.float64);
  EXPECT_TRUE(processor.float64);
}

TEST(OpenClDiscovery, MakesAContextOnFirstUse) {
  const int& created = *gpu::SharedLibrary("", {FAKE_OPENCL}).required<int>("contexts_created");
  const int before = created;
  const gpu::Discovery found = discover_in(FAKE_OPENCL);
  EXPECT_EQ(created, before);
  on_threads(4, [&](int) { found.devices.at(1)->native_context(); });
  EXPECT_EQ(created, before + 1);
}

TEST(OpenClDiscovery, ALackOfMemoryThatIsReportedLateIsStillOne) {
  const gpu::Discovery found = discover_in(FAKE_OPENCL);
  const gpu::Device& device = *found.devices.at(0);
  EXPECT_EQ(device.allocate(1024), nullptr);
  EXPECT_TRUE(
      refuses(ErrorKind::Memory, "opencl:0: out of memory", [&] { device.synchronize(nullptr); }));
}

}  // namespace
}  // namespace stridewise::opencl
