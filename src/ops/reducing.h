// What the rules of reductions share.
#pragma once

#include "engines/reduce.h"
#include "ops/formulas.h"
#include "ops/rules.h"

namespace stridewise {

inline Parameter axes_parameter(Role role = Role::Integers) {
  return parameter("dim", role).optional().also_named("axis");
}
inline Parameter keepdim_parameter() { return flag("keepdim").also_named("keepdims"); }
// Whether an empty list of axes means none of them, and not all.
inline Parameter noop_parameter(bool by_default = false) {
  return flag("noop_with_empty_axes").by_default(by_default ? 1 : 0).keyword();
}

// Declares an output for the parameters above, and returns it with the input's rank.
View reduced_output(Lowering& lowering, const Dims& input_shape, DType dtype,
                    std::string_view name = "out");

// Declares the output of rank 0 that folds all of `input_shape`, and returns it with that rank.
inline View total_output(Lowering& lowering, const Dims& input_shape, DType dtype) {
  return lowering.output(dtype, {}).expanded(Dims::filled(input_shape.size(), 1));
}

inline void emit_reduction(Lowering& lowering, const ReduceProblem& problem) {
  lowering.emit(problem.outputs[0], problem);
}

}  // namespace stridewise
