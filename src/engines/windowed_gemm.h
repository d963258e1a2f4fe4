#pragma once

namespace stridewise {

struct WindowedGemmProblem {};

}  // namespace stridewise
