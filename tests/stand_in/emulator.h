// Runs a kernel that was compiled for the host, as a grid of blocks of warps.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "machine.h"

namespace stand_in {

struct Kernel {
  std::string name;
  void* entry = nullptr;  // null in code for a real device
  Description description{};
  std::span<std::byte> shared;
};

struct Grid {
  unsigned blocks;
  unsigned threads;
  unsigned warp_lanes;
};

Machine* the_machine();

// Throws a Refusal if the kernel faults. Only one kernel may run at a time.
void emulate(const Kernel& kernel, const Grid& grid, const void* arguments);

}  // namespace stand_in
