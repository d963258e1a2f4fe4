// The rows engine: a formula folds each row, then rewrites it.
#pragma once

#include <optional>
#include <vector>

#include "core/bindings.h"
#include "engines/formula.h"
#include "engines/nest.h"

namespace stridewise {

// All views have one shape, and rows lie along the last axis. The output may be exactly an input.
struct RowsProblem {
  const Formula* formula = nullptr;
  DType compute = DType::F32;
  View output;
  std::vector<View> inputs;
  std::vector<Place> scalars;
  // If set, row i along the second last axis ends after column i + diagonal: the formula sees no
  // more of it, and the rest of the output row is zero.
  std::optional<int64_t> diagonal;
};

// The streams are the output, the inputs, and last the index that the diagonal goes by.
struct RowsLoop {
  Nest outer;
  Axis rows;
  Axis columns;
};

RowsLoop plan_loop(const RowsProblem& problem);

}  // namespace stridewise
