#include "backends/opencl/device.h"

#include <algorithm>
#include <array>
#include <bit>

#include "backends/opencl/compiler.h"

namespace stridewise::opencl {
namespace {

constexpr int32_t kDLPackType = 4;
constexpr size_t kMostBlockThreads = 256;

gpu::Limits limits_of(const Api& cl, Handle device) {
  Api::Info* const info = cl.clGetDeviceInfo;
  // There is a size for each dimension: three, on every known device.
  const size_t along_x = property<std::array<size_t, 16>>(info, device, kDeviceWorkItemSizes)[0];
  const size_t in_all = property<size_t>(info, device, kDeviceWorkGroupSize);
  gpu::Limits limits;
  limits.dialect = gpu::Dialect::OpenCl;
  limits.warp_lanes = 1;
  limits.block_threads =
      std::bit_floor(std::clamp<size_t>(std::min(along_x, in_all), 1, kMostBlockThreads));
  limits.shared_bytes = property<int64_t>(info, device, kDeviceLocalMemory);
  limits.grid_blocks = kMostWorkItems / limits.block_threads;
  limits.argument_bytes = property<size_t>(info, device, kDeviceParameterSize);
  limits.units = std::max(property<int32_t>(info, device, kDeviceComputeUnits), 1);
  limits.memory_bytes = property<int64_t>(info, device, kDeviceGlobalMemory);
  limits.gpu = (property<Flags>(info, device, kDeviceType) & kGpuDevice) != 0;
  limits.float64 = property<std::string>(info, device, kDeviceExtensions).find("cl_khr_fp64") !=
                   std::string::npos;
  return limits;
}

// A cl_event stands for one command, so each record puts a new marker in place of the last.
struct Event {
  const Context* context;
  std::mutex mutex;
  std::shared_ptr<void> marker;
};

class Device final : public gpu::Device {
 public:
  Device(const Driver& driver, Handle platform, Handle device, int index)
      : context_(driver, platform, device, text("opencl:", index)),
        buffers_(context_),
        compiler_(context_, buffers_),
        index_(index),
        limits_(limits_of(driver.api, device)) {
    const auto of_platform = [&](Property name) {
      return property<std::string>(driver.api.clGetPlatformInfo, platform, name);
    };
    const auto of_device = [&](Property name) {
      return property<std::string>(driver.api.clGetDeviceInfo, device, name);
    };
    description_ = text(of_device(kDeviceName), " (", of_platform(kPlatformName), ")");
    identity_ =
        text(description_, '\n', of_platform(kPlatformVersion), '\n', of_device(kDeviceVersion),
             '\n', of_device(kDriverVersion), '\n', compiler_.options());
  }

  const std::string& name() const override { return context_.name(); }
  DeviceId id() const override { return {kDLPackType, index_}; }
  std::string description() const override { return description_; }
  const gpu::Limits& limits() const override { return limits_; }

  std::string compiler_identity() const override { return identity_; }
  gpu::FunctionPointer compile(const std::string& source, const gpu::Entry& entry,
                               std::string* binary) const override {
    return compiler_.compile(source, entry, binary);
  }
  gpu::FunctionPointer load(const std::string& binary, const gpu::Entry& entry) const override {
    return compiler_.load(binary, entry);
  }

  std::byte* allocate(int64_t bytes) const override { return buffers_.allocate(bytes); }
  void release(std::byte* memory) const noexcept override { buffers_.release(memory); }
  void* native_context() const override { return context_.native(); }
  NativeMemory native_memory(const std::byte* address) const override {
    return address != nullptr ? buffers_.locate(address) : NativeMemory{};
  }
  std::byte* address_of(void* data) const override { return buffers_.address_of(data); }
  std::byte* import_memory(void* handle) const override { return buffers_.import(handle); }

  void* create_stream() const override { return context_.create_queue(); }
  void destroy_stream(void* stream) const noexcept override { context_.destroy_queue(stream); }
  void synchronize(void* stream) const override {
    context_.check(cl().clFinish(context_.queue(stream)), "finish a stream's work");
  }
  void synchronize_all() const override { context_.finish_all(); }

