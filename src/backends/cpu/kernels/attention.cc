// The attention engine's kernels, apart from its matrix products.

#include "backends/cpu/kernels/attention.h"

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/attention.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct CompiledAttention {
  using V = Vec<T>;
  static constexpr int64_t kWidth = kLanes<T>;

  static V hidden() { return V(-std::numeric_limits<T>::infinity()); }

  // A select and not a sum, so that a NaN in a hidden key does not get through.
  static V biased(V score, V factor, V bias) {
    return select(equal(bias, hidden()), hidden(), multiply_add(score, factor, bias));
  }
  static V weight(V score, V shift) {
    return select(equal(score, hidden()), V(-0.0), exp_nonpositive(score - shift));
  }
  // What is subtracted from the scores: the peak, unless no key is visible.
  static V shift_for(V peak) { return select(equal(peak, hidden()), V(0), peak); }
  static V divisor_for(V total) { return select(equal(total, V(0)), V(1), total); }
  static Condition<T> is_hidden(V weight) {
    const hn::RebindToUnsigned<Tag<T>> bits;
    return {hn::RebindMask(Tag<T>{}, hn::Eq(hn::BitCast(bits, weight.raw), hn::SignBit(bits)))};
  }

  static HWY_FLATTEN bool make_bias(const LaneRows<T>& given, MaskKind kind, const T* first,
                                    const T* last, const T* slopes) {
    const LaneRows<T> mask = given;
    bool any_visible = false;
    for (int64_t lane = 0; lane < mask.vectors * kWidth; lane += kWidth) {
      const V low = load(first + lane);
      const V high = load(last + lane);
      V key(0);
      Condition<T> seen = first_lanes<T>(0);
      for (int64_t row = 0; row < mask.rows; ++row, key = key + V(1)) {
        T* at = mask.values + row * mask.stride + lane;
        V bias = kind == MaskKind::None ? V(0) : load(at);
        if (kind == MaskKind::Flags) bias = select(equal(bias, V(0)), hidden(), V(0));
        if (slopes != nullptr) bias = biased(key - high, load(slopes + lane), bias);
        bias = select((key < low) | (high < key), hidden(), bias);
        seen = seen | !equal(bias, hidden());
        store(bias, at);
      }
      any_visible = any_visible || any_lane(seen);
    }
    return any_visible;
  }

  template <bool kBiased>
  static void weigh_lanes(const QueryTile<T>& tile, int64_t lane, const T* bias, int64_t keys,
                          V factor) {
    const int64_t stride = tile.stride;
    T* const scores = tile.scores + lane;
    const V old_peak = load(tile.peak + lane);
    const auto scaled = [&](int64_t key) {
      T* at = scores + key * stride;
      const V score =
          kBiased ? biased(load(at), factor, load(bias + key * stride + lane)) : load(at) * factor;
      store(score, at);
      return score;
    };
    // In pairs, to halve the chain of dependent instructions. A NaN gets to the total anyway.
    V peak = keys % 2 != 0 ? at_least(old_peak, scaled(keys - 1)) : old_peak;
    V odd_peak = peak;
    for (int64_t key = 0; key + 1 < keys; key += 2) {
      peak = at_least(peak, scaled(key));
      odd_peak = at_least(odd_peak, scaled(key + 1));
    }
    peak = at_least(peak, odd_peak);

    const V shift = shift_for(peak);
    V total(0);
    HWY_UNROLL(2)
    for (int64_t key = 0; key < keys; ++key) {
      T* at = scores + key * stride;
      const V term = kBiased ? weight(load(at), shift) : exp_nonpositive(load(at) - shift);
      store(term, at);
      total = total + term;
    }
    const V rescale = exp_nonpositive(old_peak - shift);
    store(peak, tile.peak + lane);
    store(multiply_add(load(tile.total + lane), rescale, total), tile.total + lane);
    if (!any_lane(old_peak < peak)) return;
    T* const end = tile.sums + tile.value_width * stride;
    for (T* sum = tile.sums + lane; sum < end; sum += stride) store(load(sum) * rescale, sum);
  }

  static HWY_FLATTEN void weigh_block(const QueryTile<T>& tile, const T* bias, int64_t keys,
                                      T scale) {
    for (int64_t lane = 0; lane < tile.vectors * kWidth; lane += kWidth) {
      if (bias != nullptr) {
        weigh_lanes<true>(tile, lane, bias, keys, V(scale));
      } else {
        weigh_lanes<false>(tile, lane, bias, keys, V(scale));
      }
    }
  }

  static HWY_FLATTEN void add_visible(const Product<T>& product, bool weights_are_left) {
    for (int64_t row = 0; row < product.rows; ++row) {
      for (int64_t lane = 0; lane < product.vectors * kWidth; lane += kWidth) {
        V sum(0);
        for (int64_t k = 0; k < product.depth; ++k) {
          const V left(load_one<T>(product.left.at(row, k).data));
          const V right = load(product.right + k * product.stride + lane);
          sum = select(is_hidden(weights_are_left ? left : right), sum,
                       multiply_add(left, right, sum));
        }
        T* at = product.sums + row * product.stride + lane;
        store(load(at) + sum, at);
      }
    }
  }

  static HWY_FLATTEN bool normalise(const QueryTile<T>& tile) {
    V poison(0);
    for (int64_t lane = 0; lane < tile.vectors * kWidth; lane += kWidth) {
      const V divisor = divisor_for(load(tile.total + lane));
      for (int64_t column = 0; column < tile.value_width; ++column) {
        T* at = tile.sums + column * tile.stride + lane;
        const V result = load(at) / divisor;
        poison = multiply_add(result, V(0), poison);
        store(result, at);
      }
    }
    return !any_lane(is_nan(poison));
  }

  static HWY_FLATTEN void tilt_row(T* bias, int64_t keys, T slope, T last) {
    V distance = V(hn::Iota(Tag<T>{}, 0)) - V(last);
    for (int64_t key = 0; key < keys; key += kWidth, distance = distance + V(kWidth)) {
      store(biased(distance, V(slope), load(bias + key)), bias + key);
    }
  }

  static HWY_FLATTEN std::array<T, 2> weigh_row(T* scores, const T* bias, int64_t keys, T scale) {
    V peak = hidden();
    for (int64_t key = 0; key < keys; key += kWidth) {
      const V raw = load(scores + key);
      const V scaled = bias != nullptr ? biased(raw, V(scale), load(bias + key)) : raw * V(scale);
      const V score = select(first_lanes<T>(keys - key), scaled, hidden());
      store(score, scores + key);
      peak = at_least(peak, score);
    }
    peak = max_of_lanes(peak);
    V total(0);
    for (int64_t key = 0; key < keys; key += kWidth) {
      const V term = weight(load(scores + key), shift_for(peak));
      store(term, scores + key);
      total = total + term;
    }
    return {first_lane(peak), first_lane(sum_of_lanes(total))};
  }

  static HWY_FLATTEN bool all_finite(const LaneRows<T>& block) {
    V poison(0);
    for (int64_t row = 0; row < block.rows; ++row) {
      V own(0);
      for (int64_t lane = 0; lane < block.vectors * kWidth; lane += kWidth) {
        own = multiply_add(load(block.values + row * block.stride + lane), V(0), own);
      }
      poison = poison + own;
    }
    return !any_lane(is_nan(poison));
  }

  static HWY_FLATTEN void add_products(const LaneRows<T>& weights, const T* factors, T* sums) {
    for (int64_t lane = 0; lane < weights.vectors * kWidth; lane += kWidth) {
      V sum(0);
      for (int64_t at = lane; at < weights.rows * weights.stride; at += weights.stride) {
        const V term = load(weights.values + at);
        sum = multiply_add(term, select(is_hidden(term), V(0), load(factors + at)), sum);
      }
      store(load(sums + lane) + sum, sums + lane);
    }
  }

  static HWY_FLATTEN void differentiate(const QueryTile<T>& given, const T* block_peak,
                                        T* gradients, int64_t keys, T scale) {
    const QueryTile<T> tile = given;
    const int64_t lanes = tile.vectors * kWidth;
    HWY_ALIGN T factors[kMaxTileQueries];
    HWY_ALIGN T means[kMaxTileQueries];
    for (int64_t lane = 0; lane < lanes; lane += kWidth) {
      const V divisor = divisor_for(load(tile.total + lane));
      const V shift = shift_for(load(tile.peak + lane));
      store(exp_nonpositive(load(block_peak + lane) - shift) / divisor, factors + lane);
      store(load(tile.sums + lane) / divisor, means + lane);
    }
    // In the order of memory, since the block may have left the caches.
    for (int64_t row = 0; row < keys * tile.stride; row += tile.stride) {
      for (int64_t lane = 0; lane < lanes; lane += kWidth) {
        const V term = load(tile.scores + row + lane);
        const V share = select(is_hidden(term), term, term * load(factors + lane));
        const V excess = load(gradients + row + lane) - load(means + lane);
        store(share, tile.scores + row + lane);
        store(select(is_hidden(term), term, share * excess * V(scale)), gradients + row + lane);
      }
    }
  }

  static constexpr AttentionKernels<T> kKernels{&make_bias,  &weigh_block,  &add_visible,
                                                &normalise,  &tilt_row,     &weigh_row,
                                                &all_finite, &add_products, &differentiate};
};

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

template <class T>
const AttentionKernels<T>& attention_kernels(InstructionSet set) {
  return *SW_FOR_INSTRUCTION_SET(set, CompiledAttention<T>::kKernels);
}

template const AttentionKernels<float>& attention_kernels(InstructionSet set);
template const AttentionKernels<double>& attention_kernels(InstructionSet set);

}  // namespace stridewise::cpu
#endif
