// Norms.

struct RmsNorm {
  static constexpr FormulaInfo kInfo{"rms_norm"};
  static constexpr int kInputs = 2;
  static constexpr bool kKeeps = false;
  template <class Row>
  static void apply(Row& row) {
    using V = typename Row::Value;
    const V squares = row.sum([](V x, V /*weight*/) { return x * x; });
    const V factor = V(1) / sqrt(squares / row.length() + row.scalar(0));
    row.write([&](V x, V weight) { return x * factor * weight; });
  }
};

using NormsRows = FormulaList<RmsNorm>;
