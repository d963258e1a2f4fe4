// The reduce engine's kernels. kernels.h gives the order of merging that they share.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/reduce.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/block-inl.h"
#include "backends/cpu/kernels/lookup.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

// See cmake/formula_families.cmake.
#include SW_FAMILY_FILE

template <class F, class T>
struct CompiledReduce {
  template <class V>
  using StateOf = Values<V, F::kPlanes>;
  using State = StateOf<Vec<T>>;
  static constexpr int64_t kWidth = kLanes<T>;
  static constexpr int64_t kBlock = kLanesOf<Block<T>>;

  // The state whose planes are function(plane).
  template <size_t... kPlane>
  static HWY_INLINE auto by_plane(const auto& function, std::index_sequence<kPlane...> /*planes*/) {
    return std::array{function(kPlane)...};
  }
  static HWY_INLINE auto by_plane(const auto& function) {
    return by_plane(function, std::make_index_sequence<F::kPlanes>{});
  }

  template <class V>
  static HWY_INLINE StateOf<V> read(const FoldFormat& format, const std::byte* row, int64_t column,
                                    const V& position, auto count) {
    if (format.states) {
      const std::byte* first = row + column * sizeof(T);
      const int64_t stride = format.plane_stride_bytes;
      return by_plane([=](int plane) { return load_all<V>(first + plane * stride, count); });
    }
    const Operand operand{const_cast<std::byte*>(row), 0, format.prefetch_bytes, format.storage};
    return F::lift(load_operand<V>(operand, column, count), position);
  }

  template <class V>
  static HWY_INLINE void write(const StateOf<V>& state, const States& to, int64_t column) {
    HWY_UNROLL(4)
    for (int plane = 0; plane < F::kPlanes; ++plane) {
      store_all(state[plane], to.data + plane * to.plane_stride_bytes + column * sizeof(T));
    }
  }

  // Merges the vectors of a block, neighbours first.
  template <class V>
  static HWY_INLINE State collapse(const StateOf<V>& state) {
    if constexpr (kIsVector<V>) {
      return state;
    } else {
      using Half = decltype(V::low);
      return F::merge(collapse<Half>(by_plane([=](int plane) { return state[plane].low; })),
                      collapse<Half>(by_plane([=](int plane) { return state[plane].high; })));
    }
  }

  // Up to `count` elements that end a row, and the identity after them.
  template <class V>
  static HWY_INLINE State read_end(const FoldFormat& format, const std::byte* row, int64_t column,
                                   const V& positions, int64_t count) {
    const StateOf<V> state = read(format, row, column, positions, count);
    return collapse<V>(by_plane([=](int plane) {
      return select(first_lanes_of<V>(count), state[plane], F::template identity<V>()[plane]);
    }));
  }

  // Merges the vectors of one row, lane by lane.
  static HWY_INLINE State fold_row(const FoldFormat& format, const std::byte* row, int64_t length,
                                   Block<T> positions) {
    if (length <= kWidth) return read_end(format, row, 0, positions.low.low, length);
    using V = Block<T>;
    State states[kMaxFoldBytes / (2 * sizeof(V))];
    int64_t count = 0;
    int64_t column = 0;
    for (; column + 2 * kBlock <= length; column += 2 * kBlock) {
      const State first = collapse<V>(read(format, row, column, positions, Whole{}));
      const State second =
          collapse<V>(read(format, row, column + kBlock, positions + V(kBlock), Whole{}));
      states[count++] = F::merge(first, second);
      positions = positions + V(2 * kBlock);
    }
    for (bool first = true; column < length; column += kBlock, first = false) {
      const State state = read_end(format, row, column, positions, length - column);
      count += first ? 1 : 0;
      states[count - 1] = first ? state : F::merge(states[count - 1], state);
      positions = positions + V(kBlock);
    }
    for (; count >= 4 && count % 4 == 0; count /= 4) {
      for (int64_t i = 0; i < count; i += 4) {
        states[i / 4] =
            F::merge(F::merge(states[i], states[i + 1]), F::merge(states[i + 2], states[i + 3]));
      }
    }
    for (; count > 1; count = (count + 1) / 2) {
      for (int64_t i = 0; i < count / 2; ++i)
        states[i] = F::merge(states[2 * i], states[2 * i + 1]);
      if (count % 2 != 0) states[count / 2] = states[count - 1];
    }
    return states[0];
  }

