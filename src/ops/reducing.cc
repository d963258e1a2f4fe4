#include "ops/reducing.h"

namespace stridewise {
namespace {

// A 1 for each axis to fold.
Dims reduced_axes(const Lowering& lowering, int rank) {
  const bool all = !lowering.has("dim") || (lowering.integers("dim").empty() &&
                                            lowering.integer("noop_with_empty_axes") == 0);
  Dims marks = Dims::filled(std::max(rank, 1), all ? 1 : 0);
  if (all) return marks;
  for (const int64_t axis : lowering.integers("dim")) {
    if (marks[resolve_axis(axis, rank)]++ == 0) continue;
    fail(ErrorKind::Value, "dim: expected distinct axes, got ", lowering.integers("dim"));
  }
  return marks;
}

}  // namespace

View reduced_output(Lowering& lowering, const Dims& input_shape, DType dtype,
                    std::string_view name) {
  const Dims marks = reduced_axes(lowering, input_shape.size());
  const bool keep = lowering.integer("keepdim") != 0;
  Dims shape;
  for (int axis = 0; axis < input_shape.size(); ++axis) {
    if (marks[axis] == 0 || keep) shape.push_back(marks[axis] == 0 ? input_shape[axis] : 1);
  }
  View output = lowering.output(name, dtype, shape);
  for (int axis = 0; axis < input_shape.size(); ++axis) {
    if (marks[axis] != 0 && !keep) output.insert_axis(axis);
  }
  return output;
}

}  // namespace stridewise
