// Keeps released device memory for reuse: a driver's own allocation is slow, and may synchronise.
#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "backends/gpu/device.h"
#include "backends/gpu/process.h"

namespace stridewise::gpu {

// The bytes that a request takes.
int64_t size_class(int64_t bytes);

// A block is reused only on the stream that it was allocated for, whose order makes that safe.
// Any thread may call any function. They are those of Backend and Accelerator.
class Allocator {
 public:
  explicit Allocator(const Device& device) : device_(device) {}
  ~Allocator();

  std::byte* allocate(int64_t bytes, void* stream);
  std::byte* import_memory(void* handle);
  void release(std::byte* memory) noexcept;
  void note_use(const std::byte* address, void* stream) {
    if (stream != sole_stream_.load(std::memory_order_relaxed)) note_foreign_use(address, stream);
  }
  // To be called before the stream is destroyed.
  void forget(void* stream) noexcept;
  void empty_cache();
  MemoryUse memory_use() const;

 private:
  struct Block;
  using Blocks = std::list<Block>;
  // The blocks of one stream and size class.
  struct Bin {
    size_t members = 0;
    std::vector<Blocks::iterator> cached;  // oldest first; has room for all, so release cannot fail
  };
  using Bins = std::map<std::pair<void*, int64_t>, Bin>;
  struct Block {
    std::byte* address = nullptr;
    int64_t bytes = 0;
    void* stream = nullptr;
    Bin* bin = nullptr;  // null if it goes back to the device when it is released
    bool live = true;
    int imports = 0;
    std::vector<void*> other_streams;
  };
  enum class Ordering { Done, Later, Failed };

  std::byte* reuse(int64_t bytes, void* stream);
  std::byte* allocate_new(int64_t bytes, void* stream);
  void note_foreign_use(const std::byte* address, void* stream);
  // Without the lock, because the driver may wait for the device.
  void give_back(const Blocks& blocks) const noexcept;

  // These need the lock. Blocks that are to go back to the device are moved to `surplus`.
  Ordering order_after_other_streams(Block& block) noexcept;
  void settle(Blocks& surplus) noexcept;
  void evict(Blocks::iterator block, Blocks& surplus) noexcept;
  void leave_bin(Block& block) noexcept;
  void find_sole_stream() noexcept;

  const Device& device_;
  Process process_;
  // The stream of all bins, if they have but one: then its uses need no note. Otherwise `this`.
  std::atomic<void*> sole_stream_ = this;

  mutable std::mutex mutex_;
  Blocks live_;
  Blocks released_;  // and not yet ordered after their other streams
  Blocks cached_;    // oldest first
  std::map<const std::byte*, Blocks::iterator> by_address_;
  Bins bins_;
  int64_t live_bytes_ = 0;
  int64_t idle_bytes_ = 0;  // released and cached
  void* event_ = nullptr;
};

}  // namespace stridewise::gpu
