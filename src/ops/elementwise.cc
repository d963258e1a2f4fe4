// Element-wise operators.

#include <span>
#include <sstream>

#include "engines/elements.h"
#include "ops/formulas.h"
#include "ops/rules.h"

namespace stridewise {
namespace {

using tracer::kMap;
using Names = std::span<const std::string>;

const std::string kBinaryNames[] = {"input", "other"};

Parameter operand(std::string name) {
  return parameter(std::move(name), Role::Operand).overwritable();
}

// Tensors share one dtype. As in PyTorch, a number changes it only by being of a higher kind.
DType common_dtype(const Lowering& lowering, Names names) {
  const std::string* model = nullptr;
  DType tensors = DType::Bool;
  DType numbers = DType::Bool;
  for (const std::string& name : names) {
    const Argument& argument = lowering.argument(name);
    if (argument.kind == Argument::Kind::Number) {
      numbers = std::max(numbers, argument.layout.dtype);
    } else if (model == nullptr) {
      model = &name;
      tensors = argument.layout.dtype;
    } else {
      require_same_dtype(name, argument.layout.dtype, *model, tensors);
    }
  }
  if (is_float(numbers) && !is_float(tensors)) return DType::F32;
  return tensors == DType::Bool ? numbers : tensors;
}

// Broadcasts the operands and declares the output, in the memory order of the first full operand.
MapProblem map_problem(Lowering& lowering, const Formula& formula, Names names, DType dtype) {
  MapProblem problem{&formula, compute_type(formula.info.domain, dtype), {}, {}};
  problem.inputs.reserve(names.size() + 1);
  Dims shape;
  for (const std::string& name : names) {
    problem.inputs.push_back(lowering.operand(name, problem.compute));
    broadcast(shape, name, problem.inputs.back().shape);
  }
  const auto full = std::find_if(problem.inputs.begin(), problem.inputs.end(),
                                 [&](const View& input) { return input.shape == shape; });
  problem.outputs.push_back(lowering.output(
      full == problem.inputs.end() ? dense_layout(dtype, shape) : dense_layout_like(dtype, *full)));
  for (View& input : problem.inputs) input.expand(shape);
  return problem;
}

void emit(Lowering& lowering, const MapProblem& problem) {
  lowering.emit(problem.outputs[0], problem);
}

void lower_plain(Lowering& lowering, const Formula& formula, Names names) {
  const DType dtype = common_dtype(lowering, names);
  if (formula.info.domain == Domain::Floats) require_float(names[0], dtype);
  if (formula.info.domain == Domain::Integers) require_integer(names[0], dtype);
  emit(lowering, map_problem(lowering, formula, names, dtype));
}

Operator plain_operator(const Formula& formula) {
  Operator op{formula.info.name, formula.info.doc, {}, {}, formula.info.inplace_keyword};
  std::vector<std::string> names;
  std::istringstream words(formula.info.operands);
  for (std::string name; words >> name;) {
    names.push_back(name);
    op.parameters.push_back(operand(name));
  }
  op.parameters.push_back(out());
  op.lower = [&formula, names](Lowering& lowering) { lower_plain(lowering, formula, names); };
  return op;
}

void lower_scaled_sum(Lowering& lowering, const Formula& formula) {
  const DType dtype = common_dtype(lowering, kBinaryNames);
  MapProblem problem = map_problem(lowering, formula, kBinaryNames, dtype);
  problem.inputs.push_back(
      lowering.operand("alpha", problem.compute).expanded(problem.outputs[0].shape));
  if (!is_float(dtype)) {
    lowering.check_each_run([slot = lowering.slot("alpha"), dtype](const Bindings& bindings) {
      const Number& alpha = bindings.numbers[slot];
      if (dtype == DType::Bool && alpha.real != 0 && alpha.real != 1) {
        fail(ErrorKind::Value, "alpha: expected 0 or 1 for bool operands, got ", alpha.real);
      }
      if (alpha.kind != Number::Kind::Real) return;
      fail(ErrorKind::Type, "alpha: expected an integer for ", dtype, " operands, got the real ",
           "number ", alpha.real);
    });
  }
  emit(lowering, problem);
}

void lower_add(Lowering& lowering) { lower_scaled_sum(lowering, kMap<tracer::Add>); }

void lower_sub(Lowering& lowering) {
  for (const std::string& name : kBinaryNames) {
    if (lowering.argument(name).layout.dtype != DType::Bool) continue;
    fail(ErrorKind::Type, name, ": expected a numeric dtype, got bool; convert with sw.cast");
  }
  lower_scaled_sum(lowering, kMap<tracer::Sub>);
}

void lower_div(Lowering& lowering) {
  DType dtype = common_dtype(lowering, kBinaryNames);
  const Formula* formula = &kMap<tracer::Div>;
  if (!lowering.has("rounding_mode")) {
    if (!is_float(dtype)) dtype = DType::F32;
  } else if (dtype == DType::Bool) {
    fail(ErrorKind::Type, "input: expected a numeric dtype with rounding_mode, got bool");
  } else if (lowering.integer("rounding_mode") == 1) {
    formula = &kMap<tracer::DivFloor>;
  } else if (is_float(dtype)) {
    formula = &kMap<tracer::DivTrunc>;
  }
  MapProblem problem = map_problem(lowering, *formula, kBinaryNames, dtype);
  if (!is_float(dtype)) {
    problem.divisor = 1;
    problem.divisor_name = "other";
  }
  emit(lowering, problem);
}

void lower_gelu(Lowering& lowering) {
  const bool exact = lowering.integer("approximate") == 0;
  lower_plain(lowering, exact ? kMap<tracer::Gelu> : kMap<tracer::GeluTanh>, {kBinaryNames, 1});
}

void lower_cast(Lowering& lowering) {
  const View x = lowering.tensor("x");
  emit_conversion(lowering, lowering.output(dense_layout_like(lowering.dtype("dtype", x.dtype), x)),
                  x);
}

void lower_rearrange(Lowering& lowering) {
  const View source = lowering.tensor("src");
  emit_conversion(lowering, lowering.output(source.dtype, source.shape), source);
}

}  // namespace

void declare_elementwise(std::vector<Operator>& registry) {
  for_each_formula(tracer::MapFormulas{}, [&]<class F>(F /*formula*/) {
    if constexpr (F::kInfo.operands != nullptr) registry.push_back(plain_operator(kMap<F>));
  });
  const Parameter alpha = parameter("alpha", Role::Real).by_default(1).keyword();
  registry.push_back({"add",
                      "input + alpha * other.",
                      {operand("input"), operand("other"), alpha, out()},
                      lower_add});
  registry.push_back({"sub",
                      "input - alpha * other.",
                      {operand("input"), operand("other"), alpha, out()},
                      lower_sub});
  registry.push_back(
      {"div",
       "input / other. Integers give float32, unless rounding_mode rounds the quotient toward zero "
       "or downward; then a divisor of 0 is an error.",
       {operand("input"), operand("other"),
        parameter("rounding_mode", Role::Choice).one_of({"trunc", "floor"}).optional().keyword(),
        out()},
       lower_div});
  registry.push_back(
      {"gelu",
       "input times the normal distribution function of input, or its approximation by tanh.",
       {operand("input"),
        parameter("approximate", Role::Choice).one_of({"none", "tanh"}).by_default(0), out()},
       lower_gelu});
  registry.push_back({"cast",
                      "x as another dtype: to nearest even in one rounding, or toward zero when "
                      "the dtype is an integer.",
                      {parameter("x").overwritable(), parameter("dtype", Role::DataType), out()},
                      lower_cast});
  registry.push_back(
      {"rearrange",
       "A bit-exact copy of src in the layout of out, which is contiguous by default.",
       {parameter("src").overwritable(), parameter("out", Role::Output).optional()},
       lower_rearrange});
}

}  // namespace stridewise
