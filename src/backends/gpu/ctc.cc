#include "backends/gpu/steps.h"

namespace stridewise::gpu {

StepPointer make_step(const CtcProblem&, const Settings&, Target&) { return nullptr; }

}  // namespace stridewise::gpu
