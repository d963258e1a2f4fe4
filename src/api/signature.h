// An operator's signature as Python writes it, for docstrings, type stubs and the reference.
#pragma once

#include <string>

#include "ops/operator.h"

namespace stridewise {

// As "input, other, *, alpha=1, out=None".
std::string python_parameters(const Operator& op, bool annotated);

}  // namespace stridewise
