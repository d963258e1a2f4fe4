// Softmaxes.
//
// `row.max(f)` and `row.sum(f)` fold f(inputs...) over the row. `row.write(f)` writes it to the
// output, and comes last. `sum_and_keep` also remembers the terms, for `write_kept`;
// a formula that uses it says so in `kKeeps`.

struct Softmax {
  static constexpr FormulaInfo kInfo{"softmax"};
  static constexpr int kInputs = 1;
  static constexpr bool kKeeps = true;
  template <class Row>
  static void apply(Row& row) {
    using V = typename Row::Value;
    const ExpBelowPeak<V> weight(row.max([](V x) { return x; }));
    const V total = row.sum_and_keep([&](V x) { return weight(x); });
    const V inverse = V(1) / total;
    // One correction makes the product as good as a division, so a lone weight gives exactly 1.
    row.write_kept([&](V kept) {
      const V guess = kept * inverse;
      return fma(fma(guess, -total, kept), inverse, guess);
    });
  }
};

using SoftmaxesRows = FormulaList<Softmax>;
