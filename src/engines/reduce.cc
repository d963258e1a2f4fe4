#include "engines/reduce.h"

namespace stridewise {

Place folded_count(const Layout& output, const Layout& input) {
  int64_t count = 1;
  for (int i = 0; i < input.rank(); ++i) {
    if (input.shape[i] != output.shape[i]) count *= input.shape[i];
  }
  return {.constant = static_cast<double>(count)};
}

ReduceLoop plan_loop(const ReduceProblem& problem) {
  const int streams = static_cast<int>(problem.inputs.size() + problem.outputs.size());
  const Dims& shape = problem.inputs[0].shape;
  ReduceLoop loop{{streams, {}}, {streams, {}}};
  for (int i = 0; i < shape.size(); ++i) {
    const bool kept = shape[i] == problem.outputs[0].shape[i];
    Axis axis{shape[i], {}};
    int stream = 0;
    for (const View& view : problem.inputs) axis.strides_bytes[stream++] = view.strides_bytes[i];
    for (const View& view : problem.outputs) {
      axis.strides_bytes[stream++] = kept ? view.strides_bytes[i] : 0;
    }
    (kept ? loop.kept : loop.reduced).axes.push_back(axis);
  }
  loop.kept.simplify();
  loop.reduced.simplify();
  if (loop.reduced.count() == 0) loop.reduced.axes = {Axis{0, {}}};
  return loop;
}

std::ostream& operator<<(std::ostream& stream, const ReduceLoop& loop) {
  return stream << "kept axes " << loop.kept << ", reduced axes " << loop.reduced;
}

}  // namespace stridewise
