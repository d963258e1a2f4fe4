// The formulas as the tracer sees them. Operators name them as tracer::kMap<tracer::Silu>.
#pragma once

#include <limits>
#include <type_traits>

#include "engines/tracer.h"

namespace stridewise::tracer {

#include "engines/math.inc"
#include "ops/formulas/map.inc"
#include "ops/formulas/reduce.inc"
#include "ops/formulas/rows.inc"

}  // namespace stridewise::tracer
