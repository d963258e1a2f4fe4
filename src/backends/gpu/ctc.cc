// The CTC engine on a GPU.

#include "engines/ctc.h"

#include "backends/gpu/launch_builder.h"
#include "backends/gpu/launches.h"
#include "engines/tracer.h"

namespace stridewise::tracer {
#include "engines/math.inc"
// It builds on math.inc.
#include "engines/ctc.inc"
}  // namespace stridewise::tracer

namespace stridewise::gpu {
namespace {

using Task = CtcProblem::Task;

// The functions of ctc.inc, on arrays in which an exponent follows its mantissa.
template <class T>
std::string print_arithmetic() {
  using V = tracer::Traced<T>;
  using Wide = tracer::Wide<V>;
  const auto x = [](int index) { return tracer::leaf<T>(Primitive::Input, index); };
  const auto wide = [&](int index) { return Wide{x(index), x(index + 1)}; };
  const auto print = [](const char* name, const auto&... results) {
    return print_function(name, tracer::linearise({results.term...}));
  };
  const Wide exponential = wide_exp(x(0));
  const Wide emitted = emit(wide(0), wide_exp(x(2)));
  const auto [blank, label] = inflow(tracer::StatePair<V>{wide(0), wide(2)}, wide(4), x(6));
  return print("wide_exp", exponential.mantissa, exponential.exponent) +
         print("narrow_exp", narrowed(exponential)) + print("wide_log", wide_log(wide(0))) +
         print("emit", emitted.mantissa, emitted.exponent) +
         print("inflow", blank.mantissa, blank.exponent, label.mantissa, label.exponent) +
         print("share_of_paths", share_of_paths(wide(0), wide(2), wide(4)));
}

// A tensor whose last axis has p.name_step, and whose others have p.name_frame and p.name_sample.
void add_tensor(LaunchBuilder& builder, const std::string& name, const View& view, bool written,
                int frame_axis = 0) {
  Access access{.step_bytes = view.strides_bytes[-1]};
  if (view.rank() == 3) {
    access.stride_bits = view.strides_bytes[0] | view.strides_bytes[1];
    builder.number(name + "_frame", view.strides_bytes[frame_axis]);
    builder.number(name + "_sample", view.strides_bytes[1 - frame_axis]);
  }
  written ? builder.output(name, operand_of(view), access)
          : builder.input(name, operand_of(view), access);
}

LaunchBuilder begin(const CtcProblem& problem, Target& target, bool sweeps) {
  const bool clears = problem.task == Task::ClearPadding;
  LaunchBuilder builder(target, "ctc", clears ? DType::F32 : problem.compute,
                        sweeps ? kThreads : kThreads / 2);
  builder.define("CLEARS", clears);
  builder.define("SWEEPS", sweeps);
  builder.buffer("labels", operand_of(problem.labels));
  builder.buffer("label_counts", operand_of(problem.label_counts));
  builder.number("width", problem.labels.shape[-1]);
  if (clears) return builder;
  builder.buffer("frame_counts", operand_of(problem.frame_counts));
  add_tensor(builder, "log_probs", problem.log_probs, false);
  builder.number("frames", problem.log_probs.shape[0]);
  builder.number("samples", problem.log_probs.shape[1]);
  builder.number("classes", problem.log_probs.shape[2]);
  builder.number("pairs", problem.labels.count() + problem.log_probs.shape[1]);
  builder.number("blank", problem.blank);
  builder.formula(
      "", problem.compute == DType::F64 ? print_arithmetic<double> : print_arithmetic<float>);
  return builder;
}

}  // namespace

StepPointer make_step(const CtcProblem& problem, const Settings& /*settings*/, Target& target) {
  auto step = std::make_unique<Launches>();
  const int64_t frames = problem.log_probs.shape[0];
  const int64_t samples = problem.log_probs.shape[1];
  if (problem.task == Task::ClearPadding) {
    step->summary = "ctc: clears the padding of the labels";
    step->sequence.push_back({begin(problem, target, false).finish(samples)});
    return step;
  }
  const bool gradient = problem.task == Task::Gradient;
  step->summary = text("ctc ", gradient ? "gradient" : "loss", " in ", problem.compute,
                       ", of up to ", problem.most_labels, " labels");
  const auto take = [&](DType dtype, int64_t count) {
    return take_scratch(step->kernel_scratch_bytes, dtype, count);
  };
  const Operand states =
      take(problem.compute, 4 * (problem.labels.count() + samples) * (gradient ? frames + 2 : 2));

  LaunchBuilder sweep = begin(problem, target, true);
  sweep.define("GRADIENT", gradient);
  sweep.define("HAS_LOG_ALPHA", problem.log_alpha.has_value());
  sweep.buffer("states", states);
  sweep.number("padded", problem.is_padded() ? 1 : 0);
  sweep.number("zero_infinity", problem.zero_infinity ? 1 : 0);
  sweep.number("averages", problem.averages ? 1 : 0);
  if (problem.log_alpha) {
    add_tensor(sweep, "log_alpha", *problem.log_alpha, !gradient, 1);
    sweep.number("log_alpha_width", problem.log_alpha->shape[2]);
  }
  if (!gradient) {
    add_tensor(sweep, "output", problem.output, true);
    step->sequence.push_back({sweep.finish(samples)});
    return step;
  }
  add_tensor(sweep, "grad", problem.grad, false);
  if (problem.log_alpha) add_tensor(sweep, "loss", problem.loss, false);

  LaunchBuilder rows = begin(problem, target, false);
  rows.buffer("states", states);
  add_tensor(rows, "output", problem.output, true);
  const auto share = [&](const char* name, const Operand& operand) {
    sweep.buffer(name, operand);
    rows.buffer(name, operand);
  };
  share("chains", take(DType::I64, problem.labels.count()));
  share("starts", take(DType::I64, samples));
  share("factors", take(problem.compute, samples));
  step->sequence.push_back({sweep.finish(samples)});
  step->sequence.push_back({rows.finish(frames * samples)});
  return step;
}

}  // namespace stridewise::gpu
