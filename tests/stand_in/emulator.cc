// A warp runs, a lane at a time, all the way to the block's next barrier before another warp
// starts, and the order of lanes, warps and blocks keeps reversing. So a thread that needs
// another's write without a barrier between them reads what was there before.

#include "emulator.h"

#include <algorithm>
#include <array>
#include <cfenv>
#include <csignal>
#include <cstring>
#include <deque>
#include <vector>

#include "fiber.h"
#include "halves.h"
#include "results.h"

namespace stand_in {
namespace {

// Where a thread has stopped.
enum class Stop {
  Returned,
  Barrier,
  Shuffle,
  LoadMatrices,
  LoadTransposed,
  MultiplyFloat16,
  MultiplyBfloat16
};

using Row = std::array<uint16_t, 8>;

struct PendingCopy {
  void* to;
  Row bytes;
};

struct Thread {
  Fiber* fiber = nullptr;  // null until it starts
  Stop stop = Stop::Returned;
  int line = 0;
  // What it brings to the operation of its warp, and what it takes away.
  int distance = 0;
  uint64_t given = 0;
  uint64_t taken = 0;
  const void* row = nullptr;
  std::array<unsigned, 4> a{};
  std::array<unsigned, 2> b{};
  std::array<float, 4> c{};
  std::vector<PendingCopy> copies;
};

// Set where nothing may allocate or throw: in a signal handler, or on a stack about to be left.
struct Fault {
  Result result = kSuccess;
  const char* what = "";
  int line = 0;
  const void* address = nullptr;
};

struct Emulator {
  const Kernel* kernel = nullptr;
  const void* arguments = nullptr;
  Grid grid{};
  bool blocks_descend = false;
  bool threads_descend = false;
  Fault fault;

  std::vector<Thread> threads;
  std::span<Thread> warp;
  size_t lanes_run = 0;
  Thread* current = nullptr;
  bool any_predicate = false;  // of the barrier that threads are arriving at
  bool last_verdict = false;   // of the barrier that they are leaving

