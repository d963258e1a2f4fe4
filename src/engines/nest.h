// Loop nests over several tensors at once, and their simplification. All planners share this.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>
#include <vector>

#include "core/layout.h"

namespace stridewise {

// A stream is one tensor that a nest walks. Stream 0 decides the order of the axes.
inline constexpr int kMaxStreams = 16;
using Offsets = std::array<int64_t, kMaxStreams>;

struct Axis {
  int64_t extent = 1;
  Offsets strides_bytes{};

  // The axis that visits every `step`-th index of this one.
  Axis in_steps_of(int64_t step) const;
};

struct Nest {
  int streams = 0;
  std::vector<Axis> axes;  // slowest first

  int64_t count() const;
  // Drops axes of extent 1, sorts the rest by stride, and merges those that are evenly spaced in
  // every stream. The nest visits the same tuples of addresses, in another order.
  void simplify();
  // Removes an axis and returns it.
  Axis take(int index);
  // As take, for the last axis; an empty nest yields an axis of extent 1.
  Axis take_last();
};

// The first `rank` axes of layouts that agree in them.
Nest nest_of(const std::vector<const Layout*>& layouts, int rank);

// The extents, as "[2, 3]".
std::ostream& operator<<(std::ostream& stream, const Nest& nest);

// Walks a nest in order, from any position.
class Cursor {
 public:
  Cursor(const Nest& nest, int64_t position) : nest_(nest) {
    std::fill_n(offsets_.begin(), nest.streams, 0);
    for (int i = static_cast<int>(nest.axes.size()) - 1; i >= 0; --i) {
      indices_[i] = 0;
      if (position == 0) continue;
      const Axis& axis = nest.axes[i];
      indices_[i] = position % axis.extent;
      position /= axis.extent;
      shift(axis, indices_[i]);
    }
  }

  int64_t offset_bytes(int stream) const { return offsets_[stream]; }
  // A negative axis counts from the end.
  int64_t index(int axis) const { return indices_[axis < 0 ? axis + nest_.axes.size() : axis]; }

  void advance() {
    for (int i = static_cast<int>(nest_.axes.size()) - 1; i >= 0; --i) {
      const Axis& axis = nest_.axes[i];
      if (++indices_[i] < axis.extent) return shift(axis, 1);
      indices_[i] = 0;
      shift(axis, 1 - axis.extent);
    }
  }

 private:
  void shift(const Axis& axis, int64_t steps) {
    for (int s = 0; s < nest_.streams; ++s) offsets_[s] += steps * axis.strides_bytes[s];
  }

  const Nest& nest_;
  Offsets offsets_;
  std::array<int64_t, Dims::kCapacity + 2> indices_;
};

}  // namespace stridewise
