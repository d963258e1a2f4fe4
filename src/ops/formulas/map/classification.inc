// What the classification losses compute element by element.

// A target's class counted from `first`, or a negative number; and whether it counts.
struct CountedTarget {
  static constexpr FormulaInfo kInfo{"counted_target", Domain::Integers};
  template <class V>
  static Values<V, 2> apply(V target, V ignored, V classes, V first) {
    const auto skipped = (target < V(0)) | !(target < classes) | equal(target, ignored);
    return {select(skipped, V(-1), target - first), select(skipped, V(0), V(1))};
  }
};

// A sample that does not count gives 0, whatever its values.
struct CountedShare {
  static constexpr FormulaInfo kInfo{"counted_share"};
  template <class V>
  static V apply(V counted, V sign, V weight, V value, V divisor) {
    return select(equal(counted, V(0)), V(0), sign * weight * value / divisor);
  }
};

struct ProbabilityError {
  static constexpr FormulaInfo kInfo{"probability_error"};
  template <class V>
  static V apply(V probability, V target, V rows) {
    return (probability - target) / rows;
  }
};

struct LossFromSum {
  static constexpr FormulaInfo kInfo{.name = "loss_from_sum", .operations = 25};
  template <class V>
  static V apply(V sum, V predicted) {
    return log(sum) - predicted;
  }
};

struct SoftmaxFromSum {
  static constexpr FormulaInfo kInfo{.name = "softmax_from_sum", .operations = 30};
  template <class V>
  static V apply(V x, V peak, V sum) {
    // Rounding the difference would cost up to 32 ulp, so Knuth's two-sum recovers what it lost.
    const V high = x - peak;
    const V part = high - x;
    const V low = (x - (high - part)) - (peak + part);
    return exp(high, select(abs(high) < exp_reach<V>(), low, V(0))) / sum;
  }
};

using ClassificationMap =
    FormulaList<CountedTarget, CountedShare, ProbabilityError, LossFromSum, SoftmaxFromSum>;
