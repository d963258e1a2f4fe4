// Activation functions.

#include "ops/mapping.h"

namespace stridewise::tracer {
#include "ops/formulas/map/activations.inc"
}  // namespace stridewise::tracer

namespace stridewise {
namespace {

using tracer::kMap;

const std::string kInput[] = {"input"};

void lower_gelu(Lowering& lowering) {
  const bool exact = lowering.integer("approximate") == 0;
  lower_plain(lowering, exact ? kMap<tracer::Gelu> : kMap<tracer::GeluTanh>, kInput);
}

}  // namespace

void declare_activations(Registry& registry) {
  declare_plain<tracer::ActivationsMap>(registry);
  registry.push_back(
      {"gelu",
       "input times the normal distribution function of input, or its approximation by tanh.",
       {operand("input"),
        parameter("approximate", Role::Choice).one_of({"none", "tanh"}).by_default(0), out()},
       lower_gelu,
       "input=T[2,3] approximate=tanh"});
}

}  // namespace stridewise
