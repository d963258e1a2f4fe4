// The gemm engine with a windowed operand: each column of it is a window of a padded image.
//
//   output[n, g, r, p] = bias[g, r] + the sum over c and t of
//                        weight[g, r, c, t] * input[n, g, c, p * stride + t * dilation - padding]
//
// A position p and a tap t each have an index on three axes. The input is 0 outside its extents.
#pragma once

#include <array>
#include <optional>

#include "core/bindings.h"

namespace stridewise {

inline constexpr int kWindowAxes = 3;

struct Window {
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t padding = 0;  // before the first element; the output's extent implies the rest
};

// No operand is empty, and byte offsets into the padded input fit 64 bits.
struct WindowedGemmProblem {
  DType compute = DType::F32;
  View output;               // [batch, groups, rows, positions...]
  View input;                // [batch, groups, channels, elements...]
  View weight;               // [groups, rows, channels, taps...]
  std::optional<View> bias;  // [groups, rows]
  std::array<Window, kWindowAxes> windows;
};

// One axis along which the window moves.
struct Slide : Window {
  int64_t positions;
  int64_t elements;
  int64_t taps;
  int64_t output_stride_bytes;
  int64_t input_stride_bytes;
  int64_t weight_stride_bytes;

  // Where in the input a tap falls. It may be in the padding.
  int64_t element(int64_t position, int64_t tap) const {
    return position * stride + tap * dilation - padding;
  }
  // How many positions put a tap before `bound`, if the axis went on for ever.
  int64_t positions_before(int64_t bound, int64_t tap) const {
    return divide_up(std::max<int64_t>(bound - element(0, tap), 0), stride);
  }
};

// The batch is the first slide, with one tap.
inline constexpr int kSlides = kWindowAxes + 1;

struct WindowLoop {
  int64_t groups;
  int64_t rows;      // of a group
  int64_t channels;  // of a group
  int64_t taps;
  int64_t positions;
  std::array<Slide, kSlides> slides;
};

WindowLoop plan_loop(const WindowedGemmProblem& problem);

// As "4 groups of 8 x 3136, depth 16 x 9".
std::ostream& operator<<(std::ostream& stream, const WindowLoop& loop);

}  // namespace stridewise
