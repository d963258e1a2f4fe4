// Looks through a tensor for a value that must be refused, before a step writes anything.
#pragma once

#include <algorithm>
#include <optional>

#include "backends/cpu/tile.h"
#include "core/bindings.h"
#include "engines/nest.h"

namespace stridewise::cpu {

template <class T>
class Scan {
 public:
  Scan(const View& view, InstructionSet set)
      : place_(view.place),
        dtype_(view.dtype),
        kernels_(move_kernels(set)),
        outer_(nest_of({&view}, view.rank())) {
    std::erase_if(outer_.axes, [](const Axis& axis) { return axis.strides_bytes[0] == 0; });
    outer_.simplify();
    inner_ = outer_.take_last();
  }

  // A value, converted to T, for which `is_bad` holds.
  template <class Predicate>
  std::optional<T> find(const Frame& frame, const Predicate& is_bad) const {
    constexpr int64_t kPiece = 256;
    T values[kPiece];
    Cursor cursor(outer_, 0);
    for (int64_t left = outer_.count(); left > 0; --left, cursor.advance()) {
      const ConstTile row{frame.read(place_) + cursor.offset_bytes(0), dtype_, 0,
                          inner_.strides_bytes[0]};
      for (int64_t i = 0; i < inner_.extent; i += kPiece) {
        const int64_t count = std::min(kPiece, inner_.extent - i);
        move_tile(kernels_, dense_tile(values, kDTypeOf<T>, 0), row.at(0, i), 1, count);
        const T* bad = std::find_if(values, values + count, is_bad);
        if (bad != values + count) return *bad;
      }
    }
    return std::nullopt;
  }

 private:
  Place place_;
  DType dtype_;
  const MoveKernels& kernels_;
  Nest outer_;
  Axis inner_;
};

}  // namespace stridewise::cpu
