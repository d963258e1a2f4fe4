// Variances, and the logarithm of a sum of exponentials.

#include "ops/reducing.h"

namespace stridewise::tracer {
#include "ops/formulas/reduce/statistics.inc"
}  // namespace stridewise::tracer

namespace stridewise {
namespace {

using tracer::kReduce;

void lower_logsumexp(Lowering& lowering) {
  const View input = lowering.tensor("input");
  const DType dtype = is_float(input.dtype) ? input.dtype : DType::F32;
  emit_reduction(lowering, {&kReduce<tracer::LogSumExp>,
                            compute_type(dtype),
                            {reduced_output(lowering, input.shape, dtype)},
                            {input}});
}

Place correction_of(const Lowering& lowering) {
  if (!lowering.has("unbiased")) return lowering.real("correction", 1);
  if (lowering.has("correction")) {
    fail(ErrorKind::Type, "correction: expected none, since unbiased is given");
  }
  return {.constant = static_cast<double>(lowering.integer("unbiased"))};
}

// `results` are the spread, and the mean if that is wanted.
Operator spread_operator(const char* name, const std::string& doc, bool root,
                         const std::vector<Parameter>& results) {
  std::vector parameters = {parameter("input"),
                            axes_parameter(),
                            parameter("unbiased", Role::Flag).optional(),
                            keepdim_parameter(),
                            parameter("correction", Role::Real).optional().keyword(),
                            noop_parameter()};
  parameters.insert(parameters.end(), results.begin(), results.end());
  const auto lower = [root, results](Lowering& lowering) {
    const View input = lowering.tensor("input");
    require_float("input", input.dtype);
    ReduceProblem problem{&kReduce<tracer::Moments>, compute_type(input.dtype), {}, {input}};
    for (const Parameter& output : results) {
      problem.outputs.push_back(reduced_output(lowering, input.shape, input.dtype, output.name));
    }
    problem.scalars = {folded_count(problem.outputs[0], input),
                       correction_of(lowering),
                       {.constant = root ? 1.0 : 0.0}};
    emit_reduction(lowering, problem);
  };
  return {name,
          doc,
          parameters,
          lower,
          "input=T[2,3] dim=1 correction=0",
          false,
          "input, dim=None, unbiased=None, keepdim=False, *, correction=None, "
          "noop_with_empty_axes=False, out=None"};
}

}  // namespace

void declare_statistics(Registry& registry) {
  registry.push_back(
      {"logsumexp",
       "log(sum(exp(input))) over the axes dim, or over all, without overflow. Integers and bool "
       "give float32.",
       {parameter("input"), axes_parameter(), keepdim_parameter(), noop_parameter(), out()},
       lower_logsumexp,
       "input=T[2,3] dim=1"});
  registry.push_back(spread_operator(
      "var",
      "sum((input - mean)^2) / max(n - correction, 0) over the n elements of the axes dim, or of "
      "all. The correction is 1 unless given; unbiased=False makes it 0, as does False for dim.",
      false, {out()}));
  registry.push_back(spread_operator("std", "The square root of var.", true, {out()}));
  registry.push_back(spread_operator("var_mean", "var and mean, in one pass.", false,
                                     {result("var"), result("mean")}));
  registry.push_back(spread_operator("std_mean", "std and mean, in one pass.", true,
                                     {result("std"), result("mean")}));
}

}  // namespace stridewise
