// What a kernel that was compiled for the host and the emulator know of each other. Like the
// kernels, it includes nothing.
#pragma once

namespace stand_in {

enum class Trap { Misaligned, OutOfBounds };

struct Index {
  unsigned x;
};

// A `line` is that of the call in the kernel's source.
struct Machine {
  Index thread;
  Index block;
  int (*barrier)(int predicate, int line);
  unsigned long long (*shuffle)(unsigned long long mask, unsigned long long value, int distance,
                                int line);
  void (*load_matrices)(unsigned* four, const void* row, bool transposed, int line);
  void (*multiply)(float* c, const unsigned* a, unsigned b0, unsigned b1, bool bfloat16, int line);
  void (*copy_async)(void* shared, const void* global, bool valid, int line);
  void (*wait_for_copies)();
  void (*trap)(Trap trap, int line);
};

// A module exports a function of type Describe, named stand_in_describe.
struct Description {
  void (*call)(void* entry, const void* arguments);
  unsigned long argument_bytes;
  int block_threads;
  int architecture;
};
using Describe = void(Description* description, Machine* machine);

}  // namespace stand_in
