// A row formula as the statements of kernels/rows.kernel.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "engines/expression.h"

namespace stridewise::gpu {

// The RowSum and RowMax nodes, in order.
std::vector<int> folds_of(const Expression& expression);

// `numbers` marks the inputs that are one number. Without `phase`, the whole formula. With it, one
// fold, whose partial result goes to `partial`, or after those the writing; earlier folds are then
// read from `fold0`, `fold1` and so on.
std::string print_row_formula(const Expression& expression, const std::vector<bool>& numbers,
                              std::optional<int> phase);

}  // namespace stridewise::gpu
