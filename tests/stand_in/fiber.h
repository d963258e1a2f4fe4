// A stack, and the state of the code that is suspended on it.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>
#include <unistd.h>

#include <cstddef>
#include <new>

#if defined(__x86_64__) && !defined(STAND_IN_PORTABLE_FIBERS)
#define STAND_IN_FAST_FIBERS 1
// swapcontext makes a system call for the signal mask, and so takes some thirty times as long.
extern "C" __attribute__((visibility("hidden"))) void stand_in_switch(void*** from, void** to);
asm(R"(
  .pushsection .text
  .hidden stand_in_switch
  .weak stand_in_switch
  .type stand_in_switch, @function
stand_in_switch:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
#endif

namespace stand_in {

class Fiber {
 public:
  // Stands for the stack of whichever thread switches away from it.
  Fiber() = default;
  // Stacks that all began at the same offset in a page would compete for a few sets of the cache,
  // so `number` staggers them. A stack is never unmapped.
  explicit Fiber(size_t number) : stack_bytes_(kStackBytes - number % 61 * 320) {
    const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    void* memory = mmap(nullptr, page + kStackBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED || mprotect(memory, page, PROT_NONE) != 0) throw std::bad_alloc();
    stack_ = static_cast<std::byte*>(memory) + page;
  }
  Fiber(const Fiber&) = delete;

  // The next switch to this fiber calls `body`, which must end by switching away.
  void restart(void (*body)()) {
#ifdef STAND_IN_FAST_FIBERS
    auto** top = reinterpret_cast<void**>(stack_ + stack_bytes_);
    top[-1] = nullptr;  // where `body` would return to; a debugger's backtrace ends here
    top[-2] = reinterpret_cast<void*>(body);
    state_ = top - 8;  // below the six registers that the switch pops
#else
    getcontext(&state_);
    state_.uc_stack = {stack_, 0, stack_bytes_};
    state_.uc_link = nullptr;
    makecontext(&state_, body, 0);
#endif
  }

  // Suspends the caller, which runs on this fiber.
  void switch_to(Fiber& other) {
#ifdef STAND_IN_FAST_FIBERS
    stand_in_switch(&state_, other.state_);
#else
    swapcontext(&state_, &other.state_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 256 << 10;

  std::byte* stack_ = nullptr;
  size_t stack_bytes_ = 0;
#ifdef STAND_IN_FAST_FIBERS
  void** state_ = nullptr;
#else
  ucontext_t state_{};
#endif
};

}  // namespace stand_in
