#include "backends/opencl/context.h"

#include <cstdlib>
#include <thread>
#include <utility>

namespace stridewise::opencl {
namespace {

// PoCL generates a kernel's code on a thread of its own, after the launch has returned, and crashes
// if the process meanwhile destroys LLVM's static objects. So pending work is finished at exit.
// Other drivers are left alone: Oclgrind, for one, crashes if it is called that late.
class PoclContexts {
 public:
  // Never destroyed, because it is needed while static objects are.
  static PoclContexts& all() {
    static PoclContexts& contexts = *new PoclContexts;
    return contexts;
  }

  void add(Context* context) {
    [[maybe_unused]] static const int handler = std::atexit([] { all().finish(); });
    const std::lock_guard lock(mutex_);
    contexts_.insert(context);
  }
  void remove(Context* context) {
    const std::lock_guard lock(mutex_);
    contexts_.erase(context);
  }
  void finish() noexcept {
    if (!process_.is_current()) return;
    const std::lock_guard lock(mutex_);
    const auto deadline = std::chrono::steady_clock::now() + kPatience;
    std::erase_if(contexts_, [&](Context* context) {
      try {
        return !context->finish_all_by(deadline);  // not worth waiting for twice
      } catch (const std::exception&) {
        return true;  // nobody is left to tell
      }
    });
  }

 private:
  // A caller's queue may be waiting for an event that will never come.
  static constexpr std::chrono::seconds kPatience{30};

  gpu::Process process_;
  std::mutex mutex_;
  std::unordered_set<Context*> contexts_;
};

// LLVM makes some static objects late, and those are destroyed before our atexit handler runs.
// Only the exiting thread's own objects come earlier still, so the thread that loads the library,
// which is nearly always the main one, gets such an object.
[[maybe_unused]] const bool kFinishesBeforeExit = []() noexcept {
  struct Finisher {
    ~Finisher() { PoclContexts::all().finish(); }
  };
  thread_local const Finisher finisher;
  return true;
}();

}  // namespace

Context::Context(const Driver& driver, Handle platform, Handle device, std::string name)
    : driver_(driver), platform_(platform), device_(device), name_(std::move(name)) {
  if (is_pocl()) PoclContexts::all().add(this);
}

Context::~Context() {
  if (is_inherited()) return;
  PoclContexts::all().remove(this);
  while (!queues_.empty()) destroy_queue(*queues_.begin());
}

bool Context::is_pocl() const {
  return property<std::string>(api().clGetPlatformInfo, platform_, kPlatformName) ==
         "Portable Computing Language";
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

std::vector<Owned> Context::all_queues() {
  const Api& cl = api();
  std::vector<Owned> queues;
  const std::lock_guard lock(mutex_);
  for (Handle queue : queues_) {
    check(cl.clRetainCommandQueue(queue), "retain a command queue");
    queues.push_back(own(queue, cl.clReleaseCommandQueue));
  }
  return queues;
}

void Context::finish_all() {
  for (const Owned& queue : all_queues()) {
    check(api().clFinish(queue.get()), "finish a stream's work");
  }
}

Owned Context::mark(Handle queue) const {
  Handle marker = nullptr;
  check(api().clEnqueueMarkerWithWaitList(queue, 0, nullptr, &marker), "record an event");
  Owned owned = own(marker, api().clReleaseEvent);
  // A driver may hold commands back until then, and polling or another queue would wait for ever.
  check(api().clFlush(queue), "submit a stream's work");
  return owned;
}

bool Context::is_reached(Handle marker) const {
  Status state = kComplete;
  check(api().clGetEventInfo(marker, kEventStatus, sizeof(state), &state, nullptr),
        "query an event");
  if (state < kComplete) refuse(state, "finish the work before an event");
  return state == kComplete;
}

bool Context::finish_all_by(std::chrono::steady_clock::time_point deadline) {
  for (const Owned& queue : all_queues()) {
    const Owned marker = mark(queue.get());
    while (!is_reached(marker.get())) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }
  return true;
}

}  // namespace stridewise::opencl
