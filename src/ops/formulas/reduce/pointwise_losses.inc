// The sums and means of the pointwise losses' terms.

#include "ops/formulas/map/pointwise_losses.inc"

struct SquaredErrorSum : DividedSum {
  static constexpr FormulaInfo kInfo{"squared_error_sum"};
  template <class V>
  static Values<V, 1> lift(V x, V target) {
    return {SquaredError::apply(x, target, V(1))};
  }
};

// The mean divides by the sum of the weights, of which the fold saw so many `copies`. With 0 of
// them, the result is the sum.
struct WeightedSquaredErrorSum : Sums<2> {
  static constexpr FormulaInfo kInfo{"weighted_squared_error_sum"};
  template <class V>
  static Values<V, 2> lift(V x, V target, V weight) {
    return {SquaredError::apply(x, target, weight), weight};
  }
  template <class V>
  static V finish(const Values<V, 2>& sums, V copies) {
    return (sums[0] + V(0)) / select(equal(copies, V(0)), V(1), sums[1] / copies + V(0));
  }
};

// The factor of such a mean.
struct InverseSum : Sums<1> {
  static constexpr FormulaInfo kInfo{"inverse_sum"};
  template <class V>
  static V finish(const Values<V, 1>& sum) {
    return V(1) / (sum[0] + V(0));
  }
};

struct SmoothL1Sum : DividedSum {
  static constexpr FormulaInfo kInfo{"smooth_l1_sum"};
  template <class V>
  static Values<V, 1> lift(V x, V target, V beta) {
    return {SmoothL1::apply(x, target, beta)};
  }
};

struct DivergenceSum : DividedSum {
  static constexpr FormulaInfo kInfo{"divergence_sum"};
  template <class V>
  static Values<V, 1> lift(V x, V target) {
    return {Divergence::apply(x, target)};
  }
};

struct LogDivergenceSum : DividedSum {
  static constexpr FormulaInfo kInfo{"log_divergence_sum"};
  template <class V>
  static Values<V, 1> lift(V x, V log_target) {
    return {LogDivergence::apply(x, log_target)};
  }
};

using PointwiseLossesReduce = FormulaList<SquaredErrorSum, WeightedSquaredErrorSum, InverseSum,
                                          SmoothL1Sum, DivergenceSum, LogDivergenceSum>;
