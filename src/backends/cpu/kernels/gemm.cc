// The inner loops of matrix products, for the gemm and attention engines.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/gemm.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/dots-inl.h"
#include "backends/cpu/kernels/lanewise.h"
#include "backends/cpu/kernels/products-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

enum class Mode { Packed, Paired, Streamed, Ragged };

template <class T>
inline void store_some_sums(Vec<T> sums, std::byte* to, int64_t lanes, bool accumulate) {
  store(accumulate ? load<T>(to, lanes) + sums : sums, to, lanes);
}

template <class T, Mode kMode, Storage kRight, int kRows, int kVectors>
void multiply_tile(const TileJob& job) {
  constexpr int64_t kVectorBytes = kLanes<T> * kStoredBytes<T, kRight>;
  constexpr int64_t kPieceDepth = 16;
  constexpr bool kInPlace = kMode == Mode::Streamed || kMode == Mode::Ragged;
  Vec<T> sums[kRows][kVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec<T>(0);
  // The sums of the tile below.
  for (int i = 0; !kInPlace && i < kRows; ++i) {
    prefetch_range<kVectors * sizeof(Vec<T>), 2>(job.sums, (i + kRows) * job.sums_stride_bytes);
  }
  const std::byte* left = job.left;
  const std::byte* right = job.right;
  const std::byte* next = job.next;
  const int64_t ahead =
      job.ahead_bytes != 0 ? job.ahead_bytes : kPieceDepth * job.right_stride_bytes;
  for (int64_t remaining = job.depth; remaining > 0;) {
    int64_t steps = remaining;
    if (!kInPlace && next != nullptr) {
      for (int i = 0; i < kTileRows; ++i) prefetch<2>(next, i * job.next_row_stride_bytes);
      next += job.next_piece_bytes;
      steps = HWY_MIN(remaining, kPieceDepth);
    }
    remaining -= steps;
    for (; steps > 0; --steps) {
      if constexpr (kInPlace) {
        prefetch_range<kVectors * kVectorBytes, 2>(right, ahead);
      } else if constexpr (kRows == kTileRows) {
        prefetch_range<kVectors * kVectorBytes>(right, 4 * kVectors * kVectorBytes);
      }
      Vec<T> vectors[kVectors];
      HWY_UNROLL(4)
      for (int v = 0; v < kVectors; ++v) {
        vectors[v] = kMode == Mode::Ragged ? load<T, kRight>(right, job.last_lanes)
                                           : load<T, kRight>(right + v * kVectorBytes);
      }
      HWY_UNROLL(6)
      for (int i = 0; i < kRows; ++i) {
        const Vec<T> factor(load_one<T>(left + i * job.left_row_stride_bytes));
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) {
          sums[i][v] = add_product<kMode == Mode::Paired>(factor, vectors[v], sums[i][v]);
        }
      }
      left += job.left_depth_stride_bytes;
      right += job.right_stride_bytes;
    }
  }
  std::byte* row = job.sums;
  const int64_t stride = job.sums_stride_bytes;
  const bool accumulate = job.accumulate;
  const int64_t last_lanes = kInPlace ? 0 : job.last_lanes;
  HWY_UNROLL(6)
  for (int i = 0; i < kRows; ++i, row += stride) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      std::byte* to = row + v * sizeof(Vec<T>);
      if (v == kVectors - 1 && last_lanes != 0) {
        store_some_sums(sums[i][v], to, last_lanes, accumulate);
      } else {
        store(accumulate ? load<T>(to) + sums[i][v] : sums[i][v], to);
      }
    }
  }
}

constexpr int kDotColumns = 4;

