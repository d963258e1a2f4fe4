// The attention gradient engine: from the gradient of attention's output, those of its query, key
// and value, without the score matrix.
#pragma once

#include "engines/attention.h"

namespace stridewise {

// Each gradient has the shape of its tensor. Along at most one batch axis, key, value and both
// their gradients have stride 0, and those gradients are summed over it.
//
// Nothing passes between a query and a key that is hidden from it, in either direction.
struct AttentionGradientProblem {
  // It has no pages, at least one key and a non-empty output. If it has log_totals, they and the
  // output are read. Otherwise the output is only a shape, and the softmax is computed again.
  AttentionProblem forward;
  View output_gradient;
  View query_gradient;
  View key_gradient;
  View value_gradient;
};

inline AttentionLoop plan_loop(const AttentionGradientProblem& problem) {
  return plan_loop(problem.forward, {problem.output_gradient, problem.query_gradient,
                                     problem.key_gradient, problem.value_gradient});
}

}  // namespace stridewise
