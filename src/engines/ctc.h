#pragma once

namespace stridewise {

struct CtcProblem {};

}  // namespace stridewise
