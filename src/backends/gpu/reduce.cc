// The reduce engine on a GPU.

#include "engines/reduce.h"

#include "backends/gpu/tree.h"

namespace stridewise::gpu {

StepPointer make_step(const ReduceProblem& problem, const Settings& /*settings*/, Target& target) {
  const ReduceLoop loop = plan_loop(problem);
  const Formula* formula = problem.formula;
  const Fold fold{formula->info.name, problem.compute, formula->planes,
                  [formula, compute = problem.compute] { return formula->trace(compute); }};
  auto step = std::make_unique<Launches>();
  step->summary = text("reduce by ", fold.name, " in ", fold.compute, "\n  kept axes ", loop.kept,
                       ", reduced axes ", loop.reduced);
  add_passes(*step, target,
             {fold,
              {operand_of(problem.input)},
              false,
              operand_of(problem.output),
              loop.kept,
              loop.reduced});
  return step;
}

}  // namespace stridewise::gpu
