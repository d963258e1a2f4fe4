// A device that does nothing but keep a record of what it is asked.
#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <bit>
#include <map>
#include <mutex>
#include <set>

#include "backends/gpu/device.h"
#include "core/error.h"

namespace stridewise::gpu {

struct FakeFunction final : Function {
  explicit FakeFunction(std::string from) : binary(std::move(from)) {}
  void launch(int64_t, std::span<std::byte>, void*) const override { ADD_FAILURE(); }

  std::string binary;
};

class FakeDevice final : public Device {
 public:
  struct Wait {
    void* waiting;
    void* awaited;
    bool operator==(const Wait&) const = default;
  };

  explicit FakeDevice(int64_t memory_bytes = 1 << 20) { limits_.memory_bytes = memory_bytes; }

  const std::string& name() const override { return name_; }
  DeviceId id() const override { return {}; }
  std::string description() const override { return name_; }
  const Limits& limits() const override { return limits_; }

  std::string compiler_identity() const override { return identity; }
  FunctionPointer compile(const std::string& source, const Entry&,
                          std::string* binary) const override {
    ++compiles;
    if (source == "bad") fail(ErrorKind::Device, "the log");
    const std::string built = identity + ":" + source;
    if (binary != nullptr) *binary = offers_binaries ? built : "";
    return std::make_unique<FakeFunction>(built);
  }
  FunctionPointer load(const std::string& binary, const Entry&) const override {
    ++loads;
    if (refuses_binaries) fail(ErrorKind::Device, "a bad binary");
    return std::make_unique<FakeFunction>(binary);
  }

  // Buffers touch, as on CUDA, and no address is given out twice.
  std::byte* allocate(int64_t bytes) const override {
    const std::lock_guard lock(mutex_);
    if (held_bytes + bytes > limits_.memory_bytes) return nullptr;
    auto* address = std::bit_cast<std::byte*>(next_address_);
    next_address_ += bytes;
    held_bytes += bytes;
    buffers[address] = bytes;
    return address;
  }
  void release(std::byte* memory) const noexcept override {
    const std::lock_guard lock(mutex_);
    if (const auto found = imports.find(memory); found != imports.end()) {
      imports.erase(found);
      return;
    }
    ASSERT_TRUE(buffers.contains(memory));
    held_bytes -= buffers[memory];
    buffers.erase(memory);
  }
  bool is_capturing(void* stream) const override { return capturing.contains(stream); }
  void* native_context() const override { return nullptr; }
  NativeMemory native_memory(const std::byte*) const override { return {}; }
  std::byte* address_of(void* data) const override { return static_cast<std::byte*>(data); }
  std::byte* import_memory(void* handle) const override {
    return *imports.insert(static_cast<std::byte*>(handle));
  }

  void* create_stream() const override { return std::bit_cast<void*>(++last_stream_); }
  void destroy_stream(void* stream) const noexcept override { destroyed_.insert(stream); }
  // An event is the stream of its latest record.
  void* create_event() const override { return new void*; }
  void destroy_event(void* event) const noexcept override { delete static_cast<void**>(event); }
  void record(void* event, void* stream) const override {
    EXPECT_FALSE(destroyed_.contains(stream) || is_capturing(stream));
    if (refuses_events) fail(ErrorKind::Device, "no events");
    *static_cast<void**>(event) = stream;
  }
  void wait(void* stream, void* event) const override {
    EXPECT_FALSE(destroyed_.contains(stream) || is_capturing(stream));
    waits.push_back({stream, *static_cast<void**>(event)});
  }
  bool is_done(void*) const override { return true; }
  double seconds_between(void*, void*) const override { return 0; }
  void upload(std::byte*, const std::byte*, int64_t, void*) const override {}

  // Neither the allocator nor the cache may make the host wait.
  void synchronize(void*) const override { ADD_FAILURE(); }
  void synchronize_all() const override { ADD_FAILURE(); }
  void synchronize_event(void*) const override { ADD_FAILURE(); }
  void download(std::byte*, const std::byte*, int64_t, void*) const override { ADD_FAILURE(); }

  std::string identity = "compiler 1";
  bool offers_binaries = true;
  bool refuses_binaries = false;
  bool refuses_events = false;
  std::set<void*> capturing;

  mutable std::atomic<int> compiles = 0;
  mutable std::atomic<int> loads = 0;
  mutable int64_t held_bytes = 0;
  mutable std::map<std::byte*, int64_t> buffers;
  mutable std::multiset<std::byte*> imports;
  mutable std::vector<Wait> waits;

 private:
  std::string name_ = "fake:0";
  Limits limits_;
  mutable std::mutex mutex_;
  mutable intptr_t next_address_ = 1 << 20;
  mutable std::atomic<intptr_t> last_stream_ = 0;
  mutable std::set<void*> destroyed_;
};

}  // namespace stridewise::gpu
