#include "backends/gpu/steps.h"

namespace stridewise::gpu {

StepPointer make_step(const CompactProblem&, const Settings&, Target&) { return nullptr; }

}  // namespace stridewise::gpu
