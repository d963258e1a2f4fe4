// The select engine: draws one index from each row of logits.
#pragma once

#include "core/bindings.h"
#include "engines/nest.h"

namespace stridewise {

// Logits are [..., n]; the output and the uniform numbers are [...].
//
// A row is ordered by falling logit, and equal logits by index. Each weighs exp(logit /
// temperature). The first top_k stay, or all if that is below 1, and top_p limits their weight
// further. The result is the first whose running weight reaches `uniform` times what is left.
// With temperature 0, or a largest logit that is not finite, the result is the argmax.
struct SelectProblem {
  enum class Rule {
    Nucleus,  // what is left is the shortest run that holds top_p of the weight that stayed
    Cap,      // what is left is at most top_p of the whole row's weight
  };

  Rule rule = Rule::Nucleus;
  DType compute = DType::F32;
  View output;  // of any integer dtype
  View logits;
  View uniform;  // in [0, 1), as an earlier step has checked
  Place temperature;
  Place top_k;
  Place top_p;
};

// Walks the rows. The streams are the output, the logits and the uniform numbers.
inline Nest plan_loop(const SelectProblem& problem) {
  Nest nest = nest_of({&problem.output, &problem.logits, &problem.uniform}, problem.output.rank());
  nest.simplify();
  return nest;
}

}  // namespace stridewise
