#pragma once

namespace stridewise {

struct TopProblem {};

}  // namespace stridewise
