#include "backends/opencl/context.h"

#include <utility>
#include <vector>

namespace stridewise::opencl {

Context::Context(const Driver& driver, Handle platform, Handle device, std::string name)
    : driver_(driver), platform_(platform), device_(device), name_(std::move(name)) {}

Context::~Context() {
  if (is_inherited()) return;
  while (!queues_.empty()) destroy_queue(*queues_.begin());
}

void Context::refuse(Status status, const std::string& action) const {
  // Drivers that allocate lazily report a lack of memory from whichever call first needs it.
  const bool memory = status == kAllocationFailure || status == kOutOfHostMemory;
  fail(memory ? ErrorKind::Memory : ErrorKind::Device, name_, memory ? ": out of memory" : "",
       ": could not ", action, " (", status_name(status), ")");
}

Owned Context::make_queue(Handle context) const {
  Status status = kSuccess;
  Handle queue = api().clCreateCommandQueue(context, device_, kProfilingQueue, &status);
  check(status, "create a command queue");
  return own(queue, api().clReleaseCommandQueue);
}

Handle Context::native() {
  const Api& cl = api();
  if (default_queue_ != nullptr) return context_.get();
  const std::lock_guard lock(mutex_);
  if (default_queue_ != nullptr) return context_.get();
  const intptr_t properties[] = {kContextPlatform, reinterpret_cast<intptr_t>(platform_), 0};
  Status status = kSuccess;
  Handle context = cl.clCreateContext(properties, 1, &device_, nullptr, nullptr, &status);
  check(status, "create a context");
  context_ = own(context, cl.clReleaseContext);
  Owned queue = make_queue(context);
  queues_.insert(queue.get());
  default_queue_ = queue.release();
  return context;
}

Handle Context::queue(void* stream) {
  Handle context = native();
  if (stream == nullptr) return default_queue_;
  const std::lock_guard lock(mutex_);
  if (queues_.contains(stream)) return stream;
  const Api& cl = api();
  if (property<Handle>(cl.clGetCommandQueueInfo, stream, kQueueContext) != context) {
    fail(ErrorKind::Value, name_,
         ": stream: expected a command queue of the device's context, got one of another");
  }
  if (property<Flags>(cl.clGetCommandQueueInfo, stream, kQueueProperties) & kOutOfOrderQueue) {
    fail(ErrorKind::Value, name_,
         ": stream: expected an in-order command queue, got an out-of-order one");
  }
  check(cl.clRetainCommandQueue(stream), "retain a command queue");
  queues_.insert(stream);
  return stream;
}

Handle Context::create_queue() {
  Owned queue = make_queue(native());
  const std::lock_guard lock(mutex_);
  queues_.insert(queue.get());
  return queue.release();
}

void Context::destroy_queue(Handle queue) noexcept {
  if (is_inherited()) return;
  {
    const std::lock_guard lock(mutex_);
    if (!queues_.contains(queue)) return;
  }
  // First, because `finish_all` could not wait for its work afterwards.
  driver_.api.clFinish(queue);
  const std::lock_guard lock(mutex_);
  if (queues_.erase(queue) != 0) driver_.api.clReleaseCommandQueue(queue);
}

void Context::finish_all() {
  const Api& cl = api();
  std::vector<Owned> queues;  // so that other threads can go on while this one waits
  {
    const std::lock_guard lock(mutex_);
    for (Handle queue : queues_) {
      check(cl.clRetainCommandQueue(queue), "retain a command queue");
      queues.push_back(own(queue, cl.clReleaseCommandQueue));
    }
  }
  for (const Owned& queue : queues) check(cl.clFinish(queue.get()), "finish a stream's work");
}

}  // namespace stridewise::opencl
