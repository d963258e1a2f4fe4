// The OpenCL driver on the machine's first device.

#include <bit>
#include <chrono>

#include "backends/gpu/backend.h"
#include "backends/opencl/api.h"
#include "backends/opencl/discovery.h"
#include "checks.h"

namespace stridewise::opencl {
namespace {

constexpr int kThreads = 32;
constexpr int64_t kBytes = kThreads * sizeof(int32_t);
using Values = std::vector<int32_t>;

// The unused variable would draw a warning.
constexpr const char* kSource = R"(
typedef struct { long to, from, amount; } Arguments;
__kernel __attribute__((reqd_work_group_size(32, 1, 1)))
void add(__global uchar* buffer0, __global uchar* buffer1, const Arguments p) {
  int unused = 1.5;
  const size_t i = get_global_id(0);
  const int base = buffer1 ? ((__global int*)(buffer1 + p.from))[i] : 0;
  ((__global int*)(buffer0 + p.to))[i] = base + (int)p.amount;
})";
const gpu::Entry kEntry = {"add", kThreads, 2};

void add(const gpu::Function& function, std::byte* to, const std::byte* from, int64_t amount,
         void* stream = nullptr, int64_t blocks = 1) {
  int64_t words[] = {std::bit_cast<int64_t>(to), std::bit_cast<int64_t>(from), amount};
  function.launch(blocks, std::as_writable_bytes(std::span(words)), stream);
}

class OpenCl : public testing::Test {
 protected:
  void SetUp() override {
    gpu::Discovery found = discover();
    if (found.devices.empty()) {
      const char* required = std::getenv("STRIDEWISE_REQUIRE_DEVICES");
      if (required != nullptr && std::string(required) == "1") FAIL() << found.absence;
      GTEST_SKIP() << found.absence;
    }
    device = std::move(found.devices[0]);
    const char* chosen = std::getenv("STRIDEWISE_OPENCL_LIBRARY");
    library = std::make_unique<gpu::SharedLibrary>(
        "OpenCL", std::vector<std::string>{chosen ? chosen : "libOpenCL.so.1", "libOpenCL.so"});
    cl = std::make_unique<Api>(*library);
  }

  gpu::FunctionPointer compile() const { return device->compile(kSource, kEntry, nullptr); }
  static Values read(const Queues& queues, const std::byte* from, void* stream = nullptr) {
    Values values(kThreads);
    queues.download(reinterpret_cast<std::byte*>(values.data()), from, kBytes, stream);
    return values;
  }

  // What a caller with OpenCL code of its own would do.
  Handle create_queue(Handle context, Flags flags) const {
    constexpr Property kContextDevices = 0x1081;
    Handle id = property<Handle>(library->required<Api::Info>("clGetContextInfo"), context,
                                 kContextDevices);
    return cl->clCreateCommandQueue(context, id, flags, nullptr);
  }
  Handle create_buffer(Handle context, size_t bytes) const {
    return cl->clCreateBuffer(context, kReadWrite, bytes, nullptr, nullptr);
  }
  // The queue's later work waits until `resume` is given the result.
  Handle pause(Handle queue) const {
    Handle gate = library->required<Handle(Handle, Status*)>("clCreateUserEvent")(
        property<Handle>(cl->clGetCommandQueueInfo, queue, kQueueContext), nullptr);
    EXPECT_EQ(cl->clEnqueueBarrierWithWaitList(queue, 1, &gate, nullptr), kSuccess);
    return gate;
  }
  void resume(Handle gate) const {
    // Time for work that is wrongly free to run.
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    library->required<Status(Handle, Status)>("clSetUserEventStatus")(gate, kComplete);
    cl->clReleaseEvent(gate);
  }

