// Memory, streams and events in C and C++, on every device that is present.

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <future>
#include <numeric>

#include "stridewise/stridewise.hpp"

namespace {

using Floats = std::vector<float>;

Floats counting(size_t count, float first = 0) {
  Floats values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

sw::Memory uploaded(DLDevice device, const Floats& values, void* stream = nullptr) {
  sw::Memory memory(device, values.size() * sizeof(float));
  memory.upload(values, stream);
  return memory;
}

Floats downloaded(const sw::Memory& memory, void* stream = nullptr) {
  Floats values(memory.size() / sizeof(float));
  memory.download(values, stream);
  return values;
}

sw::TensorView floats_in(const sw::Memory& memory) {
  const auto count = static_cast<int64_t>(memory.size() / sizeof(float));
  return {memory.data<float>(), {count}, {}, memory.device()};
}

// Long enough that a missing wait shows on a device whose streams run side by side.
constexpr size_t kLongCount = 1 << 16;
constexpr int kLongRepeats = 20;

void add_slowly(const sw::Memory& memory, void* stream) {
  for (int i = 0; i < kLongRepeats; ++i) {
    sw::add(floats_in(memory), floats_in(memory), 1.0, {.stream = stream});
  }
}

template <class Body>
testing::AssertionResult refused(const Body& body, sw_status status, const std::string& part) {
  try {
    body();
  } catch (const sw::Error& error) {
    const std::string message = error.what();
    if (error.status() == status && message.find(part) != std::string::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "status " << error.status() << ": " << message;
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

class AnyDevice : public testing::TestWithParam<std::string> {
 protected:
  const DLDevice device_ = sw::device(GetParam());
};
class Accelerator : public AnyDevice {};

TEST_P(AnyDevice, DescribesItself) {
  EXPECT_NE(sw::describe_device(device_), "");
  EXPECT_EQ(sw::native_context(device_) == nullptr, device_.device_type == kDLCPU);
}

TEST_P(AnyDevice, CopiesAtAnyOffset) {
  const sw::Memory memory = uploaded(device_, counting(6));
  const std::array<float, 2> patch = {-1, -2};
  ASSERT_EQ(sw_copy_to_device(device_, memory.data<float>() + 3, &patch, sizeof(patch), nullptr),
            SW_OK);
  EXPECT_EQ(downloaded(memory), (Floats{0, 1, 2, -1, -2, 5}));
  float last = 0;
  ASSERT_EQ(sw_copy_to_host(device_, &last, memory.data<float>() + 5, sizeof(last), nullptr),
            SW_OK);
  EXPECT_EQ(last, 5);
  EXPECT_EQ(downloaded(uploaded(device_, {})), Floats{});
  EXPECT_TRUE(refused([&] { memory.upload(counting(7)); }, SW_ERROR_VALUE, "at most 24 bytes"));
}

TEST_P(AnyDevice, RunsAPlanOnAStream) {
  const sw::Stream stream(device_);
  const sw::Memory x = uploaded(device_, counting(4), stream.handle());
  const sw::Memory out(device_, x.size());
  const sw::Plan plan("add", {{"input", floats_in(x)}, {"other", 10.0}});
  const sw::Memory workspace(device_, plan.workspace_size());
  plan.run({x.data(), out.data()}, workspace.bytes(), {}, stream.handle());
  EXPECT_EQ(downloaded(out, stream.handle()), counting(4, 10));
  EXPECT_EQ(plan.tensor("out").device().device_type, device_.device_type);
}

TEST_P(AnyDevice, EventsOrderStreamsAndTimeThem) {
  const sw::Stream first(device_);
  const sw::Stream second(device_);
  sw::Event start(device_);
  sw::Event end(device_);
  EXPECT_TRUE(end.query());
  EXPECT_TRUE(refused([&] { start.milliseconds_until(end); }, SW_ERROR_VALUE, "never recorded"));
  const sw::Memory x = uploaded(device_, counting(kLongCount), first.handle());
  start.record(first.handle());
  add_slowly(x, first.handle());
  end.record(first.handle());
  end.wait(second.handle());
  EXPECT_EQ(downloaded(x, second.handle()), counting(kLongCount, kLongRepeats));
  end.synchronize();
  EXPECT_TRUE(end.query());
  EXPECT_GT(start.milliseconds_until(end), 0);
}

TEST_P(AnyDevice, FreesMemoryThatAStreamStillUses) {
  const sw::Stream stream(device_);
  add_slowly(uploaded(device_, counting(kLongCount), stream.handle()), stream.handle());
  const sw::Memory successor = uploaded(device_, counting(kLongCount));
  sw::synchronize(device_);
  EXPECT_EQ(downloaded(successor), counting(kLongCount));
}

TEST_P(AnyDevice, AllocatesInTheOrderOfAStream) {
  const sw::Stream owner(device_);
  const sw::Stream user(device_);
  const size_t size = kLongCount * sizeof(float);
  void* first = nullptr;
  ASSERT_EQ(sw_allocate_on(device_, size, owner.handle(), &first), SW_OK);
  add_slowly(sw::Memory::from_handle(device_, sw::native_memory(device_, first).handle, size),
             user.handle());
  ASSERT_EQ(sw_free_on(device_, first, user.handle()), SW_OK);
  void* second = nullptr;
  ASSERT_EQ(sw_allocate_on(device_, size, owner.handle(), &second), SW_OK);
  EXPECT_TRUE(second == first || device_.device_type == kDLCPU);
  Floats values = counting(kLongCount);
  ASSERT_EQ(sw_copy_to_device(device_, second, values.data(), size, owner.handle()), SW_OK);
  sw::synchronize(device_);
  ASSERT_EQ(sw_copy_to_host(device_, values.data(), second, size, owner.handle()), SW_OK);
  EXPECT_EQ(values, counting(kLongCount));
  EXPECT_EQ(sw_free(device_, second), SW_OK);
}

TEST_P(AnyDevice, ThreadsShareADevice) {
  std::array<std::future<Floats>, 3> results;
  for (size_t i = 0; i < results.size(); ++i) {
    results[i] = std::async(std::launch::async, [&, i] {
      const sw::Stream stream(device_);
      const sw::Memory x = uploaded(device_, counting(100, i), stream.handle());
      add_slowly(x, stream.handle());
      return downloaded(x, stream.handle());
    });
  }
  for (size_t i = 0; i < results.size(); ++i) {
    EXPECT_EQ(results[i].get(), counting(100, i + kLongRepeats));
  }
}

TEST_P(AnyDevice, RefusesNullPointers) {
  float value = 0;
  for (const sw_status status : {
           sw_device_description(device_, nullptr),
           sw_native_context(device_, nullptr),
           sw_get_memory_use(device_, nullptr),
           sw_allocate_on(device_, 1, nullptr, nullptr),
           sw_copy_to_device(device_, nullptr, &value, 4, nullptr),
           sw_copy_to_host(device_, &value, nullptr, 4, nullptr),
           sw_import_memory(device_, &value, nullptr),
           sw_native_memory(device_, nullptr, nullptr, nullptr),
           sw_stream_create(device_, nullptr),
           sw_event_create(device_, nullptr),
           sw_event_record(nullptr, nullptr),
           sw_event_wait(nullptr, nullptr),
           sw_event_query(sw::Event(device_).get(), nullptr),
           sw_event_synchronize(nullptr),
           sw_event_elapsed(nullptr, nullptr, nullptr),
       }) {
    EXPECT_EQ(status, SW_ERROR_VALUE);
  }
}

TEST_P(Accelerator, CountsAndReturnsMemory) {
  sw::empty_cache(device_);
  const sw_memory_use before = sw::memory_use(device_);
  {
    const sw::Memory memory(device_, 4096);
    EXPECT_EQ(sw::memory_use(device_).allocated_bytes, before.allocated_bytes + 4096);
  }
  EXPECT_EQ(sw::memory_use(device_).cached_bytes, 4096);
  sw::empty_cache(device_);
  EXPECT_EQ(sw::memory_use(device_).cached_bytes, 0);
  EXPECT_TRUE(
      refused([&] { sw::Memory(device_, 2 * before.total_bytes); }, SW_ERROR_MEMORY, GetParam()));
}

TEST_P(Accelerator, AllocatingAndFreeingLeaveAFaultToBeReported) {
  const sw::Memory weight = uploaded(device_, counting(4));
  const sw::Memory out(device_, 2 * sizeof(float));
  {
    const sw::Memory index(device_, sizeof(int64_t));
    index.upload(std::array<int64_t, 1>{7});
    sw::embedding({out.data<float>(), {1, 2}, {}, device_},
                  {index.data<int64_t>(), {1}, {}, device_},
                  {weight.data<float>(), {2, 2}, {}, device_});
  }
  const sw::Memory other(device_, 1);
  EXPECT_TRUE(refused([&] { sw::synchronize(device_); }, SW_ERROR_INDEX, "embedding"));
  EXPECT_EQ(sw_synchronize(device_), SW_OK);
}

TEST_P(Accelerator, RefusesAnOperandOnTheHost) {
  const sw::Memory x = uploaded(device_, counting(2));
  const float host[2] = {};
  EXPECT_TRUE(refused([&] { sw::add(floats_in(x), floats_in(x), sw::TensorView(host, {2})); },
                      SW_ERROR_VALUE, "got cpu"));
}

std::vector<std::string> accelerators() {
  const std::vector<std::string> names = sw::devices();
  return {names.begin() + 1, names.end()};
}

std::string test_name(const testing::TestParamInfo<std::string>& device) {
  std::string name = device.param;
  std::ranges::replace(name, ':', '_');
  return name;
}

INSTANTIATE_TEST_SUITE_P(, AnyDevice, testing::ValuesIn(sw::devices()), test_name);
INSTANTIATE_TEST_SUITE_P(, Accelerator, testing::ValuesIn(accelerators()), test_name);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Accelerator);

TEST(OpenClBuffers, ACallersBufferIsAnOperand) {
  DLDevice device{};
  if (sw_device("opencl", &device) != SW_OK) GTEST_SKIP() << sw_last_error();
  void* loader = dlopen("libOpenCL.so.1", RTLD_NOW | RTLD_NOLOAD);
  if (loader == nullptr) GTEST_SKIP() << "the OpenCL loader has another name here";
  const auto create = reinterpret_cast<void* (*)(void*, uint64_t, size_t, void*, int32_t*)>(
      dlsym(loader, "clCreateBuffer"));
  const auto release = reinterpret_cast<int32_t (*)(void*)>(dlsym(loader, "clReleaseMemObject"));
  constexpr uint64_t kCopyHostPointer = 1 << 5;
  Floats values = counting(8);
  const size_t size = values.size() * sizeof(float);
  void* buffer = create(sw::native_context(device), kCopyHostPointer, size, values.data(), nullptr);
  ASSERT_NE(buffer, nullptr);
  int64_t half = 4;
  const DLTensor upper{buffer, device, 1, sw::kDTypeOf<float>, &half, nullptr, size / 2};
  EXPECT_THROW(sw::add(upper, sw::TensorView(upper), 1.0), sw::Error);

  const sw::Memory memory = sw::Memory::from_handle(device, buffer, size);
  EXPECT_EQ(release(buffer), 0);
  sw::add(upper, sw::TensorView(upper), 1.0);
  EXPECT_EQ(downloaded(memory), (Floats{0, 1, 2, 3, 5, 6, 7, 8}));
  const sw::NativeMemory native = sw::native_memory(device, memory.data<float>() + 3);
  EXPECT_TRUE(native.handle == buffer && native.offset == 12);
  dlclose(loader);
}

}  // namespace
