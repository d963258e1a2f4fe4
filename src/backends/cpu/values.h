// Reads indices and other values that scalar code looks at.
#pragma once

#include "backends/cpu/tile.h"

namespace stridewise::cpu {

// A row as values of a compute type: where it lies if it is that already, and else moved to
// `spare`.
template <class T>
const T* row_as(const MoveKernels& kernels, const ConstTile& row, int64_t count, T* spare) {
  const bool aligned = reinterpret_cast<uintptr_t>(row.data) % sizeof(T) == 0;
  if (row.dtype == kDTypeOf<T> && row.has_dense_rows() && aligned)
    return reinterpret_cast<const T*>(row.data);
  move_tile(kernels, dense_tile(spare, kDTypeOf<T>, 0), row, 1, count);
  return spare;
}

}  // namespace stridewise::cpu
