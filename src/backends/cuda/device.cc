// A CUDA device, on the driver API.

#include <mutex>
#include <unordered_set>

#include "backends/cuda/compiler.h"
#include "backends/cuda/context.h"
#include "backends/cuda/discovery.h"
#include "backends/cuda/products.h"

namespace stridewise::cuda {
namespace {

constexpr int32_t kDlpackCuda = 2;

Driver::Address device_address(const std::byte* memory) {
  return reinterpret_cast<uintptr_t>(memory);
}

// Its module is never unloaded: pending work or a captured graph may outlive the function, and the
// number of kernels is bounded.
class Function final : public gpu::Function {
 public:
  Function(const Context& context, void* handle, gpu::Entry entry, int64_t grid_blocks)
      : context_(context), handle_(handle), entry_(std::move(entry)), grid_blocks_(grid_blocks) {}

  void launch(int64_t blocks, std::span<std::byte> arguments, void* stream) const override {
    if (blocks == 0) return;
    if (blocks < 0 || blocks > grid_blocks_) {
      fail(ErrorKind::Device, context_.name(), ": ", entry_.name, ": expected at most ",
           grid_blocks_, " blocks in a launch, got ", blocks);
    }
    const Current current(context_);
    void* parameters[] = {arguments.data()};
    context_.call(context_.driver().launch, handle_, static_cast<unsigned>(blocks), 1U, 1U,
                  static_cast<unsigned>(entry_.threads), 1U, 1U, 0U, stream, parameters, nullptr);
  }

 private:
  const Context& context_;
  void* handle_;
  gpu::Entry entry_;
  int64_t grid_blocks_;
};

class Device final : public gpu::Device {
 public:
  Device(const Driver& driver, int index, int device)
      : driver_(driver), index_(index), context_(driver, device, text("cuda:", index)) {
    const auto attribute = [&](Driver::Attribute which) {
      int value = 0;
      context_.call(driver.attribute, &value, which, device);
      return value;
    };
    char product[256] = {};
    context_.call(driver.device_name, product, static_cast<int>(sizeof(product)) - 1, device);
    description_ = product;
    capability_ = 10 * attribute(Driver::kCapabilityMajor) + attribute(Driver::kCapabilityMinor);
    size_t memory_bytes = 0;
    context_.call(driver.total_memory, &memory_bytes, device);

    limits_.dialect = gpu::Dialect::Cuda;
    limits_.warp_lanes = attribute(Driver::kWarpLanes);
    limits_.block_threads = attribute(Driver::kBlockThreads);
    limits_.shared_bytes = attribute(Driver::kSharedBytes);
    limits_.grid_blocks = attribute(Driver::kGridBlocks);
    limits_.argument_bytes = 4096;
    limits_.units = attribute(Driver::kMultiprocessors);
    limits_.memory_bytes = static_cast<int64_t>(memory_bytes);
    limits_.float64 = true;
    limits_.tensor_cores = capability_ >= 80 && limits_.warp_lanes == 32;
  }

  const std::string& name() const override { return context_.name(); }
  DeviceId id() const override { return {kDlpackCuda, index_}; }
  std::string description() const override { return description_; }
  const gpu::Limits& limits() const override { return limits_; }

  std::string compiler_identity() const override {
    context_.refuse_if_forked();
    return naming_errors(name().c_str(), [&] { return identify_compiler(capability_); });
  }

  gpu::FunctionPointer compile(const std::string& source, const gpu::Entry& entry,
                               std::string* binary) const override {
    context_.refuse_if_forked();
    std::string image = naming_errors(
        name().c_str(), [&] { return compile_image(source, entry.name, capability_); });
    gpu::FunctionPointer function = load(image, entry);
    if (binary != nullptr) *binary = std::move(image);
    return function;
  }

  gpu::FunctionPointer load(const std::string& binary, const gpu::Entry& entry) const override {
    const CurrentAndRelaxed current(context_);
    void* module = nullptr;
    context_.call(driver_.load_module, &module, binary.c_str());
    // This also moves the code to the device, which a lazy driver would leave to the launch.
    void* function = nullptr;
    const int result = driver_.find_function(&function, module, entry.name.c_str());
    if (result != kSuccess) {
      driver_.unload_module(module);
      context_.check(text(driver_.find_function.name(), " of ", entry.name).c_str(), result);
    }
    return std::make_unique<Function>(context_, function, entry, limits_.grid_blocks);
  }

