// The CPU's second way with windows. windowed_gemm.cc has the general one, and chooses.
#pragma once

#include "backends/cpu/steps.h"
#include "engines/windowed_gemm.h"

namespace stridewise::cpu {

// For groups of one row and one channel that are adjacent in memory. Null for other problems.
StepPointer make_lanewise_step(const WindowedGemmProblem& problem, const WindowLoop& loop,
                               const Settings& settings);

}  // namespace stridewise::cpu
