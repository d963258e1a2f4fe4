// When the caching allocator reuses a block, and when it must not.

#include "backends/gpu/allocator.h"

#include "backends/gpu/backend.h"
#include "checks.h"
#include "fake_device.h"

namespace stridewise::gpu {
namespace {

using Waits = std::vector<FakeDevice::Wait>;
constexpr int64_t kKiB = 1024;

class CachingAllocator : public testing::Test {
 protected:
  FakeDevice* device = new FakeDevice(1024 * kKiB);
  std::unique_ptr<const Backend> backend = make_backend(std::unique_ptr<const Device>(device));
  const Accelerator& runtime = *backend->accelerator();
  void* first = runtime.create_stream();
  void* second = runtime.create_stream();
};

TEST(SizeClass, WastesLittle) {
  for (int64_t bytes = 1; bytes < int64_t{1} << 40; bytes += bytes / 37 + 1) {
    const int64_t rounded = size_class(bytes);
    ASSERT_GE(rounded, bytes);
    ASSERT_LT(rounded - bytes, std::clamp<int64_t>(bytes / 8, 128, 2 << 20));
    ASSERT_EQ(rounded % 128, 0);
    ASSERT_EQ(size_class(rounded), rounded);
  }
}

TEST_F(CachingAllocator, ReusesABlockOfTheSameClassAndStream) {
  std::byte* block = runtime.allocate_on(4000, first);
  EXPECT_EQ(runtime.memory_use().allocated_bytes, 4096);
  backend->release(block);
  EXPECT_EQ(runtime.memory_use().allocated_bytes, 0);
  EXPECT_EQ(runtime.memory_use().cached_bytes, 4096);
  EXPECT_NE(runtime.allocate_on(4000, second), block);
  EXPECT_NE(backend->allocate(4000), block);
  EXPECT_NE(runtime.allocate_on(2000, first), block);
  EXPECT_EQ(runtime.allocate_on(4090, first), block);
  EXPECT_NE(runtime.allocate_on(4090, first), block);
  EXPECT_EQ(runtime.memory_use().cached_bytes, 0);
  EXPECT_EQ(device->waits, Waits{});
}

TEST_F(CachingAllocator, GivesZeroBytesAnAddressOfTheirOwn) {
  std::byte* block = backend->allocate(0);
  EXPECT_TRUE(device->buffers.contains(block));
  EXPECT_NE(backend->allocate(0), block);
  EXPECT_TRUE(refuses(ErrorKind::Value, "got -1", [&] { backend->allocate(-1); }));
}

TEST_F(CachingAllocator, ReuseWaitsOnceForEachOtherStream) {
  std::byte* block = runtime.allocate_on(kKiB, first);
  runtime.note_use(block, first);
  runtime.note_use(block, second);
  runtime.note_use(block + 8, second);
  runtime.note_use(block + kKiB - 1, nullptr);
  EXPECT_EQ(device->waits, Waits{});
  backend->release(block);
  const Waits expected = {{first, second}, {first, nullptr}};
  EXPECT_EQ(device->waits, expected);
  EXPECT_EQ(runtime.allocate_on(kKiB, first), block);
  backend->release(block);
  EXPECT_EQ(device->waits, expected);
}

TEST_F(CachingAllocator, NotesUsesWhenSeveralStreamsAllocate) {
  runtime.allocate_on(kKiB, first);
  std::byte* block = runtime.allocate_on(kKiB, second);
  runtime.upload(block, nullptr, 0, first);
  backend->release(block);
  EXPECT_EQ(device->waits, (Waits{{second, first}}));
}

TEST_F(CachingAllocator, IgnoresMemoryFromElsewhere) {
  std::byte* block = runtime.allocate_on(kKiB, first);
  runtime.note_use(block - 1, second);
  runtime.note_use(block + kKiB, second);
  backend->release(block);
  EXPECT_EQ(device->waits, Waits{});
}

TEST_F(CachingAllocator, DoesNotReuseABlockThatItCouldNotOrder) {
  std::byte* block = runtime.allocate_on(kKiB, first);
  runtime.note_use(block, second);
  device->refuses_events = true;
  backend->release(block);
  EXPECT_EQ(device->held_bytes, 0);
  EXPECT_NE(runtime.allocate_on(kKiB, first), block);
}

TEST_F(CachingAllocator, KeepsTheNewestQuarterOfTheDevice) {
  std::vector<std::byte*> blocks(6);
  for (std::byte*& block : blocks) block = backend->allocate(64 * kKiB);
  std::byte* huge = backend->allocate(512 * kKiB);
  for (std::byte* block : blocks) backend->release(block);
  backend->release(huge);  // too large to keep, and so it displaces nothing
  EXPECT_EQ(runtime.memory_use().cached_bytes, 256 * kKiB);
  for (int index = 0; index < 6; ++index) {
    EXPECT_EQ(device->buffers.contains(blocks[index]), index >= 2) << index;
  }
  runtime.empty_cache();
  EXPECT_EQ(device->held_bytes, 0);
  EXPECT_EQ(runtime.memory_use().cached_bytes, 0);
}

TEST_F(CachingAllocator, EmptiesTheCacheBeforeGivingUp) {
  backend->release(runtime.allocate_on(256 * kKiB, second));
  std::byte* large = backend->allocate(896 * kKiB);
  EXPECT_EQ(device->held_bytes, 896 * kKiB);
  EXPECT_TRUE(refuses(ErrorKind::Memory,
                      "fake:0: out of memory: could not allocate 200000 bytes in one piece; the "
                      "library has 917504 bytes in use, and the device has 1.00 MiB",
                      [&] { backend->allocate(200000); }));
  EXPECT_TRUE(refuses(ErrorKind::Memory, "GiB", [&] { backend->allocate(INT64_MAX); }));
  backend->release(large);
  EXPECT_NE(backend->allocate(200000), nullptr);
}

TEST_F(CachingAllocator, RefusesACapturingStreamEvenFromTheCache) {
  backend->release(runtime.allocate_on(kKiB, first));
  device->capturing = {first};
  EXPECT_TRUE(refuses(ErrorKind::Device, "capturing", [&] { runtime.allocate_on(kKiB, first); }));
  EXPECT_NE(runtime.allocate_on(kKiB, second), nullptr);
}

TEST_F(CachingAllocator, OrdersStreamsOnlyAfterACapture) {
  std::byte* block = runtime.allocate_on(kKiB, first);
  runtime.note_use(block, second);
  device->capturing = {second};
  backend->release(block);
  std::byte* other = runtime.allocate_on(kKiB, first);
  EXPECT_NE(other, block);
  EXPECT_EQ(device->waits, Waits{});
  device->capturing = {};
  backend->release(other);
  EXPECT_EQ(device->waits, (Waits{{first, second}}));
  EXPECT_EQ((std::set{runtime.allocate_on(kKiB, first), runtime.allocate_on(kKiB, first)}),
            (std::set{block, other}));
}

TEST_F(CachingAllocator, ForgetsADestroyedStream) {
  std::byte* owned = runtime.allocate_on(kKiB, first);
  std::byte* visited = runtime.allocate_on(kKiB, second);
  std::byte* cached = runtime.allocate_on(kKiB, first);
  backend->release(cached);
  runtime.note_use(owned, second);
  runtime.note_use(visited, first);
  runtime.destroy_stream(first);
  EXPECT_FALSE(device->buffers.contains(cached));
  EXPECT_EQ(device->held_bytes, 2 * kKiB);
  runtime.note_use(owned, nullptr);
  backend->release(owned);
  backend->release(visited);
  EXPECT_EQ(device->held_bytes, 0);
  EXPECT_EQ(device->waits, Waits{});
}

TEST_F(CachingAllocator, NeverCachesImportedMemory) {
  std::byte theirs[1];
  backend->release(runtime.import_memory(theirs));
  EXPECT_TRUE(device->imports.empty());

  std::byte* ours = backend->allocate(kKiB);
  backend->release(runtime.import_memory(ours));
  EXPECT_TRUE(device->imports.empty());
  EXPECT_EQ(runtime.memory_use().allocated_bytes, kKiB);
  backend->release(ours);
  EXPECT_EQ(runtime.memory_use().cached_bytes, kKiB);
}

TEST_F(CachingAllocator, GivesNoBlockToTwoThreads) {
  std::mutex mutex;
  std::set<std::byte*> taken;
  on_threads(6, [&](int thread) {
    for (int round = 0; round < 2000; ++round) {
      std::byte* block = runtime.allocate_on(round % 7 * 9 * kKiB, thread % 2 ? first : second);
      {
        const std::lock_guard lock(mutex);
        EXPECT_TRUE(taken.insert(block).second);
      }
      runtime.note_use(block, round % 3 ? first : nullptr);
      if (round % 200 == thread) runtime.empty_cache();
      {
        const std::lock_guard lock(mutex);
        taken.erase(block);
      }
      backend->release(block);
    }
  });
  EXPECT_EQ(runtime.memory_use().allocated_bytes, 0);
  EXPECT_EQ(runtime.memory_use().cached_bytes, device->held_bytes);
}

TEST_F(CachingAllocator, RefusesAForkedChildAndFreesNothingInIt) {
  std::byte* huge = backend->allocate(512 * kKiB);
  backend->release(backend->allocate(kKiB));
  EXPECT_TRUE(passes_in_child([&] {
    EXPECT_TRUE(refuses(ErrorKind::Device, "forked", [&] { backend->allocate(kKiB); }));
    backend->release(huge);
    EXPECT_TRUE(device->buffers.contains(huge));
  }));
}

}  // namespace
}  // namespace stridewise::gpu
