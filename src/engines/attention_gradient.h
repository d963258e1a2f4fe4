#pragma once

namespace stridewise {

struct AttentionGradientProblem {};

}  // namespace stridewise
