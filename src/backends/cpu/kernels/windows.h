// The vector kernels of windowed products. All add their terms in order, and the bias last.
#pragma once

#include "backends/cpu/kernels/kernels.h"

namespace stridewise::cpu {

// Lines of the compute type, for each of several groups.
template <class Byte>
struct Stack {
  Byte* data;
  int64_t group_stride_bytes;
  int64_t line_stride_bytes;
};

// A result is the sum over k of weight(row, k) * (input + offsets_bytes[k])(position), plus the
// row's bias. With null for the bias's data, what the sums held is added.
//
// The sums are lines of whole vectors. Either each line is a row, and positions are adjacent in the
// input; or each line is a position, and the weight and the bias have whole vectors of rows.
struct WindowJob {
  Stack<std::byte> sums;
  Stack<const std::byte> weight;  // a line for each row, or else for each term
  Stack<const std::byte> input;
  Stack<const std::byte> bias;
  const int64_t* offsets_bytes;
  const int64_t* positions_bytes;  // in the input, where they are the lines
  int64_t terms;
  int64_t groups;
  int64_t lines;
  int64_t vectors;
  bool prefetches;  // as many terms again of each row of the weight
};

struct LaneTerm {
  int64_t input_offset_bytes;
  int64_t weight_offset_bytes;  // in `packed`
};

// output[p][j] = the sum over the terms of their weight[j] * input[p][j], plus the bias[j].
struct LaneJob {
  std::byte* output;
  int64_t output_stride_bytes;
  const std::byte* input;
  int64_t input_stride_bytes;
  const std::byte* packed;  // whole vectors of the compute type, starting with the bias
  const LaneTerm* terms;
  int64_t taps;
  int64_t inside;  // the terms after so many have 0 for their input
  int64_t positions;
  int64_t lanes;
};

using LaneKernel = void (*)(const LaneJob& job);

struct WindowKernels {
  int64_t lanes;
  void (*multiply)(const WindowJob& job);         // positions in the lanes
  void (*multiply_across)(const WindowJob& job);  // rows in the lanes
  // As `multiply`, with two bf16 values in each lane. AVX-512 with BF16 alone.
  void (*multiply_pairs)(const WindowJob& job);
  // In rows of f32 values that are exact in bf16, joins the `second` values after the `first` to
  // those, and zeros to any that remain.
  void (*pair)(Target rows, int64_t count, int64_t first, int64_t second);
  std::array<LaneKernel, 3> lanewise;  // by the storage of input and output; for floats
};

const WindowKernels& window_kernels(InstructionSet set, DType compute);

}  // namespace stridewise::cpu
