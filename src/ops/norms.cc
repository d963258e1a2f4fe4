// Norms.

#include <limits>

#include "engines/rows.h"
#include "ops/formulas.h"
#include "ops/rules.h"

namespace stridewise::tracer {
#include "ops/formulas/rows/norms.inc"
}  // namespace stridewise::tracer

namespace stridewise {
namespace {

using tracer::kRows;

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

void declare_norms(Registry& registry) {
  const Parameter input = parameter("input").overwritable();
  registry.push_back(
      {"rms_norm",
       "input * weight / sqrt(mean(input^2) + eps) over the last axes. eps defaults "
       "to the epsilon of float32, or of float64 for that dtype.",
       {input, parameter("normalized_shape", Role::Integers), parameter("weight").optional(),
        parameter("eps", Role::Real).optional(), out()},
       lower_rms_norm,
       "input=T[2,3] normalized_shape=(3) weight=T[3]"});
}

}  // namespace stridewise