template <class T, Storage kRight, int kRows>
HWY_FLATTEN void multiply_dots(const DotJob& given) {
  constexpr int64_t kBytes = kStoredBytes<T, kRight>;
  const DotJob job = given;
  // The same place in a later group of rows.
  int64_t ahead = kDotColumns * job.right_stride_bytes;
  for (int64_t bytes = kDotColumns * job.depth * kBytes; bytes > 0 && bytes < 2048; bytes *= 2)
    ahead *= 2;
  if (job.ahead_bytes != 0) ahead = job.ahead_bytes;
  for (int64_t column = 0; column < job.columns; column += kDotColumns) {
    const int64_t width = HWY_MIN(kDotColumns, job.columns - column);
    const std::byte* right[kDotColumns];
    for (int j = 0; j < kDotColumns; ++j) {
      right[j] = job.right + (column + HWY_MIN(j, width - 1)) * job.right_stride_bytes;
    }
    Vec<T> sums[kRows * kDotColumns];
    HWY_UNROLL(16)
    for (int i = 0; i < kRows * kDotColumns; ++i) sums[i] = Vec<T>(0);
    const auto step = [&](int64_t k, auto count) {
      Vec<T> factors[kRows];
      for (int i = 0; i < kRows; ++i) {
        factors[i] = load<T>(job.left + i * job.left_stride_bytes + k * sizeof(T), count);
      }
      HWY_UNROLL(4)
      for (int j = 0; j < kDotColumns; ++j) {
        prefetch<3>(right[j] + k * kBytes, ahead);
        const Vec<T> vector = load<T, kRight>(right[j] + k * kBytes, count);
        for (int i = 0; i < kRows; ++i) {
          sums[i * kDotColumns + j] = multiply_add(factors[i], vector, sums[i * kDotColumns + j]);
        }
      }
    };
    int64_t k = 0;
    for (; k + kLanes<T> <= job.depth; k += kLanes<T>) step(k, Whole{});
    if (k < job.depth) step(k, job.depth - k);
    store_dots<kDotColumns>(sums, job, column);
  }
}

template <class T>
void multiply_lanewise(const LanewiseJob& given) {
  const LanewiseJob job = given;
  for (int64_t lane = 0; lane < job.count; lane += kLanes<T>) {
    const auto at = [&](int64_t element) { return element * job.stride_bytes + lane * sizeof(T); };
    // Stale values in the spare lanes could be denormals, which are slow.
    const Condition<T> used = first_lanes<T>(job.count - lane);
    for (int64_t i = 0; i < job.rows; ++i) {
      for (int64_t j = 0; j < job.columns; ++j) {
        Vec<T> sum(0);
        for (int64_t k = 0; k < job.depth; ++k) {
          const Vec<T> left = select(used, load<T>(job.left + at(i * job.depth + k)), Vec<T>(0));
          const Vec<T> right =
              select(used, load<T>(job.right + at(k * job.columns + j)), Vec<T>(0));
          sum = multiply_add(left, right, sum);
        }
        store(sum, job.sums + at(i * job.columns + j));
      }
    }
  }
}

template <class T>
void blend(std::byte* sums, int64_t stride_bytes, const std::byte* addend,
           int64_t addend_stride_bytes, int64_t rows, int64_t columns, double alpha, double beta) {
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; column += kLanes<T>) {
      const int64_t offset = column * sizeof(T);
      const int64_t count = HWY_MIN(kLanes<T>, columns - column);
      std::byte* at = sums + row * stride_bytes + offset;
      const Vec<T> sum = load<T>(at, count);
      if (addend == nullptr) {
        store(Vec<T>(alpha) * sum, at, count);
        continue;
      }
      const Vec<T> term = load<T>(addend + row * addend_stride_bytes + offset, count);
      store(multiply_add(Vec<T>(alpha), sum, Vec<T>(beta) * term), at, count);
    }
  }
}

