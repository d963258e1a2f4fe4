// Routing among experts.

// An expert's affinity, and the biased score by which it is chosen.
struct RouterScores {
  static constexpr FormulaInfo kInfo{"router_scores"};
  template <class V>
  static Values<V, 2> apply(V logit, V bias) {
    const V affinity = sigmoid(logit);
    return {affinity, affinity + bias};
  }
};

struct RouterWeight {
  static constexpr FormulaInfo kInfo{"router_weight"};
  template <class V>
  static V apply(V affinity, V total, V factor) {
    return factor * (affinity / (total + V(1e-9)));
  }
};

using RoutingMap = FormulaList<RouterScores, RouterWeight>;
