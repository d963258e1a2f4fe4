// Operators that take or make indices.

#include <cmath>

#include "engines/check.h"
#include "engines/gather.h"
#include "engines/select.h"
#include "ops/rules.h"

namespace stridewise {
namespace {

void lower_embedding(Lowering& lowering) {
  const View indices = lowering.tensor("input");
  const View weight = lowering.tensor("weight", 2, 2);
  require_integer("input", indices.dtype);
  if (lowering.has("max_norm")) {
    fail(ErrorKind::Value, "max_norm: expected None, because weight is never written to");
  }
  for (const char* name : {"scale_grad_by_freq", "sparse"}) {
    if (lowering.integer(name) == 0) continue;
    fail(ErrorKind::Value, name, ": expected False, because such gradients are not supported");
  }
  if (lowering.has("padding_idx")) {
    const int64_t index = lowering.integer("padding_idx");
    if (index < -weight.shape[0] || index >= weight.shape[0]) {
      fail(ErrorKind::Index, "padding_idx: expected one of the ", weight.shape[0],
           " rows of weight, got ", index);
    }
  }
  const View output = lowering.output(weight.dtype, indices.shape + weight.shape.last(1));
  lowering.require(indices_below(indices, "input", weight.shape[0]));
  lowering.emit(output, gathering_rows(output, weight, indices));
}

void lower_sample(Lowering& lowering) {
  SelectProblem problem;
  problem.logits = lowering.tensor("logits", 1);
  require_float("logits", problem.logits.dtype);
  if (problem.logits.shape[-1] == 0) {
    fail(ErrorKind::Value, "logits: expected at least one in each row, got shape ",
         problem.logits.shape);
  }
  const Dims rows = problem.logits.shape.first(problem.logits.rank() - 1);
  const View uniform = lowering.operand("uniform", DType::F64);
  require_float("uniform", uniform.dtype);
  problem.compute = compute_type(problem.logits.dtype);
  problem.uniform = expand_to("uniform", uniform, rows, "the rows of logits");
  problem.output = lowering.output(DType::I64, rows);
  problem.temperature = lowering.real("temperature");
  problem.top_k = lowering.count("top_k");
  problem.top_p = lowering.real("top_p");
  lowering.check_each_run([t = problem.temperature.slot, k = problem.top_k.slot,
                           p = problem.top_p.slot](const Bindings& bindings) {
    const double temperature = bindings.numbers[t].real;
    const int64_t top_k = bindings.numbers[k].integer;
    const double top_p = bindings.numbers[p].real;
    if (temperature < 0 || !std::isfinite(temperature)) {
      fail(ErrorKind::Value, "temperature: expected a finite number of 0 or more, got ",
           temperature);
    }
    if (top_k < 0) fail(ErrorKind::Value, "top_k: expected 0 (no limit) or more, got ", top_k);
    if (top_p < 0 || top_p > 1 || std::isnan(top_p)) {
      fail(ErrorKind::Value, "top_p: expected a number from 0 to 1, got ", top_p);
    }
  });
  lowering.require(unit_interval(problem.uniform, "uniform"));
  lowering.emit(problem.output, problem);
}

}  // namespace

void declare_indexing(Registry& registry) {
  registry.push_back(
      {"embedding",
       "The rows of weight at the indices in input. An index out of range is an error. max_norm, "
       "scale_grad_by_freq and sparse are refused.",
       {parameter("input"), parameter("weight"), parameter("padding_idx", Role::Integer).optional(),
        parameter("max_norm", Role::Real).optional(),
        parameter("norm_type", Role::Real).by_default(2.0), flag("scale_grad_by_freq"),
        flag("sparse"), out()},
       lower_embedding,
       "input=int64{2,0} weight=T[4,3]"});
  registry.push_back(
      {"sample",
       "One int64 index for each row of logits, drawn by one number in [0, 1) for each row. In "
       "order of falling logit, top_k keeps the first k (0 keeps all), top_p the fewest of those "
       "that hold this share of their probability, and uniform picks along their running sum. "
       "Temperature 0, or a row whose largest logit is not finite, gives the argmax.",
       {parameter("logits"), parameter("uniform", Role::Operand),
        parameter("temperature", Role::Real).by_default(1),
        parameter("top_k", Role::Count).by_default(0), parameter("top_p", Role::Real).by_default(1),
        out()},
       lower_sample,
       "logits=T[2,5] uniform=0.3 top_k=3"});
}

}  // namespace stridewise
