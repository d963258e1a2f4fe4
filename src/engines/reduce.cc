#include "engines/reduce.h"

namespace stridewise {

ReduceLoop plan_loop(const ReduceProblem& problem) {
  ReduceLoop loop{{2, {}}, {2, {}}};
  for (int i = 0; i < problem.input.rank(); ++i) {
    const int64_t extent = problem.input.shape[i];
    const bool kept = extent == problem.output.shape[i];
    const Axis axis{extent,
                    {problem.input.strides_bytes[i], kept ? problem.output.strides_bytes[i] : 0}};
    (kept ? loop.kept : loop.reduced).axes.push_back(axis);
  }
  loop.kept.simplify();
  loop.reduced.simplify();
  if (loop.reduced.count() == 0) loop.reduced.axes = {Axis{0, {}}};
  return loop;
}

}  // namespace stridewise
