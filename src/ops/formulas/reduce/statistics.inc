// Reductions whose state is kept relative to a value that moves with the data.

struct LogSumExp : PeakAndTotal {
  static constexpr FormulaInfo kInfo{"logsumexp"};
  template <class V>
  static Values<V, 2> lift(V x) {
    return {x, V(1)};
  }
  template <class V>
  static V finish(const Values<V, 2>& state) {
    return state[0] + log(state[1]);
  }
};

// The state is a count, a mean in two parts, and the sum of squared deviations from that mean.
//
// Groups merge by Chan's rule. The mean's second part holds what rounding took from the first:
// without it, the distance between two means would be only as exact as their size allows, and a
// large mean would cost the variance its digits.
struct Moments {
  static constexpr FormulaInfo kInfo{"moments"};
  static constexpr int kPlanes = 4;
  template <class V>
  static Values<V, 4> identity() {
    return {V(0), V(0), V(0), V(0)};
  }
  template <class V>
  static Values<V, 4> lift(V x) {
    return {V(1), x, V(0), V(0)};
  }
  template <class V>
  static Values<V, 4> merge(const Values<V, 4>& a, const Values<V, 4>& b) {
    const V count = a[0] + b[0];
    // The addend only keeps 0 from being divided by 0. Unlike a select, it lets a compiler do the
    // division itself where it knows the counts.
    const V share = b[0] / (count + V(1e-30));
    const V distance = (b[1] - a[1]) + (b[2] - a[2]);
    const V mean = a[1] * (V(1) - share) + b[1] * share;
    return {count, mean, a[2] + (distance * share - (mean - a[1])),
            (a[3] + b[3]) + distance * (a[0] * share) * distance};
  }
  // The variance, or with `root` the standard deviation; and the mean.
  template <class V>
  static Values<V, 2> finish(const Values<V, 4>& state, V count, V correction, V root) {
    const V rest = select(abs(state[2]) < infinity<V>(), state[2], V(0));
    const V mean = select(equal(count, V(0)), not_a_number<V>(), state[1] + rest);
    // A mean that is not finite makes it NaN, also for one element, which nothing was merged with.
    const V variance = (state[3] + mean * V(0)) / at_least(count - correction, V(0));
    return {select(equal(root, V(0)), variance, sqrt(variance)), mean};
  }
};

using StatisticsReduce = FormulaList<LogSumExp, Moments>;
