// The vector kernel of the scatter-add engine.
#pragma once

#include "backends/cpu/kernels/kernels.h"

namespace stridewise::cpu {

// sums += row
template <class T>
using AddKernel = void (*)(T* sums, const Operand& row, int64_t columns);

template <class T>
AddKernel<T> add_kernel(InstructionSet set);

}  // namespace stridewise::cpu
