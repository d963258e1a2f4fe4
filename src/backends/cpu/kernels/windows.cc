// The inner loops of windowed products.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/windows.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/products-inl.h"
#include "backends/cpu/kernels/windows.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

// --- Positions or rows in the lanes

enum class Mode { Along, Paired, Across };

// The lines and the vectors of one tile, from the job's pointers.
template <class T, Mode kMode, int kLines, int kVectors>
HWY_FLATTEN void multiply_tile(const WindowJob& job) {
  constexpr bool kAcross = kMode == Mode::Across;
  constexpr int64_t kPieceTerms = kCacheLineBytes / sizeof(T);
  constexpr int64_t kVectorBytes = sizeof(Vec<T>);
  const int64_t stride = job.sums.line_stride_bytes;
  Vec<T> sums[kLines][kVectors];
  HWY_UNROLL(24)
  for (int i = 0; i < kLines * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec<T>(0);
  const std::byte* windows[kLines];
  HWY_UNROLL(6)
  for (int i = 0; i < kLines; ++i) {
    windows[i] = job.input.data + (kAcross ? job.positions_bytes[i] : 0);
    if (kAcross) prefetch_range<kVectors * kVectorBytes, 2>(job.sums.data, (i + kLines) * stride);
  }
  const std::byte* weight = job.weight.data;
  const int64_t weight_stride = job.weight.line_stride_bytes;
  const int64_t* offset = job.offsets_bytes;
  for (const int64_t* end = offset + job.terms; offset < end;) {
    const int64_t* stop = end;
    if (!kAcross && job.prefetches) {
      for (int i = 0; i < kLines; ++i) {
        prefetch<2>(weight, i * weight_stride + job.terms * sizeof(T));
      }
      stop = offset + HWY_MIN(end - offset, kPieceTerms);
    }
    for (; offset < stop; ++offset, weight += kAcross ? weight_stride : sizeof(T)) {
      const std::byte* lanes = kAcross ? weight : windows[0] + *offset;
      Vec<T> vectors[kVectors];
      HWY_UNROLL(8)
      for (int v = 0; v < kVectors; ++v) vectors[v] = load<T>(lanes + v * kVectorBytes);
      HWY_UNROLL(6)
      for (int i = 0; i < kLines; ++i) {
        const Vec<T> factor(
            load_one<T>(kAcross ? windows[i] + *offset : weight + i * weight_stride));
        HWY_UNROLL(8)
        for (int v = 0; v < kVectors; ++v) {
          sums[i][v] = add_product<kMode == Mode::Paired>(factor, vectors[v], sums[i][v]);
        }
      }
    }
  }
  std::byte* const results = job.sums.data;
  const auto finish = [&](const auto& addend) {
    HWY_UNROLL(24)
    for (int n = 0; n < kLines * kVectors; ++n) {
      const int i = n / kVectors;
      const int v = n % kVectors;
      std::byte* to = results + i * stride + v * kVectorBytes;
      store(sums[i][v] + addend(i, v, to), to);
    }
  };
  const std::byte* const bias = job.bias.data;
  if (bias == nullptr)
    return finish([](int /*i*/, int /*v*/, std::byte* to) { return load<T>(to); });
  finish([&](int i, int v, std::byte* /*to*/) {
    return kAcross ? load<T>(bias + v * kVectorBytes) : Vec<T>(load_one<T>(bias + i * sizeof(T)));
  });
}

template <class T, Mode kMode, int kWidest, size_t... kIndex>
constexpr auto tile_table(std::index_sequence<kIndex...> /*tiles*/) {
  return std::array{&multiply_tile<T, kMode, kIndex / kWidest + 1, kIndex % kWidest + 1>...};
}

// Each column of tiles passes over all the lines, which all read the same vectors.
template <class T, Mode kMode>
void multiply(const WindowJob& job) {
  // Integers are rare, and get fewer shapes of tile.
  constexpr int kWidest = std::is_floating_point_v<T> ? kTileVectors : 1;
  // A lone line needs this many sums to hide the latency.
  constexpr int kLoneLine = 8;
  static constexpr auto kTiles =
      tile_table<T, kMode, kWidest>(std::make_index_sequence<kTileRows * kWidest>{});
  WindowJob tile = job;
  for (int64_t group = 0; group < job.groups; ++group) {
    for (int64_t vector = 0; vector < job.vectors;) {
      const int64_t rest = job.vectors - vector;
      const bool lone = job.lines == 1 && rest >= kLoneLine;
      // A last tile of one vector would be bound by its loads, so the last two share.
      const bool shares = kWidest > 2 && rest == kWidest + 1;
      const int64_t width = lone ? kLoneLine : HWY_MIN(rest, shares ? kWidest - 1 : kWidest);
      const auto at = [&](const auto& stack, int64_t line, int64_t vectors) {
        return stack.data + group * stack.group_stride_bytes + line * stack.line_stride_bytes +
               vectors * sizeof(Vec<T>);
      };
      tile.input.data = at(job.input, 0, kMode == Mode::Across ? 0 : vector);
      tile.prefetches = job.prefetches && vector == 0;
      for (int64_t line = 0; line < job.lines; line += kTileRows) {
        const auto by_row = [&](const auto& stack) {
          return kMode == Mode::Across ? at(stack, 0, vector) : at(stack, line, 0);
        };
        tile.sums.data = at(job.sums, line, vector);
        tile.weight.data = by_row(job.weight);
        if (job.bias.data != nullptr) tile.bias.data = by_row(job.bias);
        if (kMode == Mode::Across) tile.positions_bytes = job.positions_bytes + line;
        const int64_t height = HWY_MIN(kTileRows, job.lines - line);
        (lone ? &multiply_tile<T, kMode, 1, kLoneLine>
              : kTiles[(height - 1) * kWidest + width - 1])(tile);
      }
      vector += width;
    }
  }
}

[[maybe_unused]] void pair(Target rows, int64_t count, int64_t first, int64_t second) {
  constexpr int64_t kBytes = sizeof(uint32_t);
  for (int64_t row = 0; row < count; ++row) {
    for (int64_t i = 0; i < first; i += kLanes<uint32_t>) {
      std::byte* at = rows.data + row * rows.stride_bytes + i * kBytes;
      const int64_t lanes = HWY_MIN(kLanes<uint32_t>, first - i);
      const Bits low = hn::ShiftRight<16>(load<uint32_t>(at, lanes).raw);
      const int64_t partners = HWY_MAX(HWY_MIN(lanes, second - i), 0);
      store(low + load<uint32_t>(at + first * kBytes, partners), at, lanes);
    }
  }
}

// --- Groups in the lanes

template <class T, Storage kStorage, int kPositions, int kVectors, class Count>
HWY_INLINE void multiply_lanes(const LaneJob& job, int64_t position, int64_t lane, Count count) {
  constexpr int64_t kVectorBytes = kLanes<T> * kStoredBytes<T, kStorage>;
  const int64_t lane_bytes = lane * kStoredBytes<T, kStorage>;
  const std::byte* packed = job.packed + lane * sizeof(T);
  const LaneTerm* padding = job.terms + job.inside;
  Vec<T> sums[kPositions][kVectors];
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v) sums[0][v] = Vec<T>(0);
  // These add nothing, unless a weight is not finite.
  for (const LaneTerm* term = padding; term < job.terms + job.taps; ++term) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> weight = load<T>(packed + term->weight_offset_bytes + v * sizeof(Vec<T>));
      sums[0][v] = multiply_add(weight, Vec<T>(0), sums[0][v]);
    }
  }
  HWY_UNROLL(16)
  for (int i = kVectors; i < kPositions * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] = sums[0][i % kVectors];
  }
  const int64_t start = position * job.input_stride_bytes + lane_bytes;
  for (const LaneTerm* term = job.terms; term < padding; ++term) {
    const std::byte* input = job.input + (start + term->input_offset_bytes);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      const Vec<T> weight = load<T>(packed + term->weight_offset_bytes + v * sizeof(Vec<T>));
      HWY_UNROLL(4)
      for (int p = 0; p < kPositions; ++p) {
        const std::byte* from = input + p * job.input_stride_bytes + v * kVectorBytes;
        sums[p][v] = multiply_add(weight, load<T, kStorage>(from, count), sums[p][v]);
      }
    }
  }
  HWY_UNROLL(16)
  for (int i = 0; i < kPositions * kVectors; ++i) {
    const int p = i / kVectors;
    const int v = i % kVectors;
    store<kStorage>(
        sums[p][v] + load<T>(packed + v * sizeof(Vec<T>)),
        job.output + (position + p) * job.output_stride_bytes + lane_bytes + v * kVectorBytes,
        count);
  }
}