  std::byte* allocate(int64_t bytes) const override {
    const CurrentAndRelaxed current(context_);
    Driver::Address address = 0;
    const int result = driver_.allocate(&address, std::max<int64_t>(bytes, 1));
    if (result == Driver::kOutOfMemory) return nullptr;
    context_.check(driver_.allocate.name(), result);
    return reinterpret_cast<std::byte*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  // The driver waits for the work that is pending on the device before it frees such memory.
  // Waiting here as well, for the whole context, would ruin any graph that is being recorded.
  void release(std::byte* memory) const noexcept override {
    if (memory == nullptr || is_forked() || forget_import(memory)) return;
    dispose(driver_.release, device_address(memory));
  }

  void* native_context() const override { return context_.handle(); }
  NativeMemory native_memory(const std::byte* address) const override {
    return {const_cast<std::byte*>(address), 0};
  }
  std::byte* address_of(void* data) const override { return static_cast<std::byte*>(data); }
  std::byte* import_memory(void* handle) const override {
    context_.refuse_if_forked();
    const std::lock_guard lock(imports_mutex_);
    imports_.insert(handle);
    return address_of(handle);
  }

  void upload(std::byte* to, const std::byte* from, int64_t bytes, void* stream) const override {
    if (bytes == 0) return;
    const CurrentAndRelaxed current(context_);
    refuse_if_capturing(stream, "copy from the host on");
    context_.call(driver_.upload, device_address(to), from, bytes, stream);
    // The device reads pinned memory, and on some machines any memory, only when the copy runs.
    context_.call(driver_.synchronize_stream, stream);
  }

  void download(std::byte* to, const std::byte* from, int64_t bytes, void* stream) const override {
    const CurrentAndRelaxed current(context_);
    refuse_if_capturing(stream, "copy to the host on");
    if (bytes != 0) context_.call(driver_.download, to, device_address(from), bytes, stream);
    context_.call(driver_.synchronize_stream, stream);
  }

  void* create_stream() const override {
    void* stream = nullptr;
    call(driver_.create_stream, &stream, Driver::kNonBlocking);
    return stream;
  }
  void destroy_stream(void* stream) const noexcept override {
    if (stream != nullptr) dispose(driver_.destroy_stream, stream);
  }
  void synchronize(void* stream) const override {
    const CurrentAndRelaxed current(context_);
    refuse_if_capturing(stream, "wait for");
    context_.call(driver_.synchronize_stream, stream);
  }
  void synchronize_all() const override { call(driver_.synchronize_context); }

  bool is_capturing(void* stream) const override {
    if (stream == nullptr) return false;  // the legacy stream cannot record
    const Current current(context_);
    int status = Driver::kNotCapturing;
    context_.call(driver_.capture_status, stream, &status);
    return status != Driver::kNotCapturing;
  }

  void* create_event() const override {
    void* event = nullptr;
    call(driver_.create_event, &event, 0U);
    return event;
  }
  void destroy_event(void* event) const noexcept override {
    if (event != nullptr) dispose(driver_.destroy_event, event);
  }
  void record(void* event, void* stream) const override {
    call(driver_.record_event, event, stream);
  }
  void wait(void* stream, void* event) const override {
    call(driver_.wait_for_event, stream, event, 0U);
  }
  bool is_done(void* event) const override {
    const CurrentAndRelaxed current(context_);
    const int result = driver_.query_event(event);
    if (result == Driver::kNotReady) return false;
    context_.check(driver_.query_event.name(), result);
    return true;
  }
  void synchronize_event(void* event) const override { call(driver_.synchronize_event, event); }
  double seconds_between(void* start, void* end) const override {
    float milliseconds = 0;
    call(driver_.milliseconds_between, &milliseconds, start, end);
    return milliseconds / 1000.0;
  }

  std::unique_ptr<const gpu::LibraryCall> library_call(const GemmProblem& problem,
                                                       std::string& reason) const override {
    return plan_product(problem, capability_, handles_, reason);
  }

 private:
  template <class Callee, class... Arguments>
  void call(const Callee& callee, Arguments... arguments) const {
    const CurrentAndRelaxed current(context_);
    context_.call(callee, arguments...);
  }

  // This fails after a fork, after a fault and while the process exits. The resource is then out of
  // reach, and a destructor has nobody to tell.
  template <class Callee, class Resource>
  void dispose(const Callee& callee, Resource resource) const noexcept {
    try {
      call(callee, resource);
    } catch (const std::exception&) {
      return;
    }
  }

  bool forget_import(void* memory) const {
    const std::lock_guard lock(imports_mutex_);
    return !imports_.extract(memory).empty();
  }

  // The driver would refuse as well, but ruin the recording.
  void refuse_if_capturing(void* stream, const char* action) const {
    if (!is_capturing(stream)) return;
    fail(ErrorKind::Device, name(), ": cannot ", action, " a stream that is capturing a graph");
  }

  const Driver& driver_;
  int index_;
  Context context_;
  std::string description_;
  int capability_ = 0;
  gpu::Limits limits_;
  mutable HandlePool handles_{context_};
  mutable std::mutex imports_mutex_;
  mutable std::unordered_multiset<void*> imports_;  // the caller's, so not to be freed
};

}  // namespace

gpu::Discovery discover() {
  if (is_forked()) return {{}, "CUDA cannot be used in a forked child of a process that used it"};
  gpu::Discovery discovery;
  try {
    const Driver& driver = open_driver();
    const auto check = [&](int result) {
      if (result == kSuccess) return;
      fail(ErrorKind::Device, "could not list the CUDA devices: ", describe_result(driver, result));
    };
    int count = 0;
    check(driver.device_count(&count));
    for (int index = 0; index < count; ++index) {
      int device = 0;
      check(driver.device(&device, index));
      discovery.devices.push_back(std::make_unique<Device>(driver, index, device));
    }
    if (count == 0) discovery.absence = "NVIDIA's driver found no device";
  } catch (const Error& error) {
    discovery.absence = error.what();
  }
  return discovery;
}

}  // namespace stridewise::cuda
