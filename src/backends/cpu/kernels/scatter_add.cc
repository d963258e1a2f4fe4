// Adds a row to running sums.

#include "backends/cpu/kernels/scatter_add.h"

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/scatter_add.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct CompiledAdd {
  template <class V>
  static HWY_INLINE void add_at(T* sums, const Operand& row, int64_t column, auto count) {
    store_all(load_all<V>(sums + column, count) + load_operand<V>(row, column, count),
              sums + column, count);
  }

  static HWY_FLATTEN void add(T* sums, const Operand& shared, int64_t columns) {
    const Operand row = shared;
    int64_t column = 0;
    for (; column + kLanesOf<Block<T>> <= columns; column += kLanesOf<Block<T>>) {
      add_at<Block<T>>(sums, row, column, Whole{});
    }
    for (; column + kLanes<T> <= columns; column += kLanes<T>) {
      add_at<Vec<T>>(sums, row, column, Whole{});
    }
    if (column < columns) add_at<Vec<T>>(sums, row, column, columns - column);
  }
};

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

template <class T>
AddKernel<T> add_kernel(InstructionSet set) {
  return SW_FOR_INSTRUCTION_SET(set, CompiledAdd<T>::add);
}

template AddKernel<float> add_kernel(InstructionSet set);
template AddKernel<double> add_kernel(InstructionSet set);

}  // namespace stridewise::cpu
#endif
