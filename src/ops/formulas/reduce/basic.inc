// Sums and extremes.
//
// `lift` makes a state of an element and its position, `merge` joins two states in either order,
// and `finish` makes the result. Merging with `identity` changes nothing.

template <class V>
V lowest() {
  using Limits = std::numeric_limits<typename V::Lane>;
  return V(Limits::has_infinity ? -Limits::infinity() : Limits::lowest());
}

struct Sum {
  static constexpr FormulaInfo kInfo{"sum", Domain::All};
  static constexpr int kPlanes = 1;
  template <class V>
  static Values<V, 1> identity() {
    return {V(0)};
  }
  template <class V>
  static Values<V, 1> lift(V x, V /*position*/) {
    return {x};
  }
  template <class V>
  static Values<V, 1> merge(const Values<V, 1>& a, const Values<V, 1>& b) {
    return {a[0] + b[0]};
  }
  // A sum of negative zeros is +0, whether or not an identity took part.
  template <class V>
  static V finish(const Values<V, 1>& state) {
    return state[0] + V(0);
  }
};

struct Amax {
  static constexpr FormulaInfo kInfo{"amax", Domain::Ordering};
  static constexpr int kPlanes = 1;
  template <class V>
  static Values<V, 1> identity() {
    return {lowest<V>()};
  }
  template <class V>
  static Values<V, 1> lift(V x, V /*position*/) {
    return {x};
  }
  template <class V>
  static Values<V, 1> merge(const Values<V, 1>& a, const Values<V, 1>& b) {
    return {max(a[0], b[0])};
  }
  template <class V>
  static V finish(const Values<V, 1>& state) {
    return state[0];
  }
};

// The state is a value and its position. NaN beats every number, and the first of equals wins.
struct Argmax {
  static constexpr FormulaInfo kInfo{.name = "argmax", .domain = Domain::All, .positional = true};
  static constexpr int kPlanes = 2;
  template <class V>
  static Values<V, 2> identity() {
    return {lowest<V>(), nowhere<V>()};
  }
  template <class V>
  static Values<V, 2> lift(V x, V position) {
    return {x, position};
  }
  template <class V>
  static Values<V, 2> merge(const Values<V, 2>& a, const Values<V, 2>& b) {
    const V best = max(a[0], b[0]);
    const V from_a = select(equal(a[0], best) | is_nan(a[0]), a[1], nowhere<V>());
    return {best, select(equal(b[0], best) | is_nan(b[0]), at_most(from_a, b[1]), from_a)};
  }
  template <class V>
  static V finish(const Values<V, 2>& state) {
    return state[1];
  }

 private:
  template <class V>
  static V nowhere() {
    return V(std::numeric_limits<typename V::Lane>::max());
  }
};

using BasicReduce = FormulaList<Sum, Amax, Argmax>;
