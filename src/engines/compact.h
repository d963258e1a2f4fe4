#pragma once

namespace stridewise {

struct CompactProblem {};

}  // namespace stridewise
