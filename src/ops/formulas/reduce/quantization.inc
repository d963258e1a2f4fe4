// What quantisation reduces.

// The element of the largest magnitude, with its sign. The state is a value and its position. NaN
// beats every number, and the first of equals wins.
struct Peak {
  static constexpr FormulaInfo kInfo{.name = "peak", .positional = true};
  static constexpr int kPlanes = 2;
  template <class V>
  static Values<V, 2> identity() {
    return {V(0), V(std::numeric_limits<typename V::Lane>::max())};
  }
  template <class V>
  static Values<V, 2> lift(V x, V position) {
    return {x, position};
  }
  template <class V>
  static Values<V, 2> merge(const Values<V, 2>& a, const Values<V, 2>& b) {
    const auto earlier = equal(abs(a[0]), abs(b[0])) & (b[1] < a[1]);
    const auto b_wins = (abs(a[0]) < abs(b[0])) | earlier | is_nan(b[0]);
    return {select(b_wins, b[0], a[0]), select(b_wins, b[1], a[1])};
  }
  template <class V>
  static V finish(const Values<V, 2>& state) {
    return state[0];
  }
};

using QuantizationReduce = FormulaList<Peak>;
