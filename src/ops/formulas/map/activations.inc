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
