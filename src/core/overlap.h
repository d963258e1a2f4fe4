// Whether tensors share bytes.
//
// The exact question is a bounded integer equation, which is NP-hard. Layouts made by slicing and
// permuting are decided in a few steps; any that exhausts the search counts as overlapping.
#pragma once

#include <cstdint>

#include "core/layout.h"

namespace stridewise {

// `distance_bytes` is the address of b's first element minus that of a's.
bool may_overlap(const Layout& a, const Layout& b, int64_t distance_bytes);

bool may_overlap_itself(const Layout& layout);

}  // namespace stridewise
