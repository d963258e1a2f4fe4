// The kernel of stochastic rounding.
#pragma once

#include <cstdint>

#include "backends/cpu/machine.h"

namespace stridewise::cpu {

// Leaves f32 values that are bf16 values too. Element i has the position `first + i * step`;
// engines/dither.kernel defines the noise.
using DitherKernel = void (*)(float* values, int64_t count, uint64_t key, int output,
                              uint32_t first, uint32_t step);

DitherKernel dither_kernel(InstructionSet set);

}  // namespace stridewise::cpu