double spin(int64_t rounds) {
  constexpr int kChains = 12;  // enough to hide the latency on every unit
  const Vec<float> factor(0.5 + 0.25 / static_cast<double>(rounds));
  Vec<float> chains[kChains];
  for (int i = 0; i < kChains; ++i) chains[i] = Vec<float>(i);
  for (int64_t round = 0; round < rounds; ++round) {
    HWY_UNROLL(12)
    for (int i = 0; i < kChains; ++i) chains[i] = multiply_add(chains[i], factor, factor);
  }
  for (int i = 1; i < kChains; ++i) chains[0] = chains[0] + chains[i];
  // The result depends on the chains, so that they are computed.
  return first_lane(chains[0]) > 0 ? 2.0 * kChains * kLanes<float> * static_cast<double>(rounds)
                                   : 0;
}

template <class T, Mode kMode, Storage kRight, int kRows, size_t... kIndex>
constexpr TileKernels<kRows> tile_table(std::index_sequence<kIndex...> /*tiles*/) {
  TileKernels<kRows> table{};
  ((table[kIndex / kTileVectors][kIndex % kTileVectors] =
        &multiply_tile<T, kMode, kRight, kIndex / kTileVectors + 1, kIndex % kTileVectors + 1>),
   ...);
  return table;
}

template <class T, Mode kMode, Storage kRight, int kRows>
constexpr TileKernels<kRows> tile_table() {
  return tile_table<T, kMode, kRight, kRows>(std::make_index_sequence<kRows * kTileVectors>{});
}

template <class T, Storage kRight>
constexpr void add_unpacked_kernels(GemmKernels& kernels) {
  kernels.streamed[static_cast<int>(kRight)] = tile_table<T, Mode::Streamed, kRight, kFewRows>();
  kernels.ragged[static_cast<int>(kRight)] = {
      &multiply_tile<T, Mode::Ragged, kRight, 1, 1>, &multiply_tile<T, Mode::Ragged, kRight, 2, 1>,
      &multiply_tile<T, Mode::Ragged, kRight, 3, 1>, &multiply_tile<T, Mode::Ragged, kRight, 4, 1>};
  kernels.dot[static_cast<int>(kRight)] = {
      &multiply_dots<T, kRight, 1>, &multiply_dots<T, kRight, 2>, &multiply_dots<T, kRight, 3>,
      &multiply_dots<T, kRight, 4>};
}

template <class T>
constexpr GemmKernels make_gemm_kernels() {
  GemmKernels kernels{};
  kernels.lanes = kLanes<T>;
  kernels.tile_vectors = kTileVectors;
  kernels.packed = tile_table<T, Mode::Packed, Storage::Native, kTileRows>();
  kernels.blend = &blend<T>;
  add_unpacked_kernels<T, Storage::Native>(kernels);
  if constexpr (std::is_same_v<T, float>) {
    add_unpacked_kernels<T, Storage::F16>(kernels);
    add_unpacked_kernels<T, Storage::BF16>(kernels);
    if constexpr (kAvx512) {
      kernels.paired = tile_table<T, Mode::Paired, Storage::Native, kTileRows>();
    }
  }
  return kernels;
}

constexpr std::array kGemmKernels = {make_gemm_kernels<float>(), make_gemm_kernels<double>(),
                                     make_gemm_kernels<int32_t>(), make_gemm_kernels<int64_t>()};
constexpr std::array kLanewiseKernels = {&multiply_lanewise<float>, &multiply_lanewise<double>,
                                         &multiply_lanewise<int32_t>, &multiply_lanewise<int64_t>};

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {
namespace {

int index_of(DType compute) {
  return (is_float(compute) ? 0 : 2) + (size_of(compute) == 8 ? 1 : 0);
}

}  // namespace

const GemmKernels& gemm_kernels(InstructionSet set, DType compute) {
  return (*SW_FOR_INSTRUCTION_SET(set, kGemmKernels))[index_of(compute)];
}

LanewiseKernel lanewise_kernel(InstructionSet set, DType compute) {
  return (*SW_FOR_INSTRUCTION_SET(set, kLanewiseKernels))[index_of(compute)];
}

double spin_multiply_adds(InstructionSet set, int64_t rounds) {
  return SW_FOR_INSTRUCTION_SET(set, spin)(rounds);
}

}  // namespace stridewise::cpu
#endif