  Fiber host;
  Fiber scheduler{0};
  std::deque<Fiber> fibers;
  std::vector<Fiber*> idle;
};

// Never destroyed, since pending work may still run while the process exits.
Emulator& state = *new Emulator;
extern Machine machine;

[[noreturn]] void abandon(Result result, const char* what, int line = 0,
                          const void* address = nullptr) {
  state.fault = {result, what, line, address};
  Fiber().switch_to(state.host);
  __builtin_unreachable();
}

// Makes the warp's next lane the current thread. Null after the last.
Thread* next_lane() {
  if (state.lanes_run == state.warp.size()) return nullptr;
  const size_t step = state.lanes_run++;
  state.current = &state.warp[state.threads_descend ? state.warp.size() - 1 - step : step];
  machine.thread.x = state.current - state.threads.data();
  return state.current;
}

void run_threads();

void hand_over(Fiber& from, Thread* next) {
  if (next == nullptr) return from.switch_to(state.scheduler);
  if (next->fiber == nullptr) {
    next->fiber = state.idle.back();
    state.idle.pop_back();
    next->fiber->restart(run_threads);
  }
  from.switch_to(*next->fiber);
}

// A thread that returns leaves its fiber to the next one, so threads that never stop cost a call.
void run_threads() {
  Fiber* const fiber = state.current->fiber;
  Thread* next = state.current;
  do {
    next->fiber = fiber;
    state.kernel->description.call(state.kernel->entry, state.arguments);
    next->stop = Stop::Returned;
    next->line = 0;
    next->copies.clear();
    next = next_lane();
  } while (next != nullptr && next->fiber == nullptr);
  state.idle.push_back(fiber);
  hand_over(*fiber, next);
}

void stop_at(Stop stop, int line) {
  Thread& thread = *state.current;
  thread.stop = stop;
  thread.line = line;
  hand_over(*thread.fiber, next_lane());
}

int barrier(int predicate, int line) {
  state.any_predicate |= predicate != 0;
  stop_at(Stop::Barrier, line);
  return state.last_verdict ? 1 : 0;
}

unsigned long long shuffle(unsigned long long mask, unsigned long long value, int distance,
                           int line) {
  const unsigned lanes = state.grid.warp_lanes;
  if (mask != ~0ULL >> (64 - lanes)) {
    abandon(kIllegalInstruction, "the mask of a shuffle is not that of the whole warp", line);
  }
  if (static_cast<unsigned>(distance) >= lanes) {
    abandon(kIllegalInstruction, "a shuffle reaches outside the warp", line);
  }
  Thread& thread = *state.current;
  thread.given = value;
  thread.distance = distance;
  stop_at(Stop::Shuffle, line);
  return thread.taken;
}

void require_tensor_cores(int line) {
  if (state.kernel->description.architecture >= 80 && state.grid.warp_lanes == 32) return;
  abandon(kIllegalInstruction, "the instruction needs capability 8.0 and 32 lanes", line);
}

void require_aligned_row(const void* row, int line) {
  if (reinterpret_cast<uintptr_t>(row) % sizeof(Row) == 0) return;
  abandon(kMisalignedAddress, "expected an address aligned to 16 bytes", line, row);
}

void require_shared_row(const void* row, int line) {
  require_tensor_cores(line);
  require_aligned_row(row, line);
  const std::span<std::byte> shared = state.kernel->shared;
  const size_t offset =
      reinterpret_cast<uintptr_t>(row) - reinterpret_cast<uintptr_t>(shared.data());
  if (offset < shared.size() && shared.size() - offset >= sizeof(Row)) return;
  abandon(kIllegalAddress, "expected an address in shared memory", line, row);
}

void load_matrices(unsigned* four, const void* row, bool transposed, int line) {
  require_shared_row(row, line);
  Thread& thread = *state.current;
  thread.row = row;
  stop_at(transposed ? Stop::LoadTransposed : Stop::LoadMatrices, line);
  std::copy_n(thread.a.begin(), 4, four);
}

void multiply(float* c, const unsigned* a, unsigned b0, unsigned b1, bool bfloat16, int line) {
  require_tensor_cores(line);
  Thread& thread = *state.current;
  std::copy_n(a, 4, thread.a.begin());
  thread.b = {b0, b1};
  std::copy_n(c, 4, thread.c.begin());
  stop_at(bfloat16 ? Stop::MultiplyBfloat16 : Stop::MultiplyFloat16, line);
  std::copy_n(thread.c.begin(), 4, c);
}

// The copy may land at any moment until the wait. So the old bytes are spoiled at once, which shows
// a missing barrier before the copy, and the new ones come last, which shows a missing wait.
void copy_async(void* shared, const void* global, bool valid, int line) {
  require_shared_row(shared, line);
  PendingCopy copy{shared, {}};
  if (valid) {
    require_aligned_row(global, line);
    std::memcpy(&copy.bytes, global, sizeof(Row));
  }
  std::memset(shared, 0xff, sizeof(Row));
  state.current->copies.push_back(copy);
}

void wait_for_copies() {
  std::vector<PendingCopy>& copies = state.current->copies;
  for (const PendingCopy& copy : copies) std::memcpy(copy.to, &copy.bytes, sizeof(Row));
  copies.clear();
}

void trap(Trap trap, int line) {
  if (trap == Trap::Misaligned) abandon(kMisalignedAddress, "a misaligned access", line);
  abandon(kIllegalAddress, "an index outside its array", line);
}

Machine machine{{},       {},         barrier,         shuffle, load_matrices,
                multiply, copy_async, wait_for_copies, trap};

// Every fragment in the PTX ISA is made of 8 x 8 matrices, each spread over a warp in one way:
// a lane holds two neighbours, the first of them in this row and column.
size_t row_of(size_t lane) { return lane / 4; }
size_t column_of(size_t lane) { return lane % 4 * 2; }

// ldmatrix .x4: lanes 8 i to 8 i + 7 give the rows of the matrix that goes to register i.
void load_in_warp(std::span<Thread> warp, bool transposed) {
  std::array<Row, 32> rows;
  for (size_t lane = 0; lane < 32; ++lane) std::memcpy(&rows[lane], warp[lane].row, sizeof(Row));
  for (size_t lane = 0; lane < 32; ++lane) {
    for (size_t matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](size_t column) -> unsigned {
        return transposed ? rows[8 * matrix + column][row_of(lane)]
                          : rows[8 * matrix + row_of(lane)][column];
      };
      warp[lane].a[matrix] = element(column_of(lane)) | element(column_of(lane) + 1) << 16;
    }
  }
}

// mma .m16n8k16 .row .col. The registers of A are its quarters: top left, bottom left, top right,
// bottom right. Those of B are the halves of its transpose along k. C has its top half first.
void multiply_in_warp(std::span<Thread> warp, bool bfloat16) {
  float a[16][16];
  float b_transposed[8][16];
  for (size_t lane = 0; lane < 32; ++lane) {
    const auto unpack = [&](unsigned pair, float* to) {
      to[column_of(lane)] = widen_half(pair & 0xffff, bfloat16);
      to[column_of(lane) + 1] = widen_half(pair >> 16, bfloat16);
    };
    for (size_t i = 0; i < 4; ++i) unpack(warp[lane].a[i], &a[row_of(lane) + i % 2 * 8][i / 2 * 8]);
    for (size_t i = 0; i < 2; ++i) unpack(warp[lane].b[i], &b_transposed[row_of(lane)][i * 8]);
  }
  for (size_t lane = 0; lane < 32; ++lane) {
    for (size_t i = 0; i < 4; ++i) {
      const float* left = a[row_of(lane) + i / 2 * 8];
      const float* right = b_transposed[column_of(lane) + i % 2];
      double sum = warp[lane].c[i];
      for (size_t k = 0; k < 16; ++k) sum += static_cast<double>(left[k]) * right[k];
      warp[lane].c[i] = static_cast<float>(sum);
    }
  }
}

// Runs the warp until it has returned or is at a barrier.
void run_warp(std::span<Thread> warp) {
  state.warp = warp;
  while (true) {
    state.lanes_run = 0;
    hand_over(state.scheduler, next_lane());
    const Stop stop = warp[0].stop;
    for (const Thread& thread : warp) {
      if (thread.stop == stop && thread.line == warp[0].line) continue;
      machine.thread.x = &thread - state.threads.data();
      abandon(kLaunchFailed, "the lanes of a warp diverge at a barrier or a warp's operation",
              std::max(thread.line, warp[0].line));
    }
    if (stop == Stop::Returned || stop == Stop::Barrier) return;
    if (warp.size() != state.grid.warp_lanes) {
      abandon(kLaunchFailed, "the block ends inside a warp that works as one", warp[0].line);
    }
    if (stop == Stop::Shuffle) {
      for (size_t lane = 0; lane < warp.size(); ++lane) {
        warp[lane].taken = warp[lane ^ warp[lane].distance].given;
      }
    } else if (stop == Stop::LoadMatrices || stop == Stop::LoadTransposed) {
      load_in_warp(warp, stop == Stop::LoadTransposed);
    } else {
      multiply_in_warp(warp, stop == Stop::MultiplyBfloat16);
    }
  }
}

void run_block() {
  const std::span<Thread> threads(state.threads.data(), state.grid.threads);
  const size_t lanes = state.grid.warp_lanes;
  const size_t warps = (threads.size() + lanes - 1) / lanes;
  std::ranges::fill(state.kernel->shared, std::byte{0xff});
  for (Thread& thread : threads) thread.fiber = nullptr;
  state.any_predicate = false;

  for (bool waiting = true; waiting;) {
    waiting = false;
    int barrier_line = 0;
    for (size_t step = 0; step < warps; ++step) {
      const size_t first = (state.threads_descend ? warps - 1 - step : step) * lanes;
      const Thread& leader = threads[first];
      if (leader.fiber != nullptr && leader.stop == Stop::Returned) continue;
      run_warp(threads.subspan(first, std::min(lanes, threads.size() - first)));
      if (leader.stop == Stop::Returned) continue;
      if (waiting && leader.line != barrier_line) {
        abandon(kLaunchFailed, "deadlock: the warps wait at different barriers", leader.line);
      }
      waiting = true;
      barrier_line = leader.line;
    }
    state.last_verdict = state.any_predicate;
    state.any_predicate = false;
  }
}

void run_grid() {
  const unsigned blocks = state.grid.blocks;
  for (unsigned step = 0; step < blocks; ++step) {
    machine.block.x = state.blocks_descend ? blocks - 1 - step : step;
    state.threads_descend = state.blocks_descend != (machine.block.x % 2 == 1);
    run_block();
  }
  state.scheduler.switch_to(state.host);
}

// While it lives, a signal that the kernel raises ends the launch instead of the process, and
// floating point has its default modes whatever the host has chosen.
class Protection {
 public:
  Protection() {
    runner_ = pthread_self();
    std::fegetenv(&floating_point_);
    std::fesetenv(FE_DFL_ENV);
    static std::byte stack[256 << 10];
    stack_t ours{};
    ours.ss_sp = stack;
    ours.ss_size = sizeof(stack);
    sigaltstack(&ours, &signal_stack_);
    struct sigaction action {};
    action.sa_sigaction = handle;
    // The handler does not return, so it must leave the signal unblocked.
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_NODEFER;
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &action, &actions_[i]);
  }
  Protection(const Protection&) = delete;
  ~Protection() {
    restore_actions();
    sigaltstack(&signal_stack_, nullptr);
    std::fesetenv(&floating_point_);
  }

