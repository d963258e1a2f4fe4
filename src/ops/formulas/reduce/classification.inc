// The mean of losses that are already weighted.

struct SumOverWeights : Sums<2> {
  static constexpr FormulaInfo kInfo{"sum_over_weights"};
  template <class V>
  static Values<V, 2> lift(V loss, V weight) {
    return {loss, weight};
  }
  template <class V>
  static V finish(const Values<V, 2>& sums) {
    return (sums[0] + V(0)) / sums[1];
  }
};

using ClassificationReduce = FormulaList<SumOverWeights>;
