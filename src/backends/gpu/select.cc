// The select engine on a GPU.

#include "engines/select.h"

#include <cmath>
#include <limits>

#include "backends/gpu/launch_builder.h"
#include "backends/gpu/launches.h"

namespace stridewise::gpu {
namespace {

// A row this long gets the largest block.
constexpr int64_t kLongRow = 8192;
// Each logit of the rows in flight takes 8 bytes of scratch, so many rows take several launches.
constexpr int64_t kListedLogits = 4 << 20;

double in_64_bits(double fraction) { return std::ldexp(fraction, 64); }

// 1 / temperature, kept normal in T; 0 asks for the argmax.
template <class T>
double coldness(double temperature) {
  using Limits = std::numeric_limits<T>;
  return temperature == 0 ? 0 : std::clamp<double>(1 / temperature, Limits::min(), Limits::max());
}

}  // namespace

StepPointer make_step(const SelectProblem& problem, const Settings& /*settings*/, Target& target) {
  const Limits& limits = target.device.limits();
  const View& logits = problem.logits;
  const int64_t length = logits.shape[-1];
  if (length >= std::numeric_limits<uint32_t>::max()) {
    fail(ErrorKind::Value, "expected rows of under 2^32 - 1 logits on ", target.device.name(),
         ", got ", length);
  }
  const Nest nest = plan_loop(problem);
  const int64_t rows_at_once =
      std::min(nest.count(), std::max<int64_t>(limits.units, kListedLogits / length));
  auto step = std::make_unique<Launches>();
  step->summary =
      text("select from rows of ", length, " in ", problem.compute, "\n  merged axes ", nest);

  LaunchBuilder builder(target, "select", problem.compute,
                        length < kLongRow ? kThreads : std::min(limits.block_threads, 1024));
  const int run = run_of(logits.dtype);
  builder.settle_for_resident_blocks(1);
  builder.define("RUN", run);
  builder.output("output", operand_of(problem.output), {.stride_bits = stride_bits(nest, 0)});
  builder.input("logits", operand_of(logits),
                {run, length > 1 ? logits.strides_bytes[-1] : 0, stride_bits(nest, 1), length});
  if (is_number(problem.uniform.place)) {
    builder.scalar("uniform", DType::U64, problem.uniform.place, in_64_bits);
    builder.define("FRACTION", "p.uniform");
  } else {
    builder.input("uniform", operand_of(problem.uniform), {.stride_bits = stride_bits(nest, 2)},
                  type_name(compute_type(problem.uniform.dtype)));
    builder.define("FRACTION", "(u64)(READ(uniform, at[UNIFORM]) * 18446744073709551616.0f)");
  }
  builder.buffer("lists",
                 take_scratch(step->kernel_scratch_bytes, DType::U32, 2 * length * rows_at_once));
  builder.scalar("coldness", problem.compute, problem.temperature,
                 problem.compute == DType::F64 ? coldness<double> : coldness<float>);
  builder.scalar("top_k", DType::I64, problem.top_k);
  builder.scalar("top_p", DType::U64, problem.top_p, in_64_bits);
  builder.nest("nest", nest);
  builder.number("length", length);
  builder.number("caps", problem.rule == SelectProblem::Rule::Cap ? 1 : 0);
  // A weight is at most 1, so a row's sum stays below 2^63.
  builder.number("weight_bits",
                 62 - static_cast<int>(std::bit_width(static_cast<uint64_t>(length))));
  builder.formula("", [compute = problem.compute] { return print_exponential(compute); });
  step->sequence.push_back({builder.finish(nest.count(), rows_at_once)});
  return step;
}

}  // namespace stridewise::gpu