  void* create_event() const override {
    context_.require_usable();
    return new Event{&context_, {}, nullptr};
  }
  void destroy_event(void* event) const noexcept override { delete static_cast<Event*>(event); }
  void record(void* event, void* stream) const override {
    Event& ours = checked(event);
    std::shared_ptr<void> marker = context_.mark(context_.queue(stream));
    const std::lock_guard lock(ours.mutex);
    ours.marker.swap(marker);
  }
  void wait(void* stream, void* event) const override {
    Handle queue = context_.queue(stream);
    const std::shared_ptr<void> latest = latest_marker(event);
    if (Handle marker = latest.get()) {
      context_.check(cl().clEnqueueBarrierWithWaitList(queue, 1, &marker, nullptr),
                     "make a stream wait for an event");
    }
  }
  bool is_done(void* event) const override {
    const std::shared_ptr<void> marker = latest_marker(event);
    return !marker || context_.is_reached(marker.get());
  }
  void synchronize_event(void* event) const override {
    const std::shared_ptr<void> latest = latest_marker(event);
    if (Handle marker = latest.get()) {
      context_.check(cl().clWaitForEvents(1, &marker), "wait for an event");
    }
  }
  double seconds_between(void* start, void* end) const override {
    const uint64_t from = nanoseconds_at(start, "start");
    return static_cast<double>(static_cast<int64_t>(nanoseconds_at(end, "end") - from)) * 1e-9;
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes, void* stream) const override {
    Handle queue = context_.queue(stream);
    if (bytes == 0) return;
    const NativeMemory memory = buffers_.locate(to, bytes);
    context_.check(cl().clEnqueueWriteBuffer(queue, memory.handle, /*blocking*/ 1,
                                             memory.offset_bytes, bytes, from, 0, nullptr, nullptr),
                   "copy to the device");
  }
  void download(std::byte* to, const std::byte* from, int64_t bytes, void* stream) const override {
    if (bytes == 0) return synchronize(stream);
    Handle queue = context_.queue(stream);
    const NativeMemory memory = buffers_.locate(from, bytes);
    context_.check(cl().clEnqueueReadBuffer(queue, memory.handle, /*blocking*/ 1,
                                            memory.offset_bytes, bytes, to, 0, nullptr, nullptr),
                   "copy from the device");
  }

 private:
  const Api& cl() const { return context_.api(); }

  Event& checked(void* event) const {
    context_.require_usable();
    auto* ours = static_cast<Event*>(event);
    if (ours == nullptr || ours->context != &context_) {
      fail(ErrorKind::Value, name(), ": event: expected one of this device, got ",
           ours == nullptr ? "null" : "one of " + ours->context->name());
    }
    return *ours;
  }
  std::shared_ptr<void> latest_marker(void* event) const {
    Event& ours = checked(event);
    const std::lock_guard lock(ours.mutex);
    return ours.marker;
  }
  uint64_t nanoseconds_at(void* event, const char* operand) const {
    const std::shared_ptr<void> marker = latest_marker(event);
    if (!marker || !context_.is_reached(marker.get())) {
      fail(ErrorKind::Value, name(), ": ", operand, ": expected an event that is done, got one ",
           marker ? "that is pending" : "that was never recorded");
    }
    uint64_t time = 0;
    const Status status =
        cl().clGetEventProfilingInfo(marker.get(), kProfilingEnd, sizeof(time), &time, nullptr);
    if (status == kProfilingUnavailable) {
      fail(ErrorKind::Value, name(), ": ", operand,
           ": expected an event on a queue with CL_QUEUE_PROFILING_ENABLE, got one without");
    }
    context_.check(status, "read an event's time");
    return time;
  }

  mutable Context context_;
  mutable Buffers buffers_;
  Compiler compiler_;
  int index_;
  gpu::Limits limits_;
  std::string description_;
  std::string identity_;
};

}  // namespace

std::unique_ptr<const gpu::Device> make_device(const Driver& driver, Handle platform, Handle device,
                                               int index) {
  return std::make_unique<Device>(driver, platform, device, index);
}

}  // namespace stridewise::opencl
