// What the rules for quantised tensors share with those for products.
#pragma once

#include <string>
#include <string_view>

#include "engines/quantized.h"
#include "ops/lowering.h"

namespace stridewise {

// A parameter that names one of GGUF's formats of blocks, and what it was given.
Parameter block_format_parameter(std::string name);
WeightFormat block_format(const Lowering& lowering, std::string_view name);

// The weights in each row of `blocks`. Refuses anything but bytes that make whole blocks.
int64_t weights_in_row(std::string_view name, const View& blocks, WeightFormat format);

// `bytes`, or a copy if those along its last axis are not adjacent.
View with_adjacent_bytes(Lowering& lowering, const View& bytes);

}  // namespace stridewise
