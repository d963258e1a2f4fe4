// Moves blocks of several axes between any strides and dtypes, a tile at a time.
#pragma once

#include <array>

#include "backends/cpu/tile.h"

namespace stridewise::cpu {

struct BoxAxis {
  int64_t extent = 1;
  int64_t to_stride_bytes = 0;
  int64_t from_stride_bytes = 0;
};

// In any order.
using Box = std::array<BoxAxis, 6>;

template <class Byte>
struct Corner {
  Byte* data;
  DType dtype;
  bool cached = false;  // scratch memory, which needs no prefetching
};

void move_box(const MoveKernels& kernels, Corner<std::byte> to, Corner<const std::byte> from,
              const Box& box);

}  // namespace stridewise::cpu
