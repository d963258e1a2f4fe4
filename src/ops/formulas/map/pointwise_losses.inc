// The terms of the losses that compare element with element, and their gradients. A gradient's
// `factor` is what the reduction multiplied each term by.

struct SquaredError {
  static constexpr FormulaInfo kInfo{"squared_error"};
  template <class V>
  static V apply(V x, V target, V weight) {
    const V difference = x - target;
    return difference * difference * weight;
  }
};

struct SquaredErrorGradient {
  static constexpr FormulaInfo kInfo{"squared_error_gradient"};
  template <class V>
  static V apply(V x, V target, V weight, V grad, V factor) {
    return (x - target) * ((weight + weight) * (grad * factor));
  }
};

struct SmoothL1 {
  static constexpr FormulaInfo kInfo{"smooth_l1"};
  template <class V>
  static V apply(V x, V target, V beta) {
    const V distance = abs(x - target);
    return select(distance < beta, V(0.5) * distance * (distance / beta), distance - V(0.5) * beta);
  }
};

struct SmoothL1Gradient {
  static constexpr FormulaInfo kInfo{"smooth_l1_gradient"};
  template <class V>
  static V apply(V x, V target, V beta, V grad, V factor) {
    const V difference = x - target;
    const V sign = select(V(0) < difference, V(1), select(difference < V(0), V(-1), difference));
    return select(abs(difference) < beta, difference / beta, sign) * (grad * factor);
  }
};

// The logarithm of 0 counts as 0, and the product is then +0.
struct Divergence {
  static constexpr FormulaInfo kInfo{"divergence"};
  template <class V>
  static V apply(V x, V target) {
    return fma(target, log(select(equal(target, V(0)), V(1), target)) - x, V(0));
  }
};

struct DivergenceGradient {
  static constexpr FormulaInfo kInfo{"divergence_gradient"};
  template <class V>
  static V apply(V target, V grad, V factor) {
    return -target * (grad * factor);
  }
};

struct LogDivergence {
  static constexpr FormulaInfo kInfo{"log_divergence"};
  template <class V>
  static V apply(V x, V log_target) {
    return exp(log_target) * (log_target - x);
  }
};

struct LogDivergenceGradient {
  static constexpr FormulaInfo kInfo{"log_divergence_gradient"};
  template <class V>
  static V apply(V log_target, V grad, V factor) {
    return DivergenceGradient::apply(exp(log_target), grad, factor);
  }
};

using PointwiseLossesMap =
    FormulaList<SquaredError, SquaredErrorGradient, SmoothL1, SmoothL1Gradient, Divergence,
                DivergenceGradient, LogDivergence, LogDivergenceGradient>;
