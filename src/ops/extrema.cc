// Reductions that pick among their elements, or look for one.

#include "ops/reducing.h"

namespace stridewise::tracer {
#include "ops/formulas/reduce/extrema.inc"
}  // namespace stridewise::tracer

namespace stridewise {
namespace {

using tracer::kReduce;

// For reductions that have no value for nothing.
void require_elements(const View& input, const View& output) {
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (input.shape[axis] != 0 || output.shape[axis] == 0) continue;
    fail(ErrorKind::Value, "input: expected at least one element along axis ", axis, ", got shape ",
         input.shape);
  }
}

template <class F>
void lower_extremum(Lowering& lowering) {
  const View input = lowering.tensor("input");
  const View output = reduced_output(lowering, input.shape, input.dtype);
  require_elements(input, output);
  emit_reduction(lowering,
                 {&kReduce<F>, compute_type(F::kInfo.domain, input.dtype), {output}, {input}});
}

template <class F>
void lower_position(Lowering& lowering) {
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
  emit_reduction(lowering, {&kReduce<F>, compute, {output}, {input}});
}

enum class Question { SomeDiffer, NoneDiffer, NoneEqual };

void emit_question(Lowering& lowering, Question question, const View& output, const View& a,
                   const View& b) {
  const View equals = constant(question == Question::NoneEqual ? 1 : 0);
  emit_reduction(lowering, {&kReduce<tracer::SomePair>,
                            wrapping_type(a.dtype),
                            {output},
                            {a, b.expanded(a.shape), equals.expanded(a.shape)},
                            {{.constant = question == Question::SomeDiffer ? 0.0 : 1.0}},
                            /*ends_when_found=*/true});
}

template <Question kQuestion>
void lower_against_zero(Lowering& lowering) {
  const View input = lowering.tensor("input");
  const DType dtype = input.dtype == DType::U8 ? DType::U8 : DType::Bool;
  emit_question(lowering, kQuestion, reduced_output(lowering, input.shape, dtype), input,
                constant(0));
}

void lower_equal(Lowering& lowering) {
  const View input = lowering.tensor("input");
  const View other = lowering.tensor("other");
  require_same_dtype("other", other.dtype, "input", input.dtype);
  const View output = total_output(lowering, input.shape, DType::Bool);
  if (input.shape != other.shape) {
    return emit_conversion(lowering, output, constant(0).expanded(output.shape));
  }
  emit_question(lowering, Question::NoneDiffer, output, input, other);
}

}  // namespace

void declare_extrema(Registry& registry) {
  const auto over_axes = [](bool noop) {
    return std::vector{parameter("input"), axes_parameter(), keepdim_parameter(),
                       noop_parameter(noop), out()};
  };
  const std::vector along_axis = {parameter("input"), axes_parameter(Role::Integer),
                                  keepdim_parameter(), out()};
  const char* example = "input=T[2,3] dim=1";
  registry.push_back({"amax",
                      "The largest element over the axes dim, or over all; NaN if there is one.",
                      over_axes(false), lower_extremum<tracer::Amax>, example});
  registry.push_back({"amin",
                      "The smallest element over the axes dim, or over all; NaN if there is one.",
                      over_axes(false), lower_extremum<tracer::Amin>, example});
  registry.push_back({"argmax",
                      "The int64 index of the first NaN, or else of the first largest element, "
                      "along dim or in the flattened input.",
                      along_axis, lower_position<tracer::Argmax>, example});
  registry.push_back({"argmin",
                      "The int64 index of the first NaN, or else of the first smallest element, "
                      "along dim or in the flattened input.",
                      along_axis, lower_position<tracer::Argmin>, example});
  registry.push_back({"all",
                      "Whether no element is zero, over the axes dim or over all. The result is "
                      "bool, but uint8 for uint8.",
                      over_axes(true), lower_against_zero<Question::NoneEqual>, example});
  registry.push_back({"any",
                      "Whether some element is not zero, over the axes dim or over all. The result "
                      "is bool, but uint8 for uint8.",
                      over_axes(true), lower_against_zero<Question::SomeDiffer>, example});
  registry.push_back({"equal",
                      "Whether the shapes are the same and every pair of elements is equal; NaN "
                      "equals nothing. A bool tensor of rank 0, which Python turns into a bool "
                      "unless out is given.",
                      {parameter("input"), parameter("other"), out()},
                      lower_equal,
                      "input=T[2,3] other=T[2,3]",
                      false,
                      "input, other, *, out=None"});
}

}  // namespace stridewise
