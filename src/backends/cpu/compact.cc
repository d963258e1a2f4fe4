#include "backends/cpu/steps.h"

namespace stridewise::cpu {

StepPointer make_step(const CompactProblem&, const Settings&) { return nullptr; }

}  // namespace stridewise::cpu
