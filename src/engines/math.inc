// Math functions, written in the formula vocabulary so that every device gets the same algorithm.
// Included inside a namespace that defines the vocabulary: once for each CPU target and once for
// the tracer. tools/fit_coefficients.py derives the coefficients; tests/python/test_accuracy.py
// checks the bounds.

template <class V>
inline constexpr bool kSingle = std::is_same_v<typename V::Lane, float>;

// A constant that differs between f32 and f64.
template <class V>
V by_precision(double single, double twice) {
  return V(kSingle<V> ? single : twice);
}

// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest>
V polynomial(V x, double c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return V(c0);
  } else {
    return fma(polynomial(x, rest...), x, V(c0));
  }
}

template <class V>
auto is_nan(V x) {
  return !equal(x, x);
}

// Below minus this, e^x is under 2^-8 of the smallest denormal.
template <class V>
V exp_reach() {
  return by_precision<V>(110, 752);
}

// The integer nearest to x / ln 2. The first sum is so large that it has no fraction bits.
template <class V>
V binary_exponent(V x) {
  const V shifter = by_precision<V>(0x1.8p23, 0x1.8p52);
  return fma(x, V(1.4426950408889634), shifter) - shifter;
}

// x - n ln 2. The first step is exact.
template <class V>
V minus_ln2_times(V x, V n) {
  return fma(n, by_precision<V>(1.904654299957768e-9, -2.3190468138462996e-17),
             fma(n, V(-0.6931471805599453), x));
}

// e^r - 1 for |r| <= ln(2) / 2. Callers add the 1 inside a later fma, which saves a rounding.
template <class V>
V expm1_reduced(V r) {
  if constexpr (kSingle<V>) {
    return fma(r * r,
               polynomial(r, 0.499999934, 0.166665201, 0.0416683945, 0.0083687816, 0.00138144544),
               r);
  } else {
    return fma(r * r,
               polynomial(r, 0.5, 0.16666666666666684, 0.041666666666666089, 0.0083333333333169151,
                          0.0013888888889117341, 0.00019841269896684993, 2.4801586924496101e-5,
                          2.7557234555267463e-6, 2.75575828638535e-7, 2.5112145572985625e-8,
                          2.082652053789777e-9),
               r);
  }
}

// e^x for x <= 0, within 1 ulp; results below the smallest normal number are 0.
template <class V>
V exp_nonpositive(V x) {
  const V least = by_precision<V>(-86.9, -707.9);
  const V bounded = at_least(x, least);
  const V n = binary_exponent(bounded);
  const V power = select(x < least, V(0), power_of_two(n));
  return fma(expm1_reduced(minus_ln2_times(bounded, n)), power, power);
}

// e^x times a factor that depends on `peak` alone, for x <= peak: about 1 at the peak, and within
// 1 ulp. Rounding x - peak would cost up to 32 ulp, so a small peak comes off the binary exponent
// instead. For a large one the difference is exact wherever the result is not 0.
template <class V>
struct ExpBelowPeak {
  explicit ExpBelowPeak(V peak)
      : shift(select(abs(peak) < V(2) * exp_reach<V>(), V(0), peak)),
        least(peak - shift - exp_reach<V>()),
        exponent(binary_exponent(peak - shift)) {}

  V operator()(V x) const {
    const V shifted = x - shift;
    const V bounded = at_least(shifted, least);
    const V n = binary_exponent(bounded);
    // Scaling a zero is fast, while an underflow takes a microcode assist.
    const V mantissa =
        select(shifted < least, V(0), V(1) + expm1_reduced(minus_ln2_times(bounded, n)));
    return scale(mantissa, n - exponent);
  }

  V shift;
  V least;
  V exponent;
};

// numerator / denominator * 2^exponent, for a denominator near 1 and an exponent of at most 0.
template <class V>
struct Quotient {
  V value() const { return scale(numerator / denominator, exponent); }
  // The product, also where the value itself would lose bits as a denormal: whatever is small comes
  // in last.
  V times(V factor) const {
    const auto small = abs(numerator) < V(0.25);
    const V head = at_least(exponent, V(-100));
    const V first = select(small, factor, numerator) * power_of_two(head) / denominator;
    return scale(first * select(small, numerator, factor), exponent - head);
  }

  V numerator;
  V denominator;
  V exponent;
};

// x / (1 + e^t), for t = high + low with |low| <= ulp(high); within 2 ulp.
//
// With e^t = 2^n (1 + q), both sides are scaled by 2^-max(n, 0), so nothing overflows, and the
// denominator a + b + a q is rounded once.
template <class V, class... Low>
Quotient<V> over_one_plus_exp(V x, V high, Low... low) {
  // Beyond this, even a product with the largest number is 0.
  const V reach = by_precision<V>(200, 1465);
  const V t = at_most(at_least(high, V(-45)), reach);
  const V n = binary_exponent(t);
  const V q = expm1_reduced((minus_ln2_times(t, n) + ... + low));
  const V a_exponent = at_most(n, V(0));
  const V b_exponent = a_exponent - n;
  const V a = power_of_two(a_exponent);
  const V b = power_of_two(at_least(b_exponent, V(-100)));
  const V sum = a + b;
  const V denominator = sum + fma(a, q, b - (sum - a));
  // Times zero, so that an infinite x gives NaN as the plain quotient does.
  return {select(reach < high, x * V(0), x), denominator, b_exponent};
}

template <class V>
Quotient<V> silu(V x) {
  return over_one_plus_exp(x, -x);
}

// -a Phi(-a) for a >= 0, with Phi the normal distribution; accurate far into the tail.
//
// 2 Phi(-a) = e^(-a^2 / 2) / (sqrt(pi / 2) a + 1 + a s(a) / q(a)). With one division, q stands on
// both sides of it, and the errors of Horner's rule mostly cancel.
template <class V>
V gelu_of_negated(V magnitude) {
  const V a = at_most(magnitude, by_precision<V>(15, 39));
  V s;
  V q;
  if constexpr (kSingle<V>) {
    s = polynomial(a, -0.455429635, -0.358651386, -0.133989171, -0.026891397, -0.0025182049);
    q = polynomial(a, 1.0, 1.08748301, 0.567778714, 0.171633631, 0.0300477901, 0.0025182049);
  } else {
    s = polynomial(a, -0.45542957651263483, -0.68008996837091118, -0.50480906612235565,
                   -0.24110518360118843, -0.081340278079601605, -0.020163228022301333,
                   -0.0037138131299115132, -0.00050238341038696228, -4.7940214034956837e-05,
                   -2.9343551992009556e-06, -8.8585332596457899e-08);
    q = polynomial(a, 1.0, 1.7932733903500352, 1.5937298605009551, 0.91258148636470987,
                   0.3710513952752187, 0.11200472859914665, 0.025570297182269874,
                   0.0044168451800996846, 0.00056702918032427917, 5.175703240487241e-5,
                   3.0453804489039879e-6, 8.8585332596457905e-8);
  }
  const V half = V(-0.5) * a;
  const V numerator = half * q;
  const V factor = numerator / fma(numerator, V(-2.5066282746310007), fma(a, s, q));

  // The square is never rounded on its own: n ln 2 comes off inside the fma.
  const V n = binary_exponent(half * a);
  const V ln2_head = V(0.693145751953125);  // 15 bits, so its product with n is exact
  const V r = fma(n, V(-1.4286068203094173e-6), fma(half, a, n * -ln2_head));
  return scale(fma(factor, expm1_reduced(r), factor), n);
}
