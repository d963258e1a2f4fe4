// Finds the compiled form of a formula.
#pragma once

#include <optional>
#include <string_view>

#include "engines/formula.h"

namespace stridewise::cpu {

// Compiled<F, T>::kKernel, for the F in `List` that `formula` describes and the type of `compute`.
template <class Kernel, template <class, class> class Compiled, class List>
std::optional<Kernel> find_kernel(const Formula& formula, DType compute) {
  std::optional<Kernel> kernel;
  const std::string_view name = formula.info.name;
  for_each_formula(List{}, [&]<class F>(F /*formula*/) {
    if (name != F::kInfo.name) return;
    with_compute_type(compute, [&]<class T>(T /*zero*/) {
      if constexpr (kCompiledFor<F, T>) kernel = Compiled<F, T>::kKernel;
    });
  });
  return kernel;
}

}  // namespace stridewise::cpu
