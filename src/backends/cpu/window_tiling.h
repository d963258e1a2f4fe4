// How the CPU cuts a windowed product into tasks, and how a task lays out its piece of the input.
//
// A task stages the piece with its padding, so that any one tap of all its positions is a row of
// adjacent values, at an offset of its own. The kernel reads those rows in place.
//
// Along one axis, the taps that fall on the same multiples of the stride share a copy of the input,
// which is longer than the tile by a halo. A halo leaves gaps between the rows of positions, and
// the kernel computes the gaps too. Where they would cost more than copying, each tap of the axis
// gets its own copy and there is no halo.
//
// The lanes may also hold rows of the weight, which is then staged transposed. The kernel takes the
// positions one by one, so it computes no gaps, and the channels may be the fastest staged axis.
#pragma once

#include <array>

#include "engines/windowed_gemm.h"

namespace stridewise::cpu {

// The size of the fewest equal pieces that are at most `most`.
inline int64_t even_piece(int64_t total, int64_t most) {
  return divide_up(total, divide_up(total, std::max<int64_t>(most, 1)));
}

// Sizes count elements.
struct StagedAxis {
  int64_t positions;  // of a tile
  // Tap t reads copy t % copies, from index t / copies * shift.
  int64_t copies;
  int64_t shift;
  int64_t halo;
  int64_t stride;       // between indices
  int64_t copy_stride;  // between copies
};

struct WindowTiling {
  bool rows_in_lanes;
  std::array<StagedAxis, kSlides> axes;
  int64_t groups;  // of a task
  int64_t rows;    // of a task, in each group
  int64_t channel_size;
  // The sums of a group are lines of whole vectors: one for each row, or for each position.
  int64_t sums_lines;
  int64_t sums_stride;
  int64_t tasks;
  double task_cycles;
};

// What a tiling depends on beside the loop.
struct WindowCosts {
  int64_t lanes;
  int64_t element_bytes;
  int64_t staged_channels;  // of a group, at once
  bool paired;
  // Whether the channels are the fastest axis.
  bool input_channels_last;
  bool output_channels_last;
  bool weight_channels_last;
  int threads;
};

// The quickest by an estimate. What a task holds is bounded by the cache's size and the number of
// taps, whatever the image.
WindowTiling choose_tiling(const WindowLoop& loop, const WindowCosts& costs);

}  // namespace stridewise::cpu
