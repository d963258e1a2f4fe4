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
  step->summary = text("reduce by ", fold.name, " in ", fold.compute, "\n  ", loop);
  Reduction reduction{fold, {}, false, {}, loop.kept, loop.reduced, problem.scalars};
  for (const View& view : problem.inputs) reduction.inputs.push_back(operand_of(view));
  for (const View& view : problem.outputs) reduction.outputs.push_back(operand_of(view));
  add_passes(*step, target, std::move(reduction));
  return step;
}

}  // namespace stridewise::gpu
