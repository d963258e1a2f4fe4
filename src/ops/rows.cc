// Softmaxes and norms.

#include "engines/rows.h"

#include <limits>

#include "ops/formulas.h"
#include "ops/rules.h"

namespace stridewise {
namespace {

using tracer::kRows;

void lower_softmax(Lowering& lowering) {
  View input = lowering.tensor("input");
  const DType dtype = lowering.dtype("dtype", input.dtype);
  require_float(lowering.has("dtype") ? "dtype" : "input", dtype);
  const int axis = resolve_axis(lowering.integer("dim"), input.rank());
  View output = lowering.output(dtype, input.shape);
  if (!converts_exactly(input.dtype, dtype)) input = converted(lowering, input, dtype);
  for (View* view : {&input, &output}) {
    if (view->rank() == 0) view->insert_axis(0);
    view->swap_axes(axis, -1);
  }
  lowering.emit(output,
                RowsProblem{&kRows<tracer::Softmax>, compute_type(dtype), output, {input}, {}, {}});
}

void lower_causal_softmax(Lowering& lowering) {
  const View x = lowering.tensor("x", 2);
  require_float("x", x.dtype);
  const View output = lowering.output(x.dtype, x.shape);
  const int64_t diagonal = x.shape[-1] - x.shape[-2];
  lowering.emit(
      output,
      RowsProblem{&kRows<tracer::Softmax>, compute_type(x.dtype), output, {x}, {}, diagonal});
}

void lower_rms_norm(Lowering& lowering) {
  const View input = lowering.tensor("input", 1);
  require_float("input", input.dtype);
  const Dims& row_shape = lowering.integers("normalized_shape");
  const int axes = row_shape.size();
  if (axes == 0 || axes > input.rank() || input.shape.last(axes) != row_shape) {
    fail(ErrorKind::Value, "normalized_shape: expected the last axes of input's shape ",
         input.shape, ", got ", row_shape);
  }
  View weight = constant(1);
  if (lowering.has("weight")) {
    weight = lowering.tensor("weight");
    require_same_or_single("weight", weight.dtype, "input", input.dtype);
    if (weight.shape != row_shape) {
      fail(ErrorKind::Value, "weight: expected shape ", row_shape, " (normalized_shape), got ",
           weight.shape);
    }
    weight = with_flat_rows(lowering, weight, axes);
  }
  const View output = lowering.output(input.dtype, input.shape);
  const View rows = with_flat_rows(lowering, input, axes);
  View result = output;
  const bool direct = result.reshape(rows.shape);
  if (!direct) result = lowering.temporary(input.dtype, rows.shape);

  const DType compute = compute_type(input.dtype);
  const double epsilon = compute == DType::F64 ? std::numeric_limits<double>::epsilon()
                                               : std::numeric_limits<float>::epsilon();
  lowering.emit(result, RowsProblem{&kRows<tracer::RmsNorm>,
                                    compute,
                                    result,
                                    {rows, weight.expanded(rows.shape)},
                                    {lowering.real("eps", epsilon)},
                                    {}});
  if (direct) return;
  result.reshape(output.shape);
  emit_conversion(lowering, output, result);
}

}  // namespace

void declare_rows(std::vector<Operator>& registry) {
  const Parameter input = parameter("input").overwritable();
  registry.push_back({"softmax",
                      "exp(input) over its sum along dim, after converting to dtype if given.",
                      {input, parameter("dim", Role::Integer).also_named("axis"),
                       parameter("dtype", Role::DataType).optional(), out()},
                      lower_softmax});
  registry.push_back({"causal_softmax",
                      "Softmax over the last axis of [..., q, k], in which row i sees the columns "
                      "up to i + k - q. The others become 0, whatever x holds there.",
                      {parameter("x").overwritable(), out()},
                      lower_causal_softmax});
  registry.push_back(
      {"rms_norm",
       "input * weight / sqrt(mean(input^2) + eps) over the last axes. eps defaults "
       "to the epsilon of float32, or of float64 for that dtype.",
       {input, parameter("normalized_shape", Role::Integers), parameter("weight").optional(),
        parameter("eps", Role::Real).optional(), out()},
       lower_rms_norm});
}

}  // namespace stridewise
