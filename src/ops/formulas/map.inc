// Every formula of the map engine.

#include "ops/formulas/activations.inc"
#include "ops/formulas/arithmetic.inc"

using MapFormulas = FormulaList<ArithmeticFormulas, ActivationFormulas>;
