#include "allocations.h"

#include <atomic>
#include <cstdlib>
#include <new>

namespace allocations {
namespace {

std::atomic<int64_t> total = 0;
std::atomic<int64_t> failing = -1;
std::atomic<void (*)()> failure = nullptr;

}  // namespace

int64_t count() { return total; }

void fail_after(int64_t skipped, void (*fail)()) {
  failure = fail;
  failing = fail == nullptr ? -1 : total + skipped;
}

}  // namespace allocations

void* operator new(size_t size) {
  if (allocations::total++ == allocations::failing) allocations::failure.load()();
  if (void* memory = std::malloc(size == 0 ? 1 : size)) return memory;
  throw std::bad_alloc();
}

// A sanitizer's own version of this form would not match the deletes below.
void* operator new(size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations::total;
  return std::malloc(size == 0 ? 1 : size);
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*size*/) noexcept { std::free(memory); }
