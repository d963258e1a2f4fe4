#include "backends/opencl/api.h"

namespace stridewise::opencl {

Api::Api(const gpu::SharedLibrary& library) {
  const auto find = [&]<class Signature>(Signature*& function, const char* name) {
    function = library.required<Signature>(name);
  };
  find(clGetPlatformIDs, "clGetPlatformIDs");
  find(clGetDeviceIDs, "clGetDeviceIDs");
  find(clCreateContext, "clCreateContext");
  find(clCreateCommandQueue, "clCreateCommandQueue");
  find(clCreateBuffer, "clCreateBuffer");
  find(clCreateProgramWithSource, "clCreateProgramWithSource");
  find(clCreateProgramWithBinary, "clCreateProgramWithBinary");
  find(clBuildProgram, "clBuildProgram");
  find(clGetProgramBuildInfo, "clGetProgramBuildInfo");
  find(clCreateKernel, "clCreateKernel");
  find(clSetKernelArg, "clSetKernelArg");
  find(clEnqueueNDRangeKernel, "clEnqueueNDRangeKernel");
  find(clEnqueueReadBuffer, "clEnqueueReadBuffer");
  find(clEnqueueWriteBuffer, "clEnqueueWriteBuffer");
  find(clEnqueueMigrateMemObjects, "clEnqueueMigrateMemObjects");
  find(clWaitForEvents, "clWaitForEvents");
  find(clEnqueueMarkerWithWaitList, "clEnqueueMarkerWithWaitList");
  find(clEnqueueBarrierWithWaitList, "clEnqueueBarrierWithWaitList");
  find(clGetPlatformInfo, "clGetPlatformInfo");
  find(clGetDeviceInfo, "clGetDeviceInfo");
  find(clGetCommandQueueInfo, "clGetCommandQueueInfo");
  find(clGetMemObjectInfo, "clGetMemObjectInfo");
  find(clGetProgramInfo, "clGetProgramInfo");
  find(clGetEventInfo, "clGetEventInfo");
  find(clGetEventProfilingInfo, "clGetEventProfilingInfo");
  find(clFlush, "clFlush");
  find(clFinish, "clFinish");
  find(clRetainCommandQueue, "clRetainCommandQueue");
  find(clRetainMemObject, "clRetainMemObject");
  find(clReleaseContext, "clReleaseContext");
  find(clReleaseCommandQueue, "clReleaseCommandQueue");
  find(clReleaseMemObject, "clReleaseMemObject");
  find(clReleaseProgram, "clReleaseProgram");
  find(clReleaseKernel, "clReleaseKernel");
  find(clReleaseEvent, "clReleaseEvent");
}

std::string status_name(Status status) {
  // Those that the calls above can return.
  static constexpr std::pair<Status, const char*> kNames[] = {
      {-2, "CL_DEVICE_NOT_AVAILABLE"},
      {-3, "CL_COMPILER_NOT_AVAILABLE"},
      {-4, "CL_MEM_OBJECT_ALLOCATION_FAILURE"},
      {-5, "CL_OUT_OF_RESOURCES"},
      {-6, "CL_OUT_OF_HOST_MEMORY"},
      {-7, "CL_PROFILING_INFO_NOT_AVAILABLE"},
      {-11, "CL_BUILD_PROGRAM_FAILURE"},
      {-14, "CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST"},
      {-30, "CL_INVALID_VALUE"},
      {-33, "CL_INVALID_DEVICE"},
      {-34, "CL_INVALID_CONTEXT"},
      {-35, "CL_INVALID_QUEUE_PROPERTIES"},
      {-36, "CL_INVALID_COMMAND_QUEUE"},
      {-38, "CL_INVALID_MEM_OBJECT"},
      {-42, "CL_INVALID_BINARY"},
      {-43, "CL_INVALID_BUILD_OPTIONS"},
      {-45, "CL_INVALID_PROGRAM_EXECUTABLE"},
      {-46, "CL_INVALID_KERNEL_NAME"},
      {-48, "CL_INVALID_KERNEL"},
      {-49, "CL_INVALID_ARG_INDEX"},
      {-50, "CL_INVALID_ARG_VALUE"},
      {-51, "CL_INVALID_ARG_SIZE"},
      {-52, "CL_INVALID_KERNEL_ARGS"},
      {-54, "CL_INVALID_WORK_GROUP_SIZE"},
      {-55, "CL_INVALID_WORK_ITEM_SIZE"},
      {-58, "CL_INVALID_EVENT"},
      {-59, "CL_INVALID_OPERATION"},
      {-61, "CL_INVALID_BUFFER_SIZE"},
      {-63, "CL_INVALID_GLOBAL_WORK_SIZE"},
  };
  for (const auto& [known, name] : kNames) {
    if (known == status) return name;
  }
  return text("OpenCL error ", status);
}

}  // namespace stridewise::opencl
