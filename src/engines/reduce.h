// The reduce engine: a formula folded over any set of axes.
#pragma once

#include "core/bindings.h"
#include "engines/formula.h"
#include "engines/nest.h"

namespace stridewise {

// The output has the input's rank, with extent 1 on the axes to fold. An element's position, which
// the formula receives, is its index along the folded axis when there is just one.
struct ReduceProblem {
  const Formula* formula = nullptr;
  DType compute = DType::F32;
  View output;
  View input;
};

// Stream 0 is the input and stream 1 the output.
struct ReduceLoop {
  Nest kept;
  Nest reduced;
};

ReduceLoop plan_loop(const ReduceProblem& problem);

}  // namespace stridewise
