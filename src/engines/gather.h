// The gather engine: output[i..., :] = table[indices[i...], :].
#pragma once

#include "core/bindings.h"
#include "engines/nest.h"

namespace stridewise {

// The table is a matrix, converted to the output's dtype; indices have any integer dtype. An index
// outside the table is an error.
struct GatherProblem {
  View output;
  View table;
  View indices;
  const char* indices_name = nullptr;
  bool indices_checked = false;  // by an earlier step, against as many rows
};

// Walks the indices. Stream 0 is the output and stream 1 the indices.
inline Nest plan_loop(const GatherProblem& problem) {
  Nest nest = nest_of({&problem.output, &problem.indices}, problem.indices.rank());
  nest.simplify();
  return nest;
}

}  // namespace stridewise