 private:
  static constexpr std::array kSignals = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};

  static void restore_actions() {
    for (size_t i = 0; i < kSignals.size(); ++i) sigaction(kSignals[i], &actions_[i], nullptr);
  }

  static void handle(int signal, siginfo_t* details, void* /*context*/) {
    // Another thread's own crash: it happens again, and goes to the handler that was there.
    if (pthread_equal(pthread_self(), runner_) == 0) return restore_actions();
    if (signal == SIGFPE) abandon(kIllegalInstruction, "an integer division without a result");
    if (signal == SIGILL) abandon(kIllegalInstruction, "an illegal instruction");
    // x86 gives no address for these two.
    if (details->si_code == SI_KERNEL) {
      abandon(kIllegalAddress, "a misaligned vector access, or an address that cannot exist");
    }
    abandon(kIllegalAddress, "an access outside the device's memory", 0, details->si_addr);
  }

  static inline pthread_t runner_;
  static inline std::array<struct sigaction, kSignals.size()> actions_;
  stack_t signal_stack_{};
  std::fenv_t floating_point_{};
};

}  // namespace

Machine* the_machine() { return &machine; }

void emulate(const Kernel& kernel, const Grid& grid, const void* arguments) {
  state.kernel = &kernel;
  state.arguments = arguments;
  state.grid = grid;
  state.blocks_descend = !state.blocks_descend;
  state.fault = {};
  while (state.fibers.size() < grid.threads) state.fibers.emplace_back(state.fibers.size());
  state.threads.resize(state.fibers.size());
  state.idle.clear();
  for (unsigned i = grid.threads; i-- > 0;) state.idle.push_back(&state.fibers[i]);
  {
    const Protection protection;
    state.scheduler.restart(run_grid);
    state.host.switch_to(state.scheduler);
  }
  const Fault& fault = state.fault;
  if (fault.result == kSuccess) return;
  for (Thread& thread : state.threads) thread.copies.clear();
  refuse(fault.result, kernel.name, fault.line != 0 ? text(", line ", fault.line) : "", ", block ",
         machine.block.x, ", thread ", machine.thread.x, ": ", fault.what,
         fault.address != nullptr ? text(" at ", fault.address) : "");
}

}  // namespace stand_in
