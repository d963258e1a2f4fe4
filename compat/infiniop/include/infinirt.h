/* Devices, memory, streams, events and graphs. A call that names no device is for the calling
 * thread's current one, which starts as the CPU. The CPU's work is done on return. */
#ifndef STRIDEWISE_INFINIRT_H_
#define STRIDEWISE_INFINIRT_H_

#include "infinicore.h"

typedef void* infinirtStream_t; /* a cudaStream_t on NVIDIA; null is the default stream */
typedef void* infinirtEvent_t;
typedef void* infinirtGraph_t;
typedef void* infinirtGraphNode_t;
typedef void* infinirtGraphExec_t;

typedef enum {
  INFINIRT_MEMCPY_H2H = 0,
  INFINIRT_MEMCPY_H2D = 1,
  INFINIRT_MEMCPY_D2H = 2,
  INFINIRT_MEMCPY_D2D = 3
} infinirtMemcpyKind_t;

typedef enum { INFINIRT_EVENT_COMPLETE = 0, INFINIRT_EVENT_NOT_READY = 1 } infinirtEventStatus_t;

typedef enum {
  INFINIRT_EVENT_DEFAULT = 0,
  INFINIRT_EVENT_DISABLE_TIMING = 1,
  INFINIRT_EVENT_BLOCKING_SYNC = 2
} infinirtEventFlags_t;

typedef enum {
  INFINIRT_STREAM_CAPTURE_MODE_GLOBAL = 0,
  INFINIRT_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1,
  INFINIRT_STREAM_CAPTURE_MODE_RELAXED = 2
} infinirtStreamCaptureMode_t;

typedef enum {
  INFINIRT_RESOURCE_FIELD_NONE = 0,
  INFINIRT_RESOURCE_FIELD_MEMORY_CAPACITY = 1,
  INFINIRT_RESOURCE_FIELD_COMPUTE_UTILIZATION = 2,
  INFINIRT_RESOURCE_FIELD_MEMORY_BANDWIDTH_UTILIZATION = 4,
  INFINIRT_RESOURCE_FIELD_KERNEL_TIME_RATIO = 8,
  INFINIRT_RESOURCE_FIELD_COMMUNICATION = 16
} infinirtResourceField_t;

typedef struct {
  infiniDevice_t device_type;
  int device_id;
  uint64_t valid_fields; /* bits of infinirtResourceField_t */
  uint64_t estimated_fields;
  size_t free_bytes;
  size_t total_bytes;
  size_t used_bytes;
  size_t reserved_bytes;
  float compute_utilization;
  float memory_bandwidth_utilization;
  float kernel_time_ratio;
  float communication_time_ratio;
  uint64_t communication_bytes;
} infinirtDeviceResourceSnapshot_t;

SW_INFINI_API infinirtInit(void);
/* `counts` has room for INFINI_DEVICE_TYPE_COUNT. */
SW_INFINI_API infinirtGetAllDeviceCount(int* counts);
SW_INFINI_API infinirtGetDeviceCount(infiniDevice_t device, int* count);
SW_INFINI_API infinirtSetDevice(infiniDevice_t device, int id);
SW_INFINI_API infinirtGetDevice(infiniDevice_t* device, int* id);
SW_INFINI_API infinirtGetMemInfo(infiniDevice_t device, int id, size_t* free_bytes,
                                 size_t* total_bytes);
SW_INFINI_API infinirtGetDeviceResourceSnapshot(infiniDevice_t device, int id,
                                                infinirtDeviceResourceSnapshot_t* snapshot);
SW_INFINI_API infinirtDeviceSynchronize(void);

SW_INFINI_API infinirtStreamCreate(infinirtStream_t* stream);
SW_INFINI_API infinirtStreamDestroy(infinirtStream_t stream);
SW_INFINI_API infinirtStreamSynchronize(infinirtStream_t stream);
SW_INFINI_API infinirtStreamWaitEvent(infinirtStream_t stream, infinirtEvent_t event);

SW_INFINI_API infinirtEventCreate(infinirtEvent_t* event);
SW_INFINI_API infinirtEventCreateWithFlags(infinirtEvent_t* event, uint32_t flags);
SW_INFINI_API infinirtEventDestroy(infinirtEvent_t event);
SW_INFINI_API infinirtEventRecord(infinirtEvent_t event, infinirtStream_t stream);
SW_INFINI_API infinirtEventQuery(infinirtEvent_t event, infinirtEventStatus_t* status);
SW_INFINI_API infinirtEventSynchronize(infinirtEvent_t event);
SW_INFINI_API infinirtEventElapsedTime(float* milliseconds, infinirtEvent_t start,
                                       infinirtEvent_t end);

SW_INFINI_API infinirtMalloc(void** memory, size_t size);
SW_INFINI_API infinirtMallocAsync(void** memory, size_t size, infinirtStream_t stream);
SW_INFINI_API infinirtMallocHost(void** memory, size_t size);
SW_INFINI_API infinirtFree(void* memory);
SW_INFINI_API infinirtFreeAsync(void* memory, infinirtStream_t stream);
SW_INFINI_API infinirtFreeHost(void* memory);
SW_INFINI_API infinirtMemcpy(void* to, const void* from, size_t size, infinirtMemcpyKind_t kind);
SW_INFINI_API infinirtMemcpyAsync(void* to, const void* from, size_t size,
                                  infinirtMemcpyKind_t kind, infinirtStream_t stream);
SW_INFINI_API infinirtMemset(void* to, int value, size_t size);
SW_INFINI_API infinirtMemsetAsync(void* to, int value, size_t size, infinirtStream_t stream);

/* Only NVIDIA devices have graphs. The ABI spells "Luanch" so. */
SW_INFINI_API infinirtStreamBeginCapture(infinirtStream_t stream, infinirtStreamCaptureMode_t mode);
SW_INFINI_API infinirtStreamEndCapture(infinirtStream_t stream, infinirtGraph_t* graph);
SW_INFINI_API infinirtGraphInstantiate(infinirtGraphExec_t* executable, infinirtGraph_t graph,
                                       infinirtGraphNode_t* error_node, char* log, size_t log_size);
SW_INFINI_API infinirtGraphLuanch(infinirtGraphExec_t executable, infinirtStream_t stream);
SW_INFINI_API infinirtGraphDestroy(infinirtGraph_t graph);
SW_INFINI_API infinirtGraphExecDestroy(infinirtGraphExec_t executable);

#endif
