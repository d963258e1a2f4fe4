// Reads from a reduce formula's signatures what it takes. engines/reduce.h gives the form.
#pragma once

#include "engines/formula.h"

namespace stridewise {

template <class F, class V>
inline constexpr bool kHasLift = requires {
  &F::template lift<V>;
};

// The inputs, and the position if the formula takes it.
template <class F, class V>
constexpr int lift_parameters() {
  if constexpr (kHasLift<F, V>) {
    return Arity<decltype(&F::template lift<V>)>::kInputs;
  } else {
    static_assert(F::kPlanes == 1, "only one input can be a state as it is");
    return 1;
  }
}

template <class F, class V>
inline constexpr int kFinishScalars = Arity<decltype(&F::template finish<V>)>::kInputs - 1;

}  // namespace stridewise
