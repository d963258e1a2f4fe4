// The compact engine: lists where a tensor is not zero.
#pragma once

#include "core/bindings.h"

namespace stridewise {

// The input has one axis and any dtype, and stands for the elements of `shape` in row-major order.
// The coordinates are [capacity, rank of shape], in int32 or int64. They receive the first of the
// elements that are not zero (NaN is not), and rows beyond those stay as they were. The count is
// one int64, and counts all such elements whether or not they fit.
struct CompactProblem {
  View coordinates;
  View count;
  View input;
  Dims shape;
};

inline std::ostream& operator<<(std::ostream& stream, const CompactProblem& problem) {
  return stream << "compact " << problem.shape << " into at most " << problem.coordinates.shape[0]
                << " coordinates";
}

}  // namespace stridewise
