// The CTC engine's passes over a frame.

#include "backends/cpu/kernels/ctc.h"

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/ctc.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

#include "engines/ctc.inc"

template <class T>
struct CompiledCtc {
  using V = Vec<T>;
  static constexpr int64_t kWidth = kLanes<T>;

  static HWY_INLINE Wide<V> load_wide(const T* from, int64_t distance) {
    return {load(from), load(from + distance)};
  }
  static HWY_INLINE void store_wide(const Wide<V>& x, T* to, int64_t distance) {
    store(x.mantissa, to);
    store(x.exponent, to + distance);
  }

  // Blank i pairs with label i.
  static HWY_FLATTEN void forward(const CtcFrame<T>& frame, const T* before, T* alpha) {
    const int64_t labels = frame.pitch;
    const int64_t exponents = 2 * frame.pitch;
    const Wide<V> blank = wide_exp(V(frame.blank_log_prob));
    for (int64_t i = 0; i < labels; i += kWidth) {
      const StatePair<V> sums = inflow(
          StatePair<V>{load_wide(before + i, exponents), load_wide(before + labels + i, exponents)},
          load_wide(before + labels + i - 1, exponents), load(frame.repeats + i));
      store_wide(emit(sums.blank, blank), alpha + i, exponents);
      store_wide(emit(sums.label, wide_exp(load(frame.label_log_probs + i))), alpha + labels + i,
                 exponents);
    }
  }

  // Blank i pairs with label i - 1. A share takes beta before the frame's own probability, which
  // alpha already has.
  static HWY_FLATTEN void backward(const CtcFrame<T>& frame, const T* after, T* beta,
                                   const T* alpha, const T* inverse, T* shares) {
    const int64_t labels = frame.pitch;
    const int64_t exponents = 2 * frame.pitch;
    const Wide<V> blank = wide_exp(V(frame.blank_log_prob));
    const Wide<V> factor{V(inverse[0]), V(inverse[1])};
    V blanks(0);
    for (int64_t i = 0; i < labels; i += kWidth) {
      const int64_t label = labels + i - 1;
      const StatePair<V> sums =
          inflow(StatePair<V>{load_wide(after + i, exponents), load_wide(after + label, exponents)},
                 load_wide(after + label + 1, exponents), load(frame.repeats + i));
      blanks = blanks + share_of_paths(load_wide(alpha + i, exponents), sums.blank, factor);
      store(share_of_paths(load_wide(alpha + label, exponents), sums.label, factor), shares + i);
      store_wide(emit(sums.blank, blank), beta + i, exponents);
      store_wide(emit(sums.label, wide_exp(load(frame.label_log_probs + i - 1))), beta + label,
                 exponents);
    }
    shares[0] = first_lane(sum_of_lanes(blanks));
  }

  static HWY_FLATTEN void exponentials(const T* logs, T* states, int64_t count) {
    for (int64_t i = 0; i < count; i += kWidth) {
      store_wide(wide_exp(load(logs + i)), states + i, count);
    }
  }

  static HWY_FLATTEN void logarithms(const T* states, T* logs, int64_t count) {
    for (int64_t i = 0; i < count; i += kWidth) {
      store(wide_log(load_wide(states + i, count)), logs + i);
    }
  }

  static HWY_FLATTEN void gradient(T* row, T* shares, int64_t count, T factor) {
    for (int64_t i = 0; i < count; i += kWidth) {
      store((narrowed(wide_exp(load(row + i))) - load(shares + i)) * V(factor), row + i);
      store(V(0), shares + i);
    }
  }

  static constexpr CtcKernels<T> kKernels{&forward, &backward, &exponentials, &logarithms,
                                          &gradient};
};

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

template <class T>
const CtcKernels<T>& ctc_kernels(InstructionSet set) {
  return *SW_FOR_INSTRUCTION_SET(set, CompiledCtc<T>::kKernels);
}

template const CtcKernels<float>& ctc_kernels(InstructionSet set);
template const CtcKernels<double>& ctc_kernels(InstructionSet set);

}  // namespace stridewise::cpu
#endif
