#include "backends/cpu/steps.h"

namespace stridewise::cpu {

StepPointer make_step(const TopProblem&, const Settings&) { return nullptr; }

}  // namespace stridewise::cpu