  std::unique_ptr<const gpu::Device> device;
  std::unique_ptr<gpu::SharedLibrary> library;
  std::unique_ptr<Api> cl;
};

TEST_F(OpenCl, RunsAKernelOnOffsetsAndOnAnAbsentTensor) {
  testing::internal::CaptureStderr();
  const gpu::FunctionPointer function = compile();
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");
  std::byte* memory = device->allocate(4 * kBytes);
  Values values(kThreads, 40);
  device->upload(memory + 4, reinterpret_cast<std::byte*>(values.data()), kBytes, nullptr);
  values.assign(kThreads, -1);
  add(*function, memory + 2 * kBytes, memory + 4, 2);
  add(*function, memory + 3 * kBytes, nullptr, 7);
  add(*function, memory + 3 * kBytes, nullptr, 8, nullptr, 0);
  EXPECT_EQ(read(*device, memory + 2 * kBytes), Values(kThreads, 42));
  EXPECT_EQ(read(*device, memory + 3 * kBytes), Values(kThreads, 7));
  EXPECT_TRUE(refuses(ErrorKind::Device, "work-groups",
                      [&] { add(*function, memory, nullptr, 0, nullptr, int64_t{1} << 26); }));
}

TEST_F(OpenCl, LoadsItsOwnBinaryAndRefusesAnother) {
  const Variable generic("POCL_WORK_GROUP_SPECIALIZATION", "0");  // or PoCL is asked for none
  device = std::move(discover().devices.at(0));
  std::string binary;
  device->compile(kSource, kEntry, &binary);
  std::byte* memory = device->allocate(kBytes);
  add(*device->load(binary, kEntry), memory, nullptr, 3);
  EXPECT_EQ(read(*device, memory), Values(kThreads, 3));
  EXPECT_TRUE(refuses(ErrorKind::Device, "opencl:0: could not",
                      [&] { device->load(std::string(1000, 'x'), kEntry); }));
}

TEST_F(OpenCl, AFailedBuildCarriesItsLog) {
  EXPECT_TRUE(refuses(ErrorKind::Device, "never_declared", [&] {
    device->compile("__kernel void add() { never_declared = 1; }", kEntry, nullptr);
  }));
  EXPECT_TRUE(refuses(ErrorKind::Device, "the kernel absent (CL_INVALID_KERNEL_NAME)", [&] {
    device->compile(kSource, {"absent", kThreads, 2}, nullptr);
  }));
}

TEST_F(OpenCl, ManyThreadsLaunchOneKernel) {
  constexpr int kRounds = 400;
  const gpu::FunctionPointer function = compile();
  on_threads(8, [&](int thread) {
    void* stream = thread % 2 ? device->create_stream() : nullptr;
    std::byte* memory = device->allocate(kBytes);
    for (int round = 0; round < kRounds; ++round) {
      add(*function, memory, round > 0 ? memory : nullptr, thread + 1, stream);
    }
    EXPECT_EQ(read(*device, memory, stream), Values(kThreads, kRounds * (thread + 1)));
    device->release(memory);
    if (stream != nullptr) device->destroy_stream(stream);
  });
}

TEST_F(OpenCl, AddressesAreAlignedAndNotTheHosts) {
  std::byte* memory = device->allocate(100);
  EXPECT_GT(std::bit_cast<int64_t>(memory), int64_t{1} << 57);
  EXPECT_EQ(std::bit_cast<int64_t>(memory) % 128, 0);
  const NativeMemory native = device->native_memory(memory + 100);
  EXPECT_EQ(native.offset_bytes, 100);
  EXPECT_EQ(device->address_of(native.handle), memory);
  EXPECT_EQ(device->address_of(memory + 3), memory + 3);
  EXPECT_TRUE(refuses(ErrorKind::Value, "within a buffer of 100 bytes, got 128 bytes at offset 0",
                      [&] { read(*device, memory); }));
}

TEST_F(OpenCl, RefusesAnAddressOfNoLiveBufferOfItsOwn) {
  const gpu::FunctionPointer function = compile();
  const gpu::Discovery others = discover();
  std::byte* released = device->allocate(kBytes);
  device->release(released);
  std::byte* live = device->allocate(kBytes);
  std::byte on_host[kBytes];
  for (std::byte* bad : {released, others.devices.at(0)->allocate(kBytes), +on_host, live + 4096,
                         live + (int64_t{1} << 60)}) {
    EXPECT_TRUE(
        refuses(ErrorKind::Value, "opencl:0: expected", [&] { add(*function, live, bad, 0); }));
    EXPECT_TRUE(refuses(ErrorKind::Value, "opencl:0: expected", [&] { device->address_of(bad); }));
  }
}

TEST_F(OpenCl, GoesOnAfterMoreBuffersThanAPageOfSlots) {
  std::vector<std::byte*> buffers(5000);
  for (int round = 0; round < 2; ++round) {
    for (std::byte*& buffer : buffers) buffer = device->allocate(1);
    for (std::byte* buffer : buffers) {
      ASSERT_EQ(device->address_of(device->native_memory(buffer).handle), buffer);
      device->release(buffer);
    }
  }
}

TEST_F(OpenCl, GoesOnAfterRunningOutOfMemory) {
  const int64_t total_bytes = device->limits().memory_bytes;
  std::byte* memory = device->allocate(kBytes);
  EXPECT_EQ(device->allocate(total_bytes), nullptr);
  EXPECT_EQ(device->allocate(INT64_MAX), nullptr);
  const auto backend = gpu::make_backend(std::move(device));
  EXPECT_TRUE(refuses(ErrorKind::Memory, "opencl:0: out of memory",
                      [&] { backend->allocate(total_bytes); }));
  const Values values(kThreads, 5);
  backend->accelerator()->upload(memory, std::as_bytes(std::span(values)).data(), kBytes, nullptr);
  EXPECT_EQ(read(*backend->accelerator(), memory), values);
  EXPECT_NE(backend->allocate(kBytes), nullptr);
}

TEST_F(OpenCl, RetainsAnImportedBufferUntilItsLastRelease) {
  Handle buffer = create_buffer(device->native_context(), kBytes);
  EXPECT_TRUE(refuses(ErrorKind::Value, "imported", [&] { device->address_of(buffer); }));
  std::byte* memory = device->import_memory(buffer);
  EXPECT_EQ(device->import_memory(buffer), memory);
  EXPECT_EQ(device->address_of(buffer), memory);
  cl->clReleaseMemObject(buffer);
  device->release(memory);
  add(*compile(), memory, nullptr, 9);
  EXPECT_EQ(read(*device, memory), Values(kThreads, 9));
  device->release(memory);
  EXPECT_TRUE(refuses(ErrorKind::Value, "live buffer", [&] { read(*device, memory); }));
}

TEST_F(OpenCl, AddressesASubBufferWithinItsParent) {
  std::byte* whole = device->allocate(8192);
  const size_t region[] = {4096, 4096};
  constexpr uint32_t kRegion = 0x1220;
  Handle part = library->required<Handle(Handle, Flags, uint32_t, const void*, Status*)>(
      "clCreateSubBuffer")(device->native_memory(whole).handle, 0, kRegion, region, nullptr);
  EXPECT_EQ(device->import_memory(part), whole + 4096);
  device->release(whole);
  EXPECT_EQ(device->address_of(part), whole + 4096);
  device->release(whole + 4096);
  EXPECT_TRUE(refuses(ErrorKind::Value, "imported", [&] { device->address_of(part); }));
  cl->clReleaseMemObject(part);
}

TEST_F(OpenCl, RefusesObjectsOfAnotherContext) {
  const gpu::Discovery others = discover();
  const gpu::Device& other = *others.devices.at(0);
  Handle buffer = other.native_memory(other.allocate(kBytes)).handle;
  void* stream = other.create_stream();
  void* event = other.create_event();
  EXPECT_TRUE(refuses(ErrorKind::Value, "one of another", [&] { device->import_memory(buffer); }));
  EXPECT_TRUE(refuses(ErrorKind::Value, "one of another", [&] { device->synchronize(stream); }));
  EXPECT_TRUE(refuses(ErrorKind::Value, "event: expected", [&] { device->wait(nullptr, event); }));
  other.destroy_event(event);
}

TEST_F(OpenCl, RefusesAnOutOfOrderQueue) {
  Handle queue = create_queue(device->native_context(), kOutOfOrderQueue);
  if (queue == nullptr) GTEST_SKIP() << "the device has no out-of-order queues";
  EXPECT_TRUE(refuses(ErrorKind::Value, "in-order", [&] { device->synchronize(queue); }));
  cl->clReleaseCommandQueue(queue);
}

TEST_F(OpenCl, WaitsForACallersQueue) {
  Handle queue = create_queue(device->native_context(), 0);
  void* event = device->create_event();
  Handle gate = pause(queue);
  device->record(event, queue);
  cl->clReleaseCommandQueue(queue);
  std::thread opener([&] { resume(gate); });
  device->synchronize_all();
  EXPECT_TRUE(device->is_done(event));
  opener.join();
  EXPECT_TRUE(refuses(ErrorKind::Value, "CL_QUEUE_PROFILING_ENABLE",
                      [&] { device->seconds_between(event, event); }));
  device->destroy_event(event);
}

TEST_F(OpenCl, EventsOrderAndTimeStreams) {
  const gpu::FunctionPointer function = compile();
  std::byte* memory = device->allocate(kBytes);
  void* stream = device->create_stream();
  void* start = device->create_event();
  void* end = device->create_event();
  const auto seconds = [&] { return device->seconds_between(start, end); };
  EXPECT_TRUE(device->is_done(end));
  device->wait(stream, end);
  device->synchronize_event(end);
  EXPECT_TRUE(refuses(ErrorKind::Value, "never recorded", seconds));

  add(*function, memory, nullptr, 0, stream);
  device->record(start, stream);
  device->synchronize_event(start);
  Handle gate = pause(stream);
  add(*function, memory, nullptr, 10, stream);
  device->record(end, stream);
  device->wait(nullptr, end);
  add(*function, memory, memory, 1);
  EXPECT_FALSE(device->is_done(end));
  EXPECT_TRUE(refuses(ErrorKind::Value, "end: expected an event that is done", seconds));
  resume(gate);
  EXPECT_EQ(read(*device, memory), Values(kThreads, 11));
  EXPECT_TRUE(device->is_done(end));
  EXPECT_GT(seconds(), 0.04);
  EXPECT_LT(seconds(), 40);
  device->destroy_event(start);
  device->destroy_event(end);
}

TEST_F(OpenCl, AReusedBlockWaitsForItsLastReaderAndTheHostDoesNot) {
  const gpu::Device& driver = *device;
  const auto backend = gpu::make_backend(std::move(device));
  const gpu::FunctionPointer function = driver.compile(kSource, kEntry, nullptr);
  const Accelerator& runtime = *backend->accelerator();
  void* reader = runtime.create_stream();
  std::byte* input = backend->allocate(kBytes);
  std::byte* output = runtime.allocate_on(kBytes, reader);
  add(*function, input, nullptr, 1);
  runtime.synchronize(nullptr);

  Handle gate = pause(reader);
  add(*function, output, input, 0, reader);
  runtime.note_use(input, reader);
  backend->release(input);
  EXPECT_EQ(backend->allocate(kBytes), input);
  add(*function, input, nullptr, 2);
  resume(gate);
  runtime.destroy_stream(reader);
  EXPECT_EQ(read(runtime, output), Values(kThreads, 1));
  EXPECT_EQ(read(runtime, input), Values(kThreads, 2));
}

TEST_F(OpenCl, AForkedChildIsRefusedAndFreesNothing) {
  gpu::FunctionPointer function = compile();
  std::byte* memory = device->allocate(kBytes);
  void* stream = device->create_stream();
  void* event = device->create_event();
  add(*function, memory, nullptr, 6);
  device->record(event, nullptr);
  device->synchronize_all();
  EXPECT_TRUE(passes_in_child([&] {
    const auto refused = [](const auto& body) {
      return refuses(ErrorKind::Device, "forked", body);
    };
    EXPECT_TRUE(refused([&] { add(*function, memory, nullptr, 0); }));
    EXPECT_TRUE(refused([&] { read(*device, memory); }));
    EXPECT_TRUE(refused([&] { compile(); }));
    EXPECT_TRUE(refused([&] { device->allocate(kBytes); }));
    EXPECT_TRUE(refused([&] { device->synchronize_all(); }));
    EXPECT_TRUE(refused([&] { device->synchronize_event(event); }));
    EXPECT_PRED_FORMAT2(testing::IsSubstring, "forked", discover().absence);
    device->release(memory);
    EXPECT_NE(device->native_memory(memory).handle, nullptr);
    device->destroy_event(event);
    device->destroy_stream(stream);
    function.reset();
    device.reset();
  }));
  EXPECT_EQ(read(*device, memory), Values(kThreads, 6));
  device->destroy_event(event);
}

// Registered before the driver is opened, so that the process lingers after the driver's static
// objects are gone, as a large program does.
bool lingers_at_exit = false;
[[maybe_unused]] const int kLinger = std::atexit([] {
  if (lingers_at_exit) std::this_thread::sleep_for(std::chrono::milliseconds(500));
});

TEST_F(OpenCl, TheProcessMayExitWhileAKernelIsStillBeingCompiled) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // a new process, not just a fork
  const auto leave = [&] {
    const auto unique = std::chrono::system_clock::now().time_since_epoch().count();
    std::string source = kSource;  // that no cache of the driver's has seen
    source.insert(source.rfind(';'), text(" + ", unique % 1000000007));
    const gpu::FunctionPointer function = device->compile(source, kEntry, nullptr);
    add(*function, device->allocate(kBytes), nullptr, 0);
    lingers_at_exit = true;
    std::exit(0);
  };
  EXPECT_EXIT(leave(), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace stridewise::opencl
