// The top engine: where the first k elements of each row lie, once it is ordered.
#pragma once

#include "core/bindings.h"
#include "engines/nest.h"

namespace stridewise {

// The input is [..., n], of any dtype. The positions are [..., k] with k at most n, in int32 or
// int64. NaN is larger than every number, the two zeros are equal, and of equal elements the
// earlier comes first. With k = n this is a stable sort.
struct TopProblem {
  View positions;
  View input;
  bool largest = true;
};

// Walks the rows. Stream 0 is the input and stream 1 the positions.
inline Nest plan_loop(const TopProblem& problem) {
  Nest nest = nest_of({&problem.input, &problem.positions}, problem.input.rank() - 1);
  nest.simplify();
  return nest;
}

inline std::ostream& operator<<(std::ostream& stream, const TopProblem& problem) {
  return stream << "top: the " << problem.positions.shape[-1]
                << (problem.largest ? " largest" : " smallest") << " of rows of "
                << problem.input.shape[-1] << "\n  merged axes " << plan_loop(problem);
}

}  // namespace stridewise
