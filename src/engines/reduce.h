// The reduce engine: maps elements to states, folds those over any set of axes, and finishes.
//
// A formula (src/ops/formulas/reduce) has these parts, each a template on the value type V:
//
//   kPlanes                     how many values a state has: State is Values<V, kPlanes>
//   State lift(V x, V y, ...)   one parameter for each input, and a last one for the position if
//                               kInfo.positional. Without `lift`, the one input is the state.
//   State merge(State a, State b)
//   State identity()
//   V finish(State, V s, ...)   one parameter for each scalar; Values<V, n> for several outputs
//
// States merge as a balanced binary tree. `a` starts at a lower position than `b`, though their
// elements may interleave. `a` is the identity only if `b` is too, and merging with the identity
// must change no result, because a back end may skip that.
//
// engines/folds.inc has bases that bring all but `lift`, and whose compiled code is shared:
//
//   struct WeightedMean : Sums<2> {
//     static constexpr FormulaInfo kInfo{"weighted_mean"};
//     template <class V> static Values<V, 2> lift(V x, V w) { return {x * w, w}; }
//     template <class V> static V finish(const Values<V, 2>& sums) { return sums[0] / sums[1]; }
//   };
#pragma once

#include <vector>

#include "core/bindings.h"
#include "engines/formula.h"
#include "engines/nest.h"

namespace stridewise {

// The most inputs, outputs, planes or scalars of a reduction.
inline constexpr int kMaxFoldValues = 6;

// The inputs have one shape (see View::expanded), any strides and dtypes, and may be numbers. The
// first decides the order of the loops, so it should be the largest. The outputs have that shape
// with extent 1 on the axes to fold; there may be fewer of them than `finish` has results. An
// element's position is its index along the folded axis when there is just one.
struct ReduceProblem {
  const Formula* formula = nullptr;
  DType compute = DType::F32;
  std::vector<View> outputs;
  std::vector<View> inputs;
  std::vector<Place> scalars = {};
  // For a search: a state that is not 0 is the last, so a back end may leave the rest unread.
  bool ends_when_found = false;
};

// The number of elements behind each output element, as a scalar for `finish`.
Place folded_count(const Layout& output, const Layout& input);

// The streams are the inputs, then the outputs.
struct ReduceLoop {
  Nest kept;
  Nest reduced;
};

ReduceLoop plan_loop(const ReduceProblem& problem);

std::ostream& operator<<(std::ostream& stream, const ReduceLoop& loop);

}  // namespace stridewise
