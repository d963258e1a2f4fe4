#include "backends/gpu/steps.h"

namespace stridewise::gpu {

StepPointer make_step(const TopProblem&, const Settings&, Target&) { return nullptr; }

}  // namespace stridewise::gpu
