// Activation functions.

struct Silu {
  static constexpr FormulaInfo kInfo{.name = "silu",
                                     .operands = "input",
                                     .doc = "input * sigmoid(input).",
                                     .inplace_keyword = true};
  template <class V>
  static V apply(V x) {
    return silu(x).value();
  }
};

struct Swiglu {
  static constexpr FormulaInfo kInfo{
      .name = "swiglu", .operands = "gate up", .doc = "silu(gate) * up."};
  template <class V>
  static V apply(V gate, V up) {
    return silu(gate).times(up);
  }
};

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

// x Phi(x) = max(x, 0) - |x| Phi(-|x|), which does not cancel. As in PyTorch, -inf gives NaN.
struct Gelu {
  static constexpr FormulaInfo kInfo{"gelu"};
  template <class V>
  static V apply(V x) {
    return select(x < V(0), x * V(0), x) + gelu_of_negated(abs(x));
  }
};

// x (1 + tanh u) / 2 = x / (1 + e^(-2u)), with -2u = x (c1 + c3 x^2). An error in the exponent is
// a relative error in the result, so the exponent is carried as the sum of two numbers.
struct GeluTanh {
  static constexpr FormulaInfo kInfo{"gelu_tanh"};
  template <class V>
  static V apply(V x) {
    const V c1(-1.5957691216057308);
    const V c1_low = by_precision<V>(4.534068042105272e-8, 9.96930880911092e-17);
    const V c3(-0.07135481627260025);
    const V c3_low = by_precision<V>(-2.3988323959931355e-9, 6.175149918155315e-19);

    const V bounded = at_most(at_least(x, V(-30)), V(30));
    const V square = bounded * bounded;
    const V square_low = fma(bounded, bounded, -square);
    const V slope = fma(c3, square, c1);
    const V part = slope - c1;
    const V slope_low = (fma(c3, square, -part) + (c1 - (slope - part))) +
                        fma(c3, square_low, fma(c3_low, square, c1_low));
    const V high = bounded * slope;
    return over_one_plus_exp(x, high, fma(bounded, slope_low, fma(bounded, slope, -high))).value();
  }
};

using ActivationsMap = FormulaList<Silu, Swiglu, Gelu, GeluTanh>;
