// Asks each family of formulas for a kernel. The build lists the families.

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/reduce.h"
#include "core/error.h"

namespace stridewise::cpu {

#define SW_DECLARE(Kernel, family) \
  std::optional<Kernel> kernel_in_##family(InstructionSet, const Formula&, DType);
#define SW_ASK(Kernel, family) \
  if (const auto kernel = kernel_in_##family(set, formula, compute)) return *kernel;
#define SW_LOOK_UP(Kernel, function, families)                                                     \
  families(SW_DECLARE, Kernel) Kernel function(InstructionSet set, const Formula& formula,         \
                                               DType compute) {                                    \
    families(SW_ASK, Kernel)                                                                       \
        fail(ErrorKind::Type, "cpu: there is no kernel for ", formula.info.name, " in ", compute); \
  }

#include "formula_families.h"

SW_LOOK_UP(MapKernel, map_kernel, SW_MAP_FAMILIES)
SW_LOOK_UP(ReduceKernels, reduce_kernels, SW_REDUCE_FAMILIES)
SW_LOOK_UP(RowsKernel, rows_kernel, SW_ROWS_FAMILIES)

}  // namespace stridewise::cpu
