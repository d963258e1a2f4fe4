#include "backends/cpu/box.h"

#include <algorithm>
#include <cstdlib>
#include <span>
#include <utility>

namespace stridewise::cpu {
namespace {

// Starting a tile costs about as much as moving this many elements.
constexpr int64_t kSmallTile = 256;
// The first-level cache holds a tile of this size beside the one before it.
constexpr int64_t kPrefetchedTile = 2048;

// Sorts the axes that move by the target's strides, fastest first, and merges what it can. Returns
// how many there are.
int simplify(const Box& given, Box& axes) {
  int rank = 0;
  for (const BoxAxis& axis : given) {
    if (axis.extent == 1) continue;
    int i = rank++;
    for (; i > 0 && std::abs(axes[i - 1].to_stride_bytes) > std::abs(axis.to_stride_bytes); --i) {
      axes[i] = axes[i - 1];
    }
    axes[i] = axis;
  }
  int last = 0;
  for (int i = 1; i < rank; ++i) {
    const BoxAxis axis = std::exchange(axes[i], {});
    BoxAxis& inner = axes[last];
    if (axis.to_stride_bytes == inner.extent * inner.to_stride_bytes &&
        axis.from_stride_bytes == inner.extent * inner.from_stride_bytes) {
      inner.extent *= axis.extent;
    } else {
      axes[++last] = axis;
    }
  }
  return last + 1;
}

}  // namespace

void move_box(const MoveKernels& kernels, Corner<std::byte> to, Corner<const std::byte> from,
              const Box& box) {
  if (std::ranges::any_of(box, [](const BoxAxis& axis) { return axis.extent <= 0; })) return;
  Box axes;
  const int rank = std::max(simplify(box, axes), 2);
  // The rows of a tile go along the source's dense axis, which makes a transposition, or else are
  // the next axis. If that leaves the tile small, they are the longest.
  const auto others = std::span(axes).subspan(1, rank - 1);
  auto chosen = std::ranges::find(others, size_of(from.dtype), &BoxAxis::from_stride_bytes);
  if (chosen == others.end()) {
    chosen = axes[0].extent * axes[1].extent < kSmallTile
                 ? std::ranges::max_element(others, {}, &BoxAxis::extent)
                 : others.begin();
  }
  std::rotate(others.begin(), chosen, chosen + 1);

  const BoxAxis& columns = axes[0];
  const BoxAxis& rows = axes[1];
  const bool fetches_next = rank > 2 && rows.extent * columns.extent <= kPrefetchedTile;
  const auto ahead = [&](bool cached, int64_t next_bytes) {
    return cached ? 0 : fetches_next ? next_bytes : kUnknownDistance;
  };
  Tile target{to.data, to.dtype, rows.to_stride_bytes, columns.to_stride_bytes,
              ahead(to.cached, axes[2].to_stride_bytes)};
  ConstTile source{from.data, from.dtype, rows.from_stride_bytes, columns.from_stride_bytes,
                   ahead(from.cached, axes[2].from_stride_bytes)};
  std::array<int64_t, std::tuple_size_v<Box>> index{};
  while (true) {
    move_tile(kernels, target, source, rows.extent, columns.extent);
    int i = 2;
    for (; i < rank && ++index[i] == axes[i].extent; ++i) {
      index[i] = 0;
      target.data -= (axes[i].extent - 1) * axes[i].to_stride_bytes;
      source.data -= (axes[i].extent - 1) * axes[i].from_stride_bytes;
    }
    if (i == rank) return;
    target.data += axes[i].to_stride_bytes;
    source.data += axes[i].from_stride_bytes;
  }
}

}  // namespace stridewise::cpu
