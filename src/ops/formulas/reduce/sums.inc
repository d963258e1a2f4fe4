// Sums and products.

struct Sum : Sums<1> {
  static constexpr FormulaInfo kInfo{"sum", Domain::All};
};

struct Mean : DividedSum {
  static constexpr FormulaInfo kInfo{"mean"};
};

struct Dot : Sums<1> {
  static constexpr FormulaInfo kInfo{"dot", Domain::All};
  template <class V>
  static Values<V, 1> lift(V a, V b) {
    return {a * b};
  }
};

struct Prod {
  static constexpr FormulaInfo kInfo{"prod", Domain::All};
  static constexpr int kPlanes = 1;
  template <class V>
  static Values<V, 1> identity() {
    return {V(1)};
  }
  template <class V>
  static Values<V, 1> merge(const Values<V, 1>& a, const Values<V, 1>& b) {
    return {a[0] * b[0]};
  }
  template <class V>
  static V finish(const Values<V, 1>& state) {
    return state[0];
  }
};

using SumsReduce = FormulaList<Sum, Mean, Dot, Prod>;
