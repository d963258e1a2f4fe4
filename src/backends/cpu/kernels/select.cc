// The select engine's passes over a row.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/select.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

template <class T>
struct CompiledSelect {
  using V = Vec<T>;
  static constexpr int64_t kWidth = kLanes<T>;

  static HWY_FLATTEN T peak(const T* values, int64_t count) {
    V best = load(values);
    for (const T* at = values; at < values + count; at += 4 * kWidth) {
      best = max(best, max(max(load(at), load(at + kWidth)),
                           max(load(at + 2 * kWidth), load(at + 3 * kWidth))));
    }
    return first_lane(max_of_lanes(best));
  }

  static HWY_FLATTEN int64_t find(const T* values, int64_t start, int64_t count, T low, T high) {
    Condition<T> passed = first_lanes<T>(start % kWidth);
    for (int64_t i = start - start % kWidth; i < count; i += kWidth) {
      const V x = load(values + i);
      const Condition<T> found = !(passed | (x < V(low)) | (V(high) < x));
      if (any_lane(found)) return i + hn::FindFirstTrue(Tag<T>{}, found.raw);
      passed = first_lanes<T>(0);
    }
    return count;
  }

  static HWY_FLATTEN void weigh(const T* values, int64_t count, T peak, T factor, T* weights) {
    for (int64_t i = 0; i < count; i += kWidth) {
      store(exp_nonpositive((load(values + i) - V(peak)) * V(factor)), weights + i);
    }
  }

  // Short sums in vectors, and their total in f64.
  static HWY_FLATTEN Mass mass(const T* weights, int64_t count, T least) {
    Mass result{0, 0};
    for (int64_t start = 0; start < count; start += 64 * kWidth) {
      V totals[2] = {V(0), V(0)};
      for (int64_t i = start; i < HWY_MIN(count, start + 64 * kWidth); i += 2 * kWidth) {
        for (int v = 0; v < 2; ++v) {
          const V weight = load(weights + i + v * kWidth);
          const Condition<T> below = weight < V(least);
          totals[v] = totals[v] + select(below, V(0), weight);
          result.count += kWidth - hn::CountTrue(Tag<T>{}, below.raw);
        }
      }
      result.weight += first_lane(sum_of_lanes(totals[0] + totals[1]));
    }
    return result;
  }

  static constexpr SelectKernels<T> kKernels{&peak, &find, &weigh, &mass};
};

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

template <class T>
const SelectKernels<T>& select_kernels(InstructionSet set) {
  return *SW_FOR_INSTRUCTION_SET(set, CompiledSelect<T>::kKernels);
}

template const SelectKernels<float>& select_kernels(InstructionSet set);
template const SelectKernels<double>& select_kernels(InstructionSet set);

}  // namespace stridewise::cpu
#endif
