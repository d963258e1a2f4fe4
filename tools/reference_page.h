// docs/operators.md.
#pragma once

#include <ostream>

namespace stridewise {

// Throws if an operator's example is valid in no dtype.
void write_reference(std::ostream& stream);

}  // namespace stridewise
