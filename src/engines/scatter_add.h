#pragma once

namespace stridewise {

struct ScatterAddProblem {};

}  // namespace stridewise
