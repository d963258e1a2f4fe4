// The vocabulary as the tracer sees it. An operator file includes its files of src/ops/formulas in
// this namespace, and then names a formula as tracer::kMap<tracer::Silu>.
#pragma once

#include <limits>
#include <type_traits>

#include "engines/tracer.h"

namespace stridewise::tracer {

#include "engines/math.inc"
// After the functions that it uses.
#include "engines/folds.inc"

}  // namespace stridewise::tracer
