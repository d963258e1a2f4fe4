#include "engines/rows.h"

namespace stridewise {

RowsLoop plan_loop(const RowsProblem& problem) {
  const Dims& shape = problem.inputs[0].shape;
  const int outer_rank = shape.size() - 1;
  RowsLoop loop;
  Nest& nest = loop.rows;
  nest.axes.reserve(shape.size());
  for (const int64_t extent : shape) nest.axes.push_back({extent, {}});
  // The view's last axis lies along the nest's axis `end - 1`; it repeats along those that it
  // lacks.
  const auto add_stream = [&](const View& view, int end) {
    for (int i = 1; i <= view.rank(); ++i) {
      // An empty row must not look like one element repeated.
      const int64_t stride = view.shape[-i] == 0 ? size_of(view.dtype) : view.strides_bytes[-i];
      nest.axes[end - i].strides_bytes[nest.streams] = view.shape[-i] == 1 ? 0 : stride;
    }
    ++nest.streams;
  };
  for (const View& view : problem.outputs) add_stream(view, shape.size());
  loop.first_input = nest.streams;
  for (const View& view : problem.inputs) add_stream(view, shape.size());
  loop.first_row_output = nest.streams;
  for (const View& view : problem.row_outputs) add_stream(view, outer_rank);
  loop.first_row_input = nest.streams;
  for (const View& view : problem.row_inputs) add_stream(view, outer_rank);
  loop.origin = nest.streams;
  if (problem.origin) add_stream(*problem.origin, outer_rank);
  loop.row_index = nest.streams++;
  if (problem.diagonal) nest.axes[outer_rank - 1].strides_bytes[loop.row_index] = 1;

  loop.columns = nest.take_last();
  nest.simplify();
  if (nest.axes.empty()) nest.axes.emplace_back();
  return loop;
}

}  // namespace stridewise
