// Copies between dtypes and layouts.

#include "ops/rules.h"

namespace stridewise {
namespace {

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

void declare_conversions(Registry& registry) {
  registry.push_back({"cast",
                      "x as another dtype: to nearest even in one rounding, or toward zero when "
                      "the dtype is an integer.",
                      {parameter("x").overwritable(), parameter("dtype", Role::DataType), out()},
                      lower_cast,
                      "x=T[2,3] dtype=float16"});
  registry.push_back(
      {"rearrange",
       "A bit-exact copy of src in the layout of out, which is contiguous by default.",
       {parameter("src").overwritable(), parameter("out", Role::Output).optional()},
       lower_rearrange,
       "src=T[2,3]"});
}

}  // namespace stridewise
