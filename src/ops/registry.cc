// The list of all operators.

#include <algorithm>

#include "core/error.h"
#include "ops/operator.h"

namespace stridewise {

// Each is in the file of its name.
void declare_activations(Registry& registry);
void declare_arithmetic(Registry& registry);
void declare_attention(Registry& registry);
void declare_choices(Registry& registry);
void declare_classification(Registry& registry);
void declare_comparisons(Registry& registry);
void declare_conversions(Registry& registry);
void declare_convolution(Registry& registry);
void declare_ctc(Registry& registry);
void declare_extrema(Registry& registry);
void declare_functions(Registry& registry);
void declare_indexing(Registry& registry);
void declare_linear_cross_entropy(Registry& registry);
void declare_norms(Registry& registry);
void declare_optimizers(Registry& registry);
void declare_pointwise_losses(Registry& registry);
void declare_products(Registry& registry);
void declare_quantization(Registry& registry);
void declare_rope(Registry& registry);
void declare_routing(Registry& registry);
void declare_selection(Registry& registry);
void declare_serving(Registry& registry);
void declare_softmaxes(Registry& registry);
void declare_statistics(Registry& registry);
void declare_sums(Registry& registry);

namespace {

constexpr void (*kFamilies[])(Registry&) = {
    declare_activations,           //
    declare_arithmetic,            //
    declare_attention,             //
    declare_choices,               //
    declare_classification,        //
    declare_comparisons,           //
    declare_conversions,           //
    declare_convolution,           //
    declare_ctc,                   //
    declare_extrema,               //
    declare_functions,             //
    declare_indexing,              //
    declare_linear_cross_entropy,  //
    declare_norms,                 //
    declare_optimizers,            //
    declare_pointwise_losses,      //
    declare_products,              //
    declare_quantization,          //
    declare_rope,                  //
    declare_routing,               //
    declare_selection,             //
    declare_serving,               //
    declare_softmaxes,             //
    declare_statistics,            //
    declare_sums,                  //
};

}  // namespace

const Registry& operators() {
  // Never destroyed: other threads may still be calling while the process exits.
  static const Registry* const kRegistry = [] {
    auto* registry = new Registry;
    for (const auto declare : kFamilies) declare(*registry);
    std::sort(registry->begin(), registry->end(),
              [](const Operator& a, const Operator& b) { return a.name < b.name; });
    return registry;
  }();
  return *kRegistry;
}

const Operator& operator_named(std::string_view name) {
  const Registry& all = operators();
  const auto found =
      std::lower_bound(all.begin(), all.end(), name,
                       [](const Operator& op, std::string_view key) { return op.name < key; });
  if (found == all.end() || found->name != name) {
    fail(ErrorKind::Value, "there is no operator named '", name, "'");
  }
  return *found;
}

}  // namespace stridewise
