// Softmaxes.

#include "engines/rows.h"
#include "ops/formulas.h"
#include "ops/rules.h"

namespace stridewise::tracer {
#include "ops/formulas/rows/softmaxes.inc"
}  // namespace stridewise::tracer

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

}  // namespace

void declare_softmaxes(Registry& registry) {
  const Parameter input = parameter("input").overwritable();
  registry.push_back({"softmax",
                      "exp(input) over its sum along dim, after converting to dtype if given.",
                      {input, parameter("dim", Role::Integer).also_named("axis"),
                       parameter("dtype", Role::DataType).optional(), out()},
                      lower_softmax,
                      "input=T[2,3] dim=-1"});
  registry.push_back({"causal_softmax",
                      "Softmax over the last axis of [..., q, k], in which row i sees the columns "
                      "up to i + k - q. The others become 0, whatever x holds there.",
                      {parameter("x").overwritable(), out()},
                      lower_causal_softmax,
                      "x=T[2,3]"});
}

}  // namespace stridewise
