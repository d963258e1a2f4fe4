// Formulas whose result is one of their operands.

struct Minimum {
  static constexpr FormulaInfo kInfo{"minimum", Domain::Ordering, "input other",
                                     "The lesser of input and other; NaN if either is."};
  template <class V>
  static V apply(V a, V b) {
    return min(a, b);
  }
};

struct Maximum {
  static constexpr FormulaInfo kInfo{"maximum", Domain::Ordering, "input other",
                                     "The greater of input and other; NaN if either is."};
  template <class V>
  static V apply(V a, V b) {
    return max(a, b);
  }
};

struct Clamp {
  static constexpr FormulaInfo kInfo{"clamp", Domain::Ordering};
  template <class V>
  static V apply(V x, V least, V most) {
    return min(max(x, least), most);
  }
};

struct ClampMinWins {
  static constexpr FormulaInfo kInfo{"clamp_min_wins", Domain::Ordering};
  template <class V>
  static V apply(V x, V least, V most) {
    return max(min(x, most), least);
  }
};

struct Where {
  static constexpr FormulaInfo kInfo{.name = "where", .domain = Domain::Wrapping, .bools = 0b10};
  template <class V>
  static V apply(V condition, V yes, V no) {
    return select(equal(condition, V(0)), no, yes);
  }
};

struct Fill {
  static constexpr FormulaInfo kInfo{"fill", Domain::Wrapping};
  template <class V>
  static V apply(V value) {
    return value;
  }
};

using ChoicesMap = FormulaList<Minimum, Maximum, Clamp, ClampMinWins, Where, Fill>;
