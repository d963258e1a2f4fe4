// Comparisons and logic. Each result is a bool.

struct Eq {
  static constexpr FormulaInfo kInfo{.name = "eq", .domain = Domain::Wrapping, .bools = 0b1};
  template <class V>
  static V apply(V a, V b) {
    return select(equal(a, b), V(1), V(0));
  }
};

struct Ne {
  static constexpr FormulaInfo kInfo{.name = "ne", .domain = Domain::Wrapping, .bools = 0b1};
  template <class V>
  static V apply(V a, V b) {
    return select(!equal(a, b), V(1), V(0));
  }
};

struct Lt {
  static constexpr FormulaInfo kInfo{.name = "lt", .domain = Domain::Ordering, .bools = 0b1};
  template <class V>
  static V apply(V a, V b) {
    return select(a < b, V(1), V(0));
  }
};

struct Le {
  static constexpr FormulaInfo kInfo{.name = "le", .domain = Domain::Ordering, .bools = 0b1};
  template <class V>
  static V apply(V a, V b) {
    return select((a < b) | equal(a, b), V(1), V(0));
  }
};

struct LogicalAnd {
  static constexpr FormulaInfo kInfo{
      .name = "logical_and", .domain = Domain::Wrapping, .bools = 0b1};
  template <class V>
  static V apply(V a, V b) {
    return select(!(equal(a, V(0)) | equal(b, V(0))), V(1), V(0));
  }
};

struct LogicalOr {
  static constexpr FormulaInfo kInfo{
      .name = "logical_or", .domain = Domain::Wrapping, .bools = 0b1};
  template <class V>
  static V apply(V a, V b) {
    return select(!(equal(a, V(0)) & equal(b, V(0))), V(1), V(0));
  }
};

using ComparisonsMap = FormulaList<Eq, Ne, Lt, Le, LogicalAnd, LogicalOr>;