template <class T, Storage kStorage, int kPositions>
HWY_INLINE void multiply_positions(const LaneJob& job, int64_t position) {
  int64_t lane = 0;
  for (; lane + kTileVectors * kLanes<T> <= job.lanes; lane += kTileVectors * kLanes<T>) {
    multiply_lanes<T, kStorage, kPositions, kTileVectors>(job, position, lane, Whole{});
  }
  for (; lane < job.lanes; lane += kLanes<T>) {
    const int64_t count = HWY_MIN(kLanes<T>, job.lanes - lane);
    multiply_lanes<T, kStorage, kPositions, 1>(job, position, lane, count);
  }
}

template <class T, Storage kStorage>
HWY_FLATTEN void multiply_lanewise(const LaneJob& given) {
  const LaneJob job = given;
  int64_t position = 0;
  for (; position + 4 <= job.positions; position += 4) {
    multiply_positions<T, kStorage, 4>(job, position);
  }
  for (; position < job.positions; ++position) multiply_positions<T, kStorage, 1>(job, position);
}

template <class T>
constexpr WindowKernels make_window_kernels() {
  WindowKernels kernels{};
  kernels.lanes = kLanes<T>;
  kernels.multiply = &multiply<T, Mode::Along>;
  kernels.multiply_across = &multiply<T, Mode::Across>;
  if constexpr (std::is_floating_point_v<T>) {
    kernels.lanewise[0] = &multiply_lanewise<T, Storage::Native>;
  }
  if constexpr (std::is_same_v<T, float>) {
    kernels.lanewise[static_cast<int>(Storage::F16)] = &multiply_lanewise<T, Storage::F16>;
    kernels.lanewise[static_cast<int>(Storage::BF16)] = &multiply_lanewise<T, Storage::BF16>;
    if constexpr (kAvx512) {
      kernels.multiply_pairs = &multiply<T, Mode::Paired>;
      kernels.pair = &pair;
    }
  }
  return kernels;
}

constexpr std::array kWindowKernels = {make_window_kernels<float>(), make_window_kernels<double>(),
                                       make_window_kernels<int32_t>(),
                                       make_window_kernels<int64_t>()};

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

const WindowKernels& window_kernels(InstructionSet set, DType compute) {
  const int index = (is_float(compute) ? 0 : 2) + (size_of(compute) == 8 ? 1 : 0);
  return (*SW_FOR_INSTRUCTION_SET(set, kWindowKernels))[index];
}

}  // namespace stridewise::cpu
#endif
