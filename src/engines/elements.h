// The map and copy engines: every output element comes from the inputs' elements at its index.
#pragma once

#include <optional>
#include <vector>

#include "core/bindings.h"
#include "engines/formula.h"
#include "engines/nest.h"

namespace stridewise {

// All views have one shape. Inputs are converted to `compute`, and results from it. An output may
// be exactly an input: every input element is read before any output at its index is written.
struct MapProblem {
  const Formula* formula = nullptr;
  DType compute = DType::F32;
  std::vector<View> outputs;
  std::vector<View> inputs;
  // One int64 in memory. If it is set, bf16 outputs are rounded stochastically; see dither.kernel.
  std::optional<View> rounding_key = std::nullopt;
};

// The outputs, the inputs, and with a rounding key each element's position in row-major order.
Nest nest_of(const MapProblem& problem);

// Between two layouts of one shape: the bits if the dtypes are the same, else the values, rounded
// once.
struct CopyProblem {
  View destination;
  View source;
};

// The streams are the outputs, then the inputs.
struct ElementLoop {
  Nest outer;
  Axis rows;
  Axis columns;             // the first output's fastest axis
  bool transposes = false;  // `rows` is the fastest axis of another stream
};

ElementLoop plan_loop(Nest nest);
ElementLoop plan_loop(const MapProblem& problem);
ElementLoop plan_loop(const CopyProblem& problem);

std::ostream& operator<<(std::ostream& stream, const ElementLoop& loop);

}  // namespace stridewise
