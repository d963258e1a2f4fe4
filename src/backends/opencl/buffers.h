// A device's buffers, and the addresses that are made up for them.
#pragma once

#include <mutex>
#include <unordered_map>
#include <vector>

#include "backends/opencl/context.h"
#include "core/accelerator.h"

namespace stridewise::opencl {

// The functions are those of gpu::Device.
class Buffers {
 public:
  explicit Buffers(Context& context);
  ~Buffers();

  std::byte* allocate(int64_t bytes);
  std::byte* import(Handle buffer);
  void release(const std::byte* address) noexcept;
  std::byte* address_of(void* data) const;
  // Takes no lock. Throws unless `bytes` bytes from `address` lie in one live buffer.
  NativeMemory locate(const std::byte* address, int64_t bytes = 0) const;

 private:
  struct Known {
    std::byte* address = nullptr;
    Owned reference;
    int users = 0;              // its allocation and its imports
    int64_t counted_bytes = 0;  // in `held_bytes_`
    std::vector<Handle> parts;  // imported sub-buffers, which stay known as long as it does
  };

  Owned create(int64_t bytes);
  // These two need the lock.
  Known& enrol(Owned buffer, int64_t bytes);
  Owned retain(Handle buffer) const;

  Context& context_;
  int64_t largest_bytes_;
  int64_t total_bytes_;
  std::atomic<int64_t> held_bytes_ = 0;

  mutable std::mutex mutex_;
  std::unordered_map<Handle, Known> known_;
  Handle placing_queue_ = nullptr;
};

}  // namespace stridewise::opencl
