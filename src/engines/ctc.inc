// The arithmetic of the CTC engine. Included after math.inc, for each CPU target and the tracer.
//
// A path's probability soon underflows, and the usual cure is to keep its logarithm. But that
// reaches the thousands, where f32 resolves only 1e-4, and a sum then takes three exps and a log.
// A probability with an exponent of its own keeps its relative precision, and sums need neither.

// mantissa * 2^exponent. The exponent is whole, or -inf for 0. The mantissa is near 1, or NaN.
template <class V>
struct Wide {
  V mantissa;
  V exponent;
};

template <class V>
Wide<V> wide_exp(V x) {
  // Beyond this, x has few fraction bits, and the reduction would fail.
  const auto huge = by_precision<V>(0x1p20, 0x1p49) < abs(x);
  const V n = binary_exponent(select(huge | is_nan(x), V(0), x));
  return {select(huge, V(1), V(1) + expm1_reduced(minus_ln2_times(x, n))),
          select(huge, x * V(1.4426950408889634), n)};
}

template <class V>
V wide_log(const Wide<V>& x) {
  return fma(x.exponent, V(0.6931471805599453), log(x.mantissa));
}

// As an ordinary number. One that is nearly denormal gives 0, since underflow is slow.
template <class V>
V narrowed(const Wide<V>& x) {
  const V least = by_precision<V>(-118, -1014);
  const V exponent = at_most(at_least(x.exponent, least), by_precision<V>(140, 1040));
  return select(x.exponent < least, V(0), scale(x.mantissa, exponent));
}

template <class V>
Wide<V> wide_sum(const Wide<V>& a, const Wide<V>& b) {
  const auto ascends = a.exponent < b.exponent;
  // Two zeros have no difference. Taking it as 0 keeps their mantissa away from the denormals.
  const V gap = select(equal(a.exponent, b.exponent), V(0), -abs(a.exponent - b.exponent));
  return {fma(select(ascends, a.mantissa, b.mantissa), power_of_two(at_least(gap, V(-100))),
              select(ascends, b.mantissa, a.mantissa)),
          at_least(a.exponent, b.exponent)};
}

// A sum of up to three states, times a probability from wide_exp. The mantissa of a state
// is in [1/4, 4), so the product's is in (1/6, 18), and one shift brings it back.
template <class V>
Wide<V> emit(const Wide<V>& sum, const Wide<V>& probability) {
  const V product = sum.mantissa * probability.mantissa;
  const V shift = select(product < V(0.25), V(4), select(product < V(4), V(0), V(-4)));
  return {product * power_of_two(shift), sum.exponent + probability.exponent - shift};
}

// A blank, and the label that follows it in the direction of the sweep.
template <class V>
struct StatePair {
  Wide<V> blank;
  Wide<V> label;
};

// What flows into a pair from the last frame. `neighbour` is the label on the blank's other side,
// from which a path may skip the blank unless `repeats` is 1, for two equal labels.
template <class V>
StatePair<V> inflow(const StatePair<V>& own, const Wide<V>& neighbour, V repeats) {
  const Wide<V> blank = wide_sum(own.blank, neighbour);
  const auto skips = equal(repeats, V(0));
  return {blank, wide_sum(own.label, Wide<V>{select(skips, blank.mantissa, own.blank.mantissa),
                                             select(skips, blank.exponent, own.blank.exponent)})};
}

// The share of all paths that pass through a state. `inverse` is 1 over their total.
template <class V>
V share_of_paths(const Wide<V>& alpha, const Wide<V>& beta, const Wide<V>& inverse) {
  return narrowed(Wide<V>{alpha.mantissa * beta.mantissa * inverse.mantissa,
                          alpha.exponent + beta.exponent + inverse.exponent});
}
