// The gather engine: output[i..., :] = table[indices[i...], :].
#pragma once

#include "core/bindings.h"
#include "engines/nest.h"

namespace stridewise {

// The table is a matrix, converted to the output's dtype; indices have any integer dtype. An
// earlier step has checked them.
struct GatherProblem {
  View output;
  View table;
  View indices;
};

// Walks the indices. Stream 0 is the output and stream 1 the indices.
inline Nest plan_loop(const GatherProblem& problem) {
  Nest nest = nest_of({&problem.output, &problem.indices}, problem.indices.rank());
  nest.simplify();
  return nest;
}

}  // namespace stridewise