  static HWY_FLATTEN void along(const FoldFormat& given, const std::byte* data,
                                int64_t row_stride_bytes, int64_t rows, int64_t length,
                                int64_t first_position, const States& result) {
    const FoldFormat format = given;
    const Vec<T> first = Vec<T>(hn::Iota(Tag<T>{}, 0)) + Vec<T>(first_position);
    const Twin<Vec<T>> half(first, first + Vec<T>(kWidth));
    const Block<T> positions(half, half + Twin<Vec<T>>(2 * kWidth));
    for (int64_t top = 0; top < rows; top += kWidth) {
      State states[kWidth];
      int64_t count = HWY_MIN(kWidth, rows - top);
      for (int64_t i = 0; i < count; ++i) {
        states[i] = fold_row(format, data + (top + i) * row_stride_bytes, length, positions);
      }
      // Each round merges neighbouring lanes, and packs two vectors of rows into one.
      for (int64_t lanes = kWidth; lanes > 1; lanes /= 2, count = (count + 1) / 2) {
        for (int64_t i = 0; i < count; i += 2) {
          const State a = states[i];
          const State b = states[HWY_MIN(i + 1, count - 1)];
          states[i / 2] =
              F::merge(by_plane([=](int plane) { return even_lanes(a[plane], b[plane]); }),
                       by_plane([=](int plane) { return odd_lanes(a[plane], b[plane]); }));
        }
      }
      write<Vec<T>>(states[0], result, top);
    }
  }

  template <class V>
  static HWY_INLINE void fold_column(const FoldFormat& format, const FoldRow* rows, int64_t column,
                                     auto count, const States& result) {
    const auto leaf = [&](const FoldRow& row) {
      return row.data != nullptr ? read(format, row.data, column, V(row.position), count)
                                 : F::template identity<V>();
    };
    // Not unrolled, to keep the code small: each leaf has a branch for every storage.
    StateOf<V> pairs[kFoldRadix / 2];
    HWY_UNROLL(1)
    for (int i = 0; i < kFoldRadix; i += 2)
      pairs[i / 2] = F::merge(leaf(rows[i]), leaf(rows[i + 1]));
    write<V>(F::merge(F::merge(pairs[0], pairs[1]), F::merge(pairs[2], pairs[3])), result, column);
  }

  static HWY_FLATTEN void across(const FoldFormat& given, const FoldRow* rows, int64_t width,
                                 const States& states) {
    const FoldFormat format = given;
    const States result = states;
    int64_t column = 0;
    for (; column + kBlock <= width; column += kBlock) {
      fold_column<Block<T>>(format, rows, column, Whole{}, result);
    }
    for (; column < width; column += kWidth) {
      fold_column<Vec<T>>(format, rows, column, width - column, result);
    }
  }

  static HWY_FLATTEN void finish(const States& states, int64_t width) {
    for (int64_t column = 0; column < width; column += kWidth) {
      std::byte* first = states.data + column * sizeof(T);
      State state;
      for (int plane = 0; plane < F::kPlanes; ++plane) {
        state[plane] =
            load<T>(first + plane * states.plane_stride_bytes, HWY_MIN(kWidth, width - column));
      }
      store(F::finish(state), first);
    }
  }

  static constexpr ReduceKernels kKernel{&along, &across, &finish};
};

std::optional<ReduceKernels> find_reduce_kernels(const Formula& formula, DType compute) {
  return find_kernel<ReduceKernels, CompiledReduce, SW_FAMILY>(formula, compute);
}

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

std::optional<ReduceKernels> SW_FAMILY_LOOKUP(InstructionSet set, const Formula& formula,
                                              DType compute) {
  return SW_FOR_INSTRUCTION_SET(set, find_reduce_kernels)(formula, compute);
}

}  // namespace stridewise::cpu
#endif
