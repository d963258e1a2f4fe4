// The map engine's kernel: one formula over rows of elements.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/map.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/lookup.h"
#include "backends/cpu/kernels/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

#include "ops/formulas/map.inc"

template <class F, class T>
struct CompiledMap {
  using V = Vec<T>;
  using Counts = Arity<decltype(&F::template apply<V>)>;
  static constexpr int kInputs = Counts::kInputs;
  static constexpr int kOutputs = Counts::kOutputs;

  static HWY_FLATTEN void run(const Operand* given, int64_t rows, int64_t columns) {
    // A copy, which stores through byte pointers cannot alias.
    Operand operands[kOutputs + kInputs];
    for (int i = 0; i < kOutputs + kInputs; ++i) operands[i] = given[i];
    const auto apply = [](auto... values) { return F::apply(values...); };
    for (int64_t row = 0; row < rows; ++row) {
      for_each_block<T>(columns, [&](int64_t column, auto vectors, auto count) {
        V inputs[kInputs][vectors()];
        V outputs[kOutputs][vectors()];
        HWY_UNROLL(16)
        for (int i = 0; i < kInputs; ++i) {
          load_block(operands[kOutputs + i], column, count, inputs[i]);
        }
        HWY_UNROLL(4)
        for (int v = 0; v < kBlockVectors; ++v) {
          if (v == vectors()) break;
          const Values<V, kOutputs> results{
              call_on(apply, inputs, v, std::make_index_sequence<kInputs>{})};
          for (int i = 0; i < kOutputs; ++i) outputs[i][v] = results[i];
        }
        HWY_UNROLL(16)
        for (int i = 0; i < kOutputs; ++i) store_block(outputs[i], operands[i], column, count);
      });
      HWY_UNROLL(16)
      for (int i = 0; i < kOutputs + kInputs; ++i) operands[i].data += operands[i].row_stride_bytes;
    }
  }

  static constexpr MapKernel kKernel = &run;
};

MapKernel find_map_kernel(const Formula& formula, DType compute) {
  return find_kernel<MapKernel, CompiledMap, MapFormulas>(formula, compute);
}

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

MapKernel map_kernel(InstructionSet set, const Formula& formula, DType compute) {
  return SW_FOR_INSTRUCTION_SET(set, find_map_kernel)(formula, compute);
}

}  // namespace stridewise::cpu
#endif
