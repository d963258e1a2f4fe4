#include "backends/cpu/window_tiling.h"

#include <cmath>
#include <numeric>
#include <utility>

#include "backends/cpu/kernels/kernels.h"

namespace stridewise::cpu {
namespace {

constexpr int64_t kMostPositions = 4096;
constexpr int64_t kMostRows = 512;
// A tile of several lines is no wider, so that it shares the halo above and below among them.
constexpr int64_t kWidestLine = 256;

using Extents = std::array<int64_t, kSlides>;

Extents tile_of(const WindowLoop& loop, int64_t positions) {
  Extents tile;
  for (int i = kSlides - 1; i >= 0; --i) {
    const bool has_lines = i == kSlides - 1 && loop.slides[i - 1].taps > 1;
    tile[i] = even_piece(loop.slides[i].positions,
                         has_lines ? std::min(positions, kWidestLine) : positions);
    positions /= tile[i];
  }
  return tile;
}

StagedAxis stage_axis(const Slide& slide, int64_t positions, bool shares) {
  const int64_t common = std::gcd(slide.stride, slide.dilation);
  const int64_t copies = std::min(slide.taps, slide.stride / common);
  const int64_t shift = slide.dilation / common;
  // Windows of a tile that never meet have nothing to share.
  if (!shares || shift > positions) return {positions, slide.taps, 0, 0, 0, 0};
  return {positions, copies, shift, (slide.taps - 1) / copies * shift, 0, 0};
}

// The indices from one line to the next. The zeros that end a whole line also begin the next.
int64_t pitch_of(const Slide& slide, const StagedAxis& axis) {
  const int64_t length = axis.positions + axis.halo;
  if (axis.positions < slide.positions) return length;
  const int64_t leading_zeros = slide.positions_before(0, axis.copies - 1);
  const int64_t data_end = std::min(slide.positions_before(slide.elements, 0), length);
  return std::max({axis.positions, data_end, length - leading_zeros});
}

// An odd number of vectors, since rows a power of two apart share cache sets.
int64_t row_stride(int64_t elements, int64_t lanes) {
  return (divide_up(elements, lanes) | 1) * lanes;
}

// The strides and the halos of a tile. Bit i of `shared` is for axis i.
WindowTiling lay_out(const WindowLoop& loop, const Extents& tile, int shared, int64_t lanes) {
  WindowTiling tiling{};
  int64_t stride = 1;
  int64_t span = 1;
  int64_t reach = 0;
  for (int i = kSlides - 1; i >= 0; --i) {
    StagedAxis& axis = tiling.axes[i] = stage_axis(loop.slides[i], tile[i], (shared >> i & 1) != 0);
    axis.stride = stride;
    span += (axis.positions - 1) * stride;
    reach += axis.halo * stride;
    stride *= pitch_of(loop.slides[i], axis);
  }
  int64_t size = round_up(round_up(span, lanes) + reach, lanes);
  for (int i = kSlides - 1; i >= 0; --i) {
    tiling.axes[i].copy_stride = size;
    size *= tiling.axes[i].copies;
  }
  tiling.channel_size = row_stride(size, lanes);
  return tiling;
}

// Completes a tiling that has its rows with the sums, the groups, the tasks and their cost.
void estimate(WindowTiling& tiling, const WindowLoop& loop, const WindowCosts& costs) {
  int64_t tiles = 1;
  int64_t positions = 1;
  int64_t span = 1;
  double staged = 1;
  double results = 1;
  double copies = 1;
  for (int i = 0; i < kSlides; ++i) {
    const StagedAxis& axis = tiling.axes[i];
    tiles *= divide_up(loop.slides[i].positions, axis.positions);
    positions *= axis.positions;
    span += (axis.positions - 1) * axis.stride;
    // Each line that is moved has a cost of its own.
    const int64_t start = i == kSlides - 1 ? 16 : 0;
    staged *= static_cast<double>(axis.positions + axis.halo + start);
    results *= static_cast<double>(axis.positions + start);
    copies *= static_cast<double>(axis.copies);
  }
  const bool across = tiling.rows_in_lanes;
  const int64_t width = across ? tiling.rows : span;
  tiling.sums_lines = across ? positions : tiling.rows;
  tiling.sums_stride = row_stride(width, costs.lanes);
  const int64_t held =
      costs.staged_channels * (tiling.channel_size + (across ? tiling.rows * loop.taps : 0)) +
      tiling.sums_lines * tiling.sums_stride;

  const bool transposes_input = costs.input_channels_last && !across;
  const bool transposes_output = costs.output_channels_last != across;
  // Small groups go together, and enough of them to fill the squares of a transposition.
  const int64_t squares = !across && (transposes_input || transposes_output)
                              ? divide_up(2 * costs.lanes, std::min(loop.rows, loop.channels))
                              : 1;
  tiling.groups = std::min(loop.groups, round_up(divide_up(4096, held), squares));
  tiling.tasks = tiles * divide_up(loop.groups, tiling.groups) * divide_up(loop.rows, tiling.rows);

  // Cycles for an element, as measured on Skylake.
  const auto moving = [](bool transposes) { return transposes ? 1.3 : 0.4; };
  const double weight_cycles = across ? 1.5 : costs.weight_channels_last ? 4.0 : 0.3;
  const auto lines = static_cast<double>(tiling.sums_lines);
  const auto vectors = static_cast<double>(divide_up(width, costs.lanes));
  const double term_cycles = across ? lines * std::max(vectors, 2.0) / 2
                                    : std::max(vectors, 2.0) * std::max(lines / 2, 1.3);
  const auto groups = static_cast<double>(tiling.groups);
  const auto rows = static_cast<double>(tiling.rows);
  const auto channels = static_cast<double>(loop.channels);
  const double depth = channels * static_cast<double>(loop.taps);
  const double runs = channels / static_cast<double>(costs.staged_channels);
  const double cycles = depth * (term_cycles + rows * weight_cycles) +
                        channels * copies * staged * moving(transposes_input) +
                        rows * results * moving(transposes_output);
  // Beyond half the second-level cache the cost climbs so fast that it bounds the size.
  const double crowding = groups * static_cast<double>(held * costs.element_bytes) /
                          static_cast<double>(level2_cache_bytes()) * 2;
  tiling.task_cycles =
      (groups * cycles + 200 * (4 + runs * copies)) * std::max(1.0, crowding * crowding);
}

}  // namespace

WindowTiling choose_tiling(const WindowLoop& loop, const WindowCosts& costs) {
  int windowed = 0;
  for (int i = 0; i < kSlides; ++i) windowed |= (loop.slides[i].taps > 1 ? 1 : 0) << i;
  WindowTiling best{};
  double least = INFINITY;
  const auto try_rows = [&](WindowTiling tiling, bool rows_in_lanes) {
    const int64_t unit = rows_in_lanes ? kMaxTileVectors * costs.lanes : kTileRows;
    tiling.rows_in_lanes = rows_in_lanes;
    for (int64_t rows = even_piece(loop.rows, kMostRows);; rows = divide_up(rows, 2)) {
      tiling.rows = std::min(loop.rows, round_up(rows, unit));
      estimate(tiling, loop, costs);
      const double cycles =
          tiling.task_cycles * static_cast<double>(divide_up(tiling.tasks, costs.threads));
      if (cycles < least) {
        least = cycles;
        best = tiling;
      }
      if (rows <= std::max<int64_t>(unit, 4 * kTileRows)) return;
    }
  };
  Extents tile{};
  for (int64_t positions = kMostPositions; positions >= 32; positions = positions * 2 / 3) {
    const Extents larger = std::exchange(tile, tile_of(loop, positions));
    if (tile == larger) continue;
    for (int shared = 0; shared <= windowed; ++shared) {
      if ((shared & ~windowed) != 0) continue;
      const WindowTiling tiling = lay_out(loop, tile, shared, costs.lanes);
      try_rows(tiling, false);
      if (shared == windowed && !costs.paired) try_rows(tiling, true);
    }
  }
  return best;
}

}  // namespace stridewise::cpu
