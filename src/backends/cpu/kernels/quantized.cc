// Decoding quantised weights: into rows of floats, or straight into dot products.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/quantized.cc"
#include <hwy/foreach_target.h>

#include <bit>

#include "backends/cpu/kernels/dots-inl.h"
#include "backends/cpu/kernels/quantized.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

using Floats = Vec<float>;

constexpr int64_t kHalfBlock = kBlockWeights / 2;
constexpr int64_t kFloatBytes = sizeof(float);

// The compiler loses sight of where such a value came from. Otherwise g++ keeps a pointer for every
// access, more than there are registers, and loads a vector again for each of its uses.
HWY_INLINE int64_t opaque(int64_t value) {
  asm("" : "+r"(value));
  return value;
}
HWY_INLINE Floats opaque(Floats value) {
#if HWY_TARGET == HWY_AVX3 || HWY_TARGET == HWY_AVX2
  auto raw = value.raw.raw;
  asm("" : "+v"(raw));
  return decltype(value.raw){raw};
#else
  return value;
#endif
}

template <class Count = Whole>
HWY_INLINE Floats signed_bytes(const std::byte* from, Count count = {}) {
  return hn::ConvertTo(Tag<float>{}, load<int32_t, Storage::I8>(from, count).raw);
}

template <WeightFormat kFormat>
HWY_INLINE Floats scale_of(const std::byte* block, Scales scales, int64_t row) {
  const int64_t offset = kFormat == WeightFormat::Int8 ? row * scales.stride_bytes
                                                       : kFloatBytes * load_one<uint16_t>(block);
  return Floats(load_one<float>(scales.data + offset));
}

// The weights of a block from `first` on, and those half a block later.
template <WeightFormat kFormat>
HWY_INLINE std::array<Floats, 2> weights_of(const std::byte* block, int64_t first, Floats scale) {
  const std::byte* codes = block + scale_bytes(kFormat) + first;
  if constexpr (kFormat == WeightFormat::Q4) {
    const auto bytes = load<int32_t, Storage::U8>(codes).raw;
    const auto high = hn::ShiftRight<4>(bytes);
#if HWY_TARGET == HWY_AVX3
    // A vector holds all 16 values that a weight can have, and a permutation heeds only 4 bits.
    const Floats values = scale * Floats(hn::Iota(Tag<float>{}, -8));
    const auto decode = [&](auto nibbles) -> Floats {
      return hn::TableLookupLanes(values.raw, hn::Indices512<float>{nibbles.raw});
    };
    return {decode(bytes), decode(high)};
#else
    const auto decode = [&](Vec<int32_t> nibbles) {
      return scale * Floats(hn::ConvertTo(Tag<float>{}, (nibbles - Vec<int32_t>(8)).raw));
    };
    return {decode(hn::And(bytes, Vec<int32_t>(15).raw)), decode(high)};
#endif
  } else {
    return {scale * signed_bytes(codes), scale * signed_bytes(codes + kHalfBlock)};
  }
}

template <WeightFormat kFormat>
HWY_FLATTEN void decode(Target to, Source weights, Scales scales, int64_t rows, int64_t depth) {
  for (int64_t row = 0; row < rows; ++row) {
    std::byte* const target = to.data + row * to.stride_bytes;
    const std::byte* const source = weights.data + row * weights.stride_bytes;
    const std::byte* block = source;
    int64_t k = 0;
    for (; k + kBlockWeights <= depth; k += kBlockWeights, block += block_bytes(kFormat)) {
      const Floats scale = scale_of<kFormat>(block, scales, row);
      HWY_UNROLL(4)
      for (int64_t i = 0; i < kHalfBlock; i += kLanes<float>) {
        const auto [low, high] = weights_of<kFormat>(block, i, scale);
        store(low, target + (k + i) * kFloatBytes);
        store(high, target + (k + i + kHalfBlock) * kFloatBytes);
      }
    }
    for (; kFormat == WeightFormat::Int8 && k < depth; k += kLanes<float>) {
      const int64_t count = HWY_MIN(kLanes<float>, depth - k);
      store(scale_of<kFormat>(source, scales, row) * signed_bytes(source + k, count),
            target + k * kFloatBytes, count);
    }
  }
}

