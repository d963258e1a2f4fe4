// The map engine's kernel: one formula over rows of elements.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/map.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/block-inl.h"
#include "backends/cpu/kernels/lookup.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

// Part of the vocabulary of map formulas. All lanes agree, so one vector decides for a block.
template <class T>
HWY_INLINE auto select_uniformly(Condition<T> condition, const auto& yes, const auto& no) {
  return any_lane(condition) ? yes() : no();
}
template <class A>
HWY_INLINE auto select_uniformly(const Twin<A>& condition, const auto& yes, const auto& no) {
  return select_uniformly(condition.low, yes, no);
}

// See cmake/formula_families.cmake.
#include SW_FAMILY_FILE

template <class F, class T>
struct CompiledMap {
  using Counts = Arity<decltype(&F::template apply<Vec<T>>)>;
  static constexpr int kInputs = Counts::kInputs;
  static constexpr int kOutputs = Counts::kOutputs;

  // Where fma goes lane by lane, blocks would gain little and double the time of the build. With
  // many operands, a block does not fit the registers.
  using Wide = std::conditional_t<(kInputs + kOutputs > 9), Twin<Vec<T>>, Block<T>>;
  using Stride = std::conditional_t<HWY_NATIVE_FMA, Wide, Vec<T>>;

  static constexpr bool is_bool(size_t stream) { return (F::kInfo.bools >> stream & 1) != 0; }

  template <class W, size_t kStream>
  static HWY_INLINE W read(const Operand* operands, int64_t column, auto count) {
    if constexpr (is_bool(kStream)) {
      return load_among<W, Storage::Bool, Storage::Splat>(operands[kStream], column, count);
    } else {
      return load_operand<W, Storage::Splat>(operands[kStream], column, count);
    }
  }

  template <size_t kStream>
  static HWY_INLINE void write(const auto& x, const Operand* operands, int64_t column, auto count) {
    if constexpr (is_bool(kStream)) {
      store_among<Storage::Bool>(x, operands[kStream], column, count);
    } else {
      store_operand(x, operands[kStream], column, count);
    }
  }

  template <class W, class Count, size_t... kInput, size_t... kOutput>
  static HWY_INLINE void step(const Operand* operands, int64_t column, Count count,
                              std::index_sequence<kInput...> /*inputs*/,
                              std::index_sequence<kOutput...> /*outputs*/) {
    const auto results = F::apply(read<W, kOutputs + kInput>(operands, column, count)...);
    if constexpr (kOutputs == 1) {
      write<0>(results, operands, column, count);
    } else {
      (write<kOutput>(std::get<kOutput>(results), operands, column, count), ...);
    }
  }

  // The whole strides of a row whose tensors share one storage, with no branch on it in the loop.
  // It counts where data is in a cache and another thread shares the core. Returns the columns
  // done.
  template <Storage kStorage, size_t... kInput, size_t... kScalar, size_t... kOutput>
  static HWY_INLINE int64_t uniform_row(const Operand* operands, int64_t columns,
                                        std::index_sequence<kInput...> /*tensors*/,
                                        std::index_sequence<kScalar...> /*scalars*/,
                                        std::index_sequence<kOutput...> /*outputs*/) {
    const Operand* inputs = operands + kOutputs;
    const Operand* numbers = inputs + sizeof...(kInput);
    if (((operands[kOutput].storage != kStorage) || ...) ||
        ((inputs[kInput].storage != kStorage) || ...) ||
        ((numbers[kScalar].storage != Storage::Splat) || ...)) {
      return 0;
    }
    const Vec<T> scalars[] = {Vec<T>(load_one<T>(numbers[kScalar].data))...};
    const bool in_place = ((operands[kOutput].data == inputs[kOutput].data) && ...);
    int64_t column = 0;
    for (; column + kLanesOf<Stride> <= columns; column += kLanesOf<Stride>) {
      if (!in_place) (approach<Stride, kStorage>(operands[kOutput], column), ...);
      const auto results =
          F::apply(load_among<Stride, kStorage>(inputs[kInput], column, Whole{})...,
                   Stride(scalars[kScalar])...);
      const int64_t offset = column * kStoredBytes<T, kStorage>;
      if constexpr (kOutputs == 1) {
        store_all<kStorage>(results, operands[0].data + offset);
      } else {
        (store_all<kStorage>(std::get<kOutput>(results), operands[kOutput].data + offset), ...);
      }
    }
    return column;
  }

  // A formula asks for such loops by saying how many of its last inputs are usually numbers.
  static HWY_INLINE int64_t uniform_columns([[maybe_unused]] const Operand* operands,
                                            [[maybe_unused]] int64_t columns) {
    if constexpr (HWY_NATIVE_FMA && std::is_same_v<T, float> && requires { F::kScalars; }) {
      constexpr auto kIn = std::make_index_sequence<kInputs - F::kScalars>{};
      constexpr auto kNumbers = std::make_index_sequence<F::kScalars>{};
      constexpr auto kOut = std::make_index_sequence<kOutputs>{};
      return uniform_row<Storage::Native>(operands, columns, kIn, kNumbers, kOut) +
             uniform_row<Storage::BF16>(operands, columns, kIn, kNumbers, kOut) +
             uniform_row<Storage::F16>(operands, columns, kIn, kNumbers, kOut);
    }
    return 0;
  }

  static HWY_FLATTEN void run(const Operand* given, int64_t rows, int64_t columns) {
    constexpr auto kIn = std::make_index_sequence<kInputs>{};
    constexpr auto kOut = std::make_index_sequence<kOutputs>{};
    // A copy, which stores through byte pointers cannot alias.
    Operand operands[kOutputs + kInputs];
    std::memcpy(operands, given, sizeof(operands));
    for (int64_t row = 0; row < rows; ++row) {
      int64_t column = uniform_columns(operands, columns);
      for (; column + kLanesOf<Stride> <= columns; column += kLanesOf<Stride>) {
        step<Stride>(operands, column, Whole{}, kIn, kOut);
      }
      for (; column < columns; column += kLanes<T>) {
        step<Vec<T>>(operands, column, columns - column, kIn, kOut);
      }
      HWY_UNROLL(16)
      for (int i = 0; i < kOutputs + kInputs; ++i) operands[i].data += operands[i].row_stride_bytes;
    }
  }

  static constexpr MapKernel kKernel = &run;
};

std::optional<MapKernel> find_map_kernel(const Formula& formula, DType compute) {
  return find_kernel<MapKernel, CompiledMap, SW_FAMILY>(formula, compute);
}

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

std::optional<MapKernel> SW_FAMILY_LOOKUP(InstructionSet set, const Formula& formula,
                                          DType compute) {
  return SW_FOR_INSTRUCTION_SET(set, find_map_kernel)(formula, compute);
}

}  // namespace stridewise::cpu
#endif
