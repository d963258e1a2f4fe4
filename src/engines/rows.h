// The rows engine: a formula folds each row, then rewrites it.
//
// A formula has `kInfo`, a RowShape `kShape`, and `template <class Row> static void apply(Row&)`,
// in which V is `typename Row::Value`. The row offers:
//
//   row.max(f), row.sum(f)  a pass that folds f(at) over the row. Where f gives Values<V, n>, with
//                           n up to kMaxRowFolds, so does the pass.
//   row.write(f)            the last pass. f(at) gives a value for each output and then a term for
//                           each total: a V, or Values<V, n>.
//   row.input(i)            the row's value of a row input
//   row.output(i, value)    sets its value of a row output
//   row.length()
//
// f is a generic lambda, and `at` stands for an element:
//
//   at[i]           its value in an input, loaded anew at each mention
//   at.position()   its column less the row's origin. They are subtracted as integers, so this is
//                   0 at the origin alone however long the row, and exact within 2^23 columns of
//                   it.
//   at.keep(value)  returns the value, which at.kept() gives again in later passes
//
// An operator includes engines/row_tracer.h, and names its formula as tracer::kRows<F>.
#pragma once

#include <optional>
#include <vector>

#include "core/bindings.h"
#include "engines/formula.h"
#include "engines/nest.h"

namespace stridewise {

inline constexpr int kMaxRowFolds = 6;

// How many operands of each kind a formula has.
struct RowShape {
  int inputs = 1;
  int outputs = 1;
  int row_outputs = 0;
  int totals = 0;
  bool keeps = false;  // it uses `keep`
};

struct RowFormula : Formula {
  RowShape shape;
};

// Rows lie along the last axis, and may be empty. There is at least one.
//
// Of its outputs, row outputs and totals, a problem may each list fewer than the formula has; the
// last ones are then dropped. All operands but the totals number less than kMaxStreams.
struct RowsProblem {
  const RowFormula* formula = nullptr;
  DType compute = DType::F32;
  // These have one shape. An output may be exactly an input. The first input guides the strategy.
  std::vector<View> outputs = {};
  std::vector<View> inputs = {};
  // These lack the last axis. An input, of any dtype or a number, need only broadcast to the rest.
  std::vector<View> row_outputs = {};
  std::vector<View> row_inputs = {};
  // Integers that broadcast likewise, or else 0. Any value is safe: no address comes from it.
  std::optional<View> origin = {};
  // These have only the last axis, and get the sums of terms over all rows. Up to 32 rows are added
  // in turn, and those sums pairwise, in an order that does not depend on the number of threads.
  std::vector<View> totals = {};
  // If set, row i along the second last axis ends after column i + diagonal: the formula sees no
  // more of it, and the rest of each output row is zero.
  std::optional<int64_t> diagonal = {};
};

// The streams are the outputs, the inputs, and then those that are named here.
struct RowsLoop {
  Nest rows;  // at least one axis
  Axis columns;
  int first_input = 0;
  int first_row_output = 0;
  int first_row_input = 0;
  int origin = 0;     // if there is one
  int row_index = 0;  // what the diagonal goes by
};

RowsLoop plan_loop(const RowsProblem& problem);

}  // namespace stridewise