// Adds the products from depth `k` to `end`, for as many columns as `sums` has room for.
template <WeightFormat kFormat, int kRows, int kColumns>
HWY_INLINE void add_products(Floats (&sums)[kRows * kColumns], const DotJob& job, Scales scales,
                             int64_t column, int64_t k, int64_t end, int64_t ahead_bytes) {
  int64_t own[kColumns];
  const std::byte* rows[kColumns];
  for (int j = 0; j < kColumns; ++j) {
    own[j] = HWY_MIN(column + j, job.columns - 1);
    rows[j] = job.right + own[j] * job.right_stride_bytes;
  }
  const std::byte* left = job.left + k * kFloatBytes;
  const auto factors = [&](int row, int64_t at, auto count) {
    const Floats x = load<float>(left + (row * kDecodingStride + at) * kFloatBytes, count);
    return kColumns > 1 ? opaque(x) : x;
  };
  int64_t offset = k / kBlockWeights * block_bytes(kFormat);
  for (int64_t blocks = (end - k) / kBlockWeights; blocks > 0; --blocks) {
    const int64_t later = opaque(offset + ahead_bytes);
    Floats scale[kColumns];
    HWY_UNROLL(4)
    for (int j = 0; j < kColumns; ++j) {
      prefetch<2>(rows[j], later);
      scale[j] = scale_of<kFormat>(rows[j] + offset, scales, own[j]);
    }
    HWY_UNROLL(4)
    for (int64_t first = 0; first < kHalfBlock; first += kLanes<float>) {
      std::array<Floats, 2> weights[kColumns];
      HWY_UNROLL(4)
      for (int j = 0; j < kColumns; ++j) {
        weights[j] = weights_of<kFormat>(rows[j] + offset, first, scale[j]);
      }
      HWY_UNROLL(16)
      for (int i = 0; i < 2 * kRows; ++i) {
        const Floats x = factors(i % kRows, first + i / kRows * kHalfBlock, Whole{});
        HWY_UNROLL(4)
        for (int j = 0; j < kColumns; ++j) {
          Floats& sum = sums[i % kRows * kColumns + j];
          sum = multiply_add(x, weights[j][i / kRows], sum);
        }
      }
    }
    offset = opaque(offset + block_bytes(kFormat));
    left += kBlockWeights * kFloatBytes;
  }
  const int64_t rest = kFormat == WeightFormat::Int8 ? end % kBlockWeights : 0;
  for (int64_t first = 0; first < rest; first += kLanes<float>) {
    const int64_t count = HWY_MIN(kLanes<float>, rest - first);
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kColumns; ++i) {
      const int j = i % kColumns;
      const Floats weights = scale_of<kFormat>(rows[j], scales, own[j]) *
                             signed_bytes(rows[j] + offset + first, count);
      sums[i] = multiply_add(factors(i / kColumns, first, count), weights, sums[i]);
    }
  }
}

// A group of columns takes the depth in pieces whose left operand stays in the first-level cache.
// Each lane of a sum goes on where it stopped, so neither pieces nor groups change its bits.
template <WeightFormat kFormat, int kRows>
HWY_FLATTEN void multiply_dots(const DotJob& given, Scales scales) {
  constexpr int kShare = static_cast<int>(std::bit_ceil(unsigned{kRows}));
  constexpr int kColumns = HWY_MIN(4, (kAvx512 || HWY_ARCH_ARM_A64 ? 16 : 8) / kShare);
  constexpr int kGroupColumns = kRows == 1 ? kColumns : 16;
  constexpr int64_t kPieceDepth = 4096 / kShare;
  const DotJob job = given;
  // The same place in a later group.
  int64_t ahead = kGroupColumns * job.right_stride_bytes;
  const int64_t row_bytes = divide_up(job.depth, kBlockWeights) * block_bytes(kFormat);
  for (int64_t bytes = kGroupColumns * row_bytes; bytes < 4096; bytes *= 2) ahead *= 2;

  Floats kept[kGroupColumns / kColumns][kRows * kColumns] = {};
  for (int64_t group = 0; group < job.columns; group += kGroupColumns) {
    const int64_t width = HWY_MIN(kGroupColumns, job.columns - group);
    for (int64_t k = 0; k < job.depth; k += kPieceDepth) {
      const int64_t end = HWY_MIN(k + kPieceDepth, job.depth);
      for (int64_t j = 0; j < width; j += kColumns) {
        Floats sums[kRows * kColumns];
        HWY_UNROLL(16)
        for (int i = 0; i < kRows * kColumns; ++i) {
          sums[i] = k == 0 ? Floats(0) : kept[j / kColumns][i];
        }
        add_products<kFormat, kRows, kColumns>(sums, job, scales, group + j, k, end, ahead);
        if (end == job.depth) {
          store_dots<kColumns>(sums, job, group + j);
          continue;
        }
        HWY_UNROLL(16)
        for (int i = 0; i < kRows * kColumns; ++i) kept[j / kColumns][i] = sums[i];
      }
    }
  }
}

template <WeightFormat kFormat, int... kIndex>
constexpr QuantizedKernels make_kernels(std::integer_sequence<int, kIndex...> /*rows*/) {
  return {&decode<kFormat>, {&multiply_dots<kFormat, kIndex + 1>...}};
}

constexpr auto kEachRowCount = std::make_integer_sequence<int, kDecodingRows>{};
constexpr std::array kQuantizedKernels = {make_kernels<WeightFormat::Int8>(kEachRowCount),
                                          make_kernels<WeightFormat::Q8>(kEachRowCount),
                                          make_kernels<WeightFormat::Q4>(kEachRowCount)};

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

const QuantizedKernels& quantized_kernels(InstructionSet set, WeightFormat format) {
  return (*SW_FOR_INSTRUCTION_SET(set, kQuantizedKernels))[static_cast<int>(format)];
}

}  // namespace stridewise::cpu
#endif
