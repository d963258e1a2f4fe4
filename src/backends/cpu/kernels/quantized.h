// The vector kernels for quantised weights. All work in f32, on weights that are decoded exactly.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "engines/quantized.h"

namespace stridewise::cpu {

// The most rows that share one decoding of the weights.
inline constexpr int kDecodingRows = 8;
// The floats from one such row to the next: a constant, so that one register finds them all. There
// is room for 4096, and pieces of 512 spread evenly over the sets of the first-level cache.
inline constexpr int64_t kDecodingStride = 4096 + 512;

// Where the scales of some rows of weights are.
struct Scales {
  // For Int8, a float for each row. For blocks, the value of every float16 by its bits: a load
  // leaves the vector units free, and they are what limits decoding.
  const std::byte* data;
  int64_t stride_bytes;
};

// A row of weights starts with a whole block. Only for Int8 may the depth end within one.
struct QuantizedKernels {
  void (*decode)(Target to, Source weights, Scales scales, int64_t rows, int64_t depth);
  // By rows - 1. The job's right operand is the weights, and its left one has kDecodingStride.
  std::array<void (*)(const DotJob& job, Scales scales), kDecodingRows> dot;
};

const QuantizedKernels& quantized_kernels(InstructionSet set, WeightFormat format);

}  // namespace stridewise::cpu
