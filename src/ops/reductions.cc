// Reductions.

#include "engines/reduce.h"
#include "ops/formulas.h"
#include "ops/rules.h"

namespace stridewise::tracer {
#include "ops/formulas/reduce/basic.inc"
}  // namespace stridewise::tracer

namespace stridewise {
namespace {

using tracer::kReduce;

// A 1 for each axis that `dim` names. No axis named means all of them.
Dims reduced_axes(const Lowering& lowering, int rank) {
  const bool all = !lowering.has("dim") || lowering.integers("dim").empty();
  Dims marks = Dims::filled(std::max(rank, 1), all ? 1 : 0);
  if (all) return marks;
  for (const int64_t axis : lowering.integers("dim")) {
    if (marks[resolve_axis(axis, rank)]++ == 0) continue;
    fail(ErrorKind::Value, "dim: expected distinct axes, got ", lowering.integers("dim"));
  }
  return marks;
}

// Declares the output, and returns it with the input's rank.
View reduced_output(Lowering& lowering, const Dims& input_shape, DType dtype) {
  const Dims marks = reduced_axes(lowering, input_shape.size());
  const bool keep = lowering.integer("keepdim") != 0;
  Dims shape;
  for (int axis = 0; axis < input_shape.size(); ++axis) {
    if (marks[axis] == 0 || keep) shape.push_back(marks[axis] == 0 ? input_shape[axis] : 1);
  }
  View output = lowering.output(dtype, shape);
  for (int axis = 0; axis < input_shape.size(); ++axis) {
    if (marks[axis] != 0 && !keep) output.insert_axis(axis);
  }
  return output;
}

// For reductions that have no value for nothing.
void require_elements(const View& input, const View& output) {
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (input.shape[axis] != 0 || output.shape[axis] == 0) continue;
    fail(ErrorKind::Value, "input: expected at least one element along axis ", axis, ", got shape ",
         input.shape);
  }
}

void lower_sum(Lowering& lowering) {
  View input = lowering.tensor("input");
  const DType dtype = lowering.dtype("dtype", is_float(input.dtype) ? input.dtype : DType::I64);
  const View output = reduced_output(lowering, input.shape, dtype);
  // PyTorch converts first. Integers wrap, so for them the order makes no difference.
  if (!converts_exactly(input.dtype, dtype) && !(is_integer(input.dtype) && is_integer(dtype))) {
    input = converted(lowering, input, dtype);
  }
  const DType compute = dtype == DType::Bool ? DType::I64 : compute_type(dtype);
  emit_sum(lowering, output, input, compute);
}

void lower_amax(Lowering& lowering) {
  const View input = lowering.tensor("input");
  const View output = reduced_output(lowering, input.shape, input.dtype);
  require_elements(input, output);
  const Formula& formula = kReduce<tracer::Amax>;
  lowering.emit(output, ReduceProblem{&formula, compute_type(formula.info.domain, input.dtype),
                                      output, input});
}

void lower_argmax(Lowering& lowering) {
  View input = lowering.tensor("input");
  View output = reduced_output(lowering, input.shape, DType::I64);
  require_elements(input, output);
  if (output.count() == 0) return;
  if (!lowering.has("dim")) {
    input = with_flat_rows(lowering, input, input.rank());
    output.reshape({1});
  }
  // Positions travel in the compute type, which must hold them exactly.
  DType compute = compute_type(input.dtype);
  if (size_of(compute) == 4 && input.count() / output.count() > (1 << 24)) {
    compute = is_float(compute) ? DType::F64 : DType::I64;
  }
  lowering.emit(output, ReduceProblem{&kReduce<tracer::Argmax>, compute, output, input});
}

}  // namespace

void emit_sum(Lowering& lowering, const View& output, const View& input, DType compute) {
  lowering.emit(output, ReduceProblem{&kReduce<tracer::Sum>, compute, output, input});
}

void declare_reductions(Registry& registry) {
  const Parameter input = parameter("input");
  const Parameter axes = parameter("dim", Role::Integers).optional().also_named("axis");
  const Parameter axis = parameter("dim", Role::Integer).optional().also_named("axis");
  const Parameter keepdim = flag("keepdim").also_named("keepdims");
  registry.push_back(
      {"sum",
       "The sum over the axes dim, or over all. Integers and bool give int64.",
       {input, axes, keepdim, parameter("dtype", Role::DataType).optional().keyword(), out()},
       lower_sum,
       "input=T[2,3] dim=1"});
  registry.push_back({"amax",
                      "The largest element over the axes dim, or over all; NaN if there is one.",
                      {input, axes, keepdim, out()},
                      lower_amax,
                      "input=T[2,3] dim=0"});
  registry.push_back({"argmax",
                      "The int64 index of the first NaN, or else of the first largest element, "
                      "along dim or in the flattened input.",
                      {input, axis, keepdim, out()},
                      lower_argmax,
                      "input=T[2,3] dim=1"});
}

}  // namespace stridewise
