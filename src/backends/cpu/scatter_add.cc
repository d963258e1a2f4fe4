#include "backends/cpu/steps.h"

namespace stridewise::cpu {

StepPointer make_step(const ScatterAddProblem&, const Settings&) { return nullptr; }

}  // namespace stridewise::cpu
