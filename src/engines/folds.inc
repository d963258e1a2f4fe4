// Bases for reduce formulas; engines/reduce.h gives the form. Included where math.inc is.
//
// Formulas with the same `Merging` share the code that folds their states.

template <class V>
V lowest() {
  using Limits = std::numeric_limits<typename V::Lane>;
  return V(Limits::has_infinity ? -Limits::infinity() : Limits::lowest());
}

// kCount independent sums, each of which is a result.
template <int kCount>
struct Sums {
  using Merging = Sums;
  static constexpr int kPlanes = kCount;
  template <class V>
  static Values<V, kCount> identity() {
    return repeated(V(0), Planes{});
  }
  template <class V>
  static Values<V, kCount> merge(const Values<V, kCount>& a, const Values<V, kCount>& b) {
    return added(a, b, Planes{});
  }
  // A sum of negative zeros is +0, whether or not an identity took part.
  template <class V>
  static Values<V, kCount> finish(const Values<V, kCount>& sums) {
    return merge<V>(sums, identity<V>());
  }

 private:
  using Planes = std::make_index_sequence<kCount>;

  template <class V, size_t... kPlane>
  static Values<V, kCount> repeated(V x, std::index_sequence<kPlane...> /*planes*/) {
    return {(static_cast<void>(kPlane), x)...};
  }
  template <class State, size_t... kPlane>
  static State added(const State& a, const State& b, std::index_sequence<kPlane...> /*planes*/) {
    return {a[kPlane] + b[kPlane]...};
  }
};

// A sum of floats, over a scalar: 1, or what makes it a mean.
struct DividedSum : Sums<1> {
  template <class V>
  static V finish(const Values<V, 1>& sum, V divisor) {
    return (sum[0] + V(0)) / divisor;
  }
};

// The state is a peak and the sum of e^(x - peak). An element x is the state {x, 1}.
struct PeakAndTotal {
  using Merging = PeakAndTotal;
  static constexpr int kPlanes = 2;
  template <class V>
  static Values<V, 2> identity() {
    return {lowest<V>(), V(0)};
  }
  // Only the side with the lower peak is rescaled. Equal infinities count as equal numbers.
  template <class V>
  static Values<V, 2> merge(const Values<V, 2>& a, const Values<V, 2>& b) {
    const auto rises = a[0] < b[0];
    const V peak = select(rises, b[0], a[0]);
    const V gap = select(equal(a[0], b[0]), V(0), select(rises, a[0], b[0]) - peak);
    return {peak, fma(select(rises, a[1], b[1]), exp_nonpositive(gap), select(rises, b[1], a[1]))};
  }
};
