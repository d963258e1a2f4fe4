// The reduce engine's kernels. kernels.h gives the order of merging that they share.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/reduce.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/lookup.h"
#include "backends/cpu/kernels/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

#include "ops/formulas/reduce.inc"

template <class F, class T>
struct CompiledReduce {
  using V = Vec<T>;
  using State = Values<V, F::kPlanes>;
  static constexpr int64_t kWidth = kLanes<T>;

  // Calls `body` with a function that reads the states at a column of a row.
  static void with_reader(const FoldFormat& format, const auto& body) {
    const int64_t plane_stride = format.plane_stride_bytes;
    const int64_t ahead = format.prefetch_bytes;
    if (format.states) {
      return body([=](const std::byte* row, int64_t column, V /*position*/, auto count) {
        State state;
        for (int plane = 0; plane < F::kPlanes; ++plane) {
          state[plane] = load<T>(row + plane * plane_stride + column * sizeof(T), count);
        }
        return state;
      });
    }
    with_storage<T>(format.storage, [&](auto storage) {
      constexpr Storage kStorage = storage();
      body([=](const std::byte* row, int64_t column, V position, auto count) {
        const std::byte* from = row + column * kStoredBytes<T, kStorage>;
        prefetch(from, ahead);
        return F::lift(load<T, kStorage>(from, count), position);
      });
    });
  }

  template <int kFirst = 0, int kCount = kFoldRadix>
  static State merge_leaves(const auto& leaf) {
    if constexpr (kCount == 1) {
      return leaf(kFirst);
    } else {
      return F::merge(merge_leaves<kFirst, kCount / 2>(leaf),
                      merge_leaves<kFirst + kCount / 2, kCount / 2>(leaf));
    }
  }

  static State merge_in_place(State* states, int64_t count) {
    for (; count > 1; count = (count + 1) / 2) {
      for (int64_t i = 0; i < count / 2; ++i)
        states[i] = F::merge(states[2 * i], states[2 * i + 1]);
      if (count % 2 != 0) states[count / 2] = states[count - 1];
    }
    return count == 0 ? F::template identity<V>() : states[0];
  }

  static State fold_row(const auto& read, const std::byte* row, int64_t length, V positions) {
    State groups[kMaxFoldLength / kWidth / kFoldRadix + kFoldRadix];
    int64_t count = 0;
    int64_t column = 0;
    for (; column + kFoldRadix * kWidth <= length; column += kFoldRadix * kWidth) {
      groups[count++] = merge_leaves([&](int leaf) {
        return read(row, column + leaf * kWidth, positions + V(leaf * kWidth), Whole{});
      });
      positions = positions + V(kFoldRadix * kWidth);
    }
    int64_t rest = 0;
    for (; column < length; column += kWidth) {
      State state = read(row, column, positions, HWY_MIN(kWidth, length - column));
      for (int plane = 0; plane < F::kPlanes; ++plane) {
        state[plane] =
            select(first_lanes<T>(length - column), state[plane], F::template identity<V>()[plane]);
      }
      groups[count + rest++] = state;
      positions = positions + V(kWidth);
    }
    if (rest > 0) merge_in_place(groups + count++, rest);
    return merge_in_place(groups, count);
  }

  static HWY_FLATTEN void along(const FoldFormat& format, const std::byte* data,
                                int64_t row_stride_bytes, int64_t rows, int64_t length,
                                int64_t first_position, const States& result) {
    const V positions = V(hn::Iota(Tag<T>{}, 0)) + V(first_position);
    for (int64_t row = 0; row < rows; ++row) {
      State state;
      with_reader(format, [&](const auto& read) {
        state = fold_row(read, data + row * row_stride_bytes, length, positions);
      });
      HWY_UNROLL(4)
      for (int distance = 1; distance < kWidth; distance *= 2) {
        State partner;
        for (int plane = 0; plane < F::kPlanes; ++plane) {
          partner[plane] = exchange_lanes(state[plane], distance);
        }
        state = F::merge(state, partner);
      }
      for (int plane = 0; plane < F::kPlanes; ++plane) {
        store_one(first_lane(state[plane]),
                  result.data + plane * result.plane_stride_bytes + row * sizeof(T));
      }
    }
  }

  static HWY_FLATTEN void across(const FoldFormat& format, const FoldRow* given, int64_t width,
                                 const States& states) {
    const States result = states;
    const std::byte* rows[kFoldRadix];
    V positions[kFoldRadix];
    for (int leaf = 0; leaf < kFoldRadix; ++leaf) {
      rows[leaf] = given[leaf].data;
      positions[leaf] = V(given[leaf].position);
    }
    with_reader(format, [&](const auto& read) {
      const auto fold_column = [&](int64_t column, auto count) {
        const State state = merge_leaves([&](int leaf) {
          return rows[leaf] != nullptr ? read(rows[leaf], column, positions[leaf], count)
                                       : F::template identity<V>();
        });
        for (int plane = 0; plane < F::kPlanes; ++plane) {
          store(state[plane], result.data + plane * result.plane_stride_bytes + column * sizeof(T));
        }
      };
      int64_t column = 0;
      for (; column + kWidth <= width; column += kWidth) fold_column(column, Whole{});
      if (column < width) fold_column(column, width - column);
    });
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

ReduceKernels find_reduce_kernels(const Formula& formula, DType compute) {
  return find_kernel<ReduceKernels, CompiledReduce, ReduceFormulas>(formula, compute);
}

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

ReduceKernels reduce_kernels(InstructionSet set, const Formula& formula, DType compute) {
  return SW_FOR_INSTRUCTION_SET(set, find_reduce_kernels)(formula, compute);
}

}  // namespace stridewise::cpu
#endif
