// The rows engine on a GPU.

#include "engines/rows.h"

#include <cstdlib>
#include <limits>

#include "backends/gpu/row_printer.h"
#include "backends/gpu/tree.h"
#include "engines/tracer.h"

namespace stridewise::gpu {
namespace {

// With more, a thread would have too few registers for its leaf.
constexpr int kMostThreads = 512;
// The least that memory delivers.
constexpr int64_t kSectorBytes = 32;

// What joins the partial results of a RowSum or a RowMax.
Fold joining(Primitive primitive, DType compute) {
  const bool sums = primitive == Primitive::RowSum;
  const auto trace = [sums, compute] {
    const auto input = [=](int i) { return tracer::make_leaf(Primitive::Input, compute, 0, i); };
    const Expression same = tracer::linearise({input(0)});
    const double identity = sums ? 0 : -std::numeric_limits<double>::infinity();
    return std::vector<Expression>{
        same,
        tracer::linearise({tracer::make_term(sums ? Primitive::Add : Primitive::Max, compute,
                                             {input(0), input(1)})}),
        same, tracer::linearise({tracer::make_leaf(Primitive::Constant, compute, identity, 0)})};
  };
  return {sums ? "row_sum" : "row_max", compute, 1, trace};
}

class RowsPlanner {
 public:
  RowsPlanner(const RowsProblem& problem, Target& target)
      : problem_(problem),
        target_(target),
        loop_(plan_loop(problem)),
        run_(run_of(problem.output.dtype)),
        leaves_(divide_up(loop_.columns.extent, run_), true) {
    loop_.outer.axes.push_back(loop_.rows);
  }

  StepPointer plan() {
    auto step = std::make_unique<Launches>();
    const int64_t rows = loop_.outer.count();
    const int64_t row_step = std::abs(stride_bits(loop_.rows, 1));
    const bool across = row_step != 0 && row_step < std::abs(stride_bits(loop_.columns, 1));
    const int64_t side_by_side = across ? kSectorBytes / size_of(problem_.inputs[0].dtype) : 1;
    int threads = kThreads;
    if (Spread(rows, leaves_.count, side_by_side).pieces > 1) {
      threads = std::min(kMostThreads, target_.device.limits().block_threads);
    }
    const Spread whole(rows, leaves_.count, side_by_side, threads);
    step->summary = text("rows of ", problem_.formula->info.name, " in ", problem_.compute,
                         "\n  merged axes ", loop_.outer, ", rows of ", loop_.columns.extent,
                         across ? ", threads across the rows" : "",
                         whole.pieces == 1 ? ", held in registers" : ", split among blocks");
    if (whole.pieces == 1) {
      step->sequence.push_back({launch(whole, threads, std::nullopt, {}, {})});
    } else {
      add_phases(*step, Spread(rows, leaves_.count, across ? 32 : 1));
    }
    return step;
  }

 private:
  void add_phases(Launches& step, const Spread& spread) {
    const DType compute = problem_.compute;
    const int64_t size = size_of(compute);
    const Expression expression = problem_.formula->trace(compute)[0];
    const Operand partial =
        take_scratch(step.kernel_scratch_bytes, compute, spread.items * spread.pieces);
    std::vector<Operand> folds;
    for (const int node : folds_of(expression)) {
      step.sequence.push_back({launch(spread, kThreads, std::ssize(folds), folds, partial)});
      folds.push_back(take_scratch(step.kernel_scratch_bytes, compute, spread.items));
      add_passes(step, target_,
                 {joining(expression.nodes[node].primitive, compute),
                  {partial},
                  true,
                  {folds.back()},
                  {2, {Axis{spread.items, {size, size}}}},
                  {2, {Axis{spread.pieces, {spread.items * size}}}}});
    }
    step.sequence.push_back({launch(spread, kThreads, std::ssize(folds), folds, partial)});
  }

  Access access(LaunchBuilder& builder, const std::string& name, int stream) const {
    builder.define(name + "_STREAM", stream);
    return {run_, stride_bits(loop_.columns, stream), stride_bits(loop_.outer, stream),
            loop_.columns.extent};
  }

  Launch launch(const Spread& spread, int threads, std::optional<int> phase,
                const std::vector<Operand>& folds, const Operand& partial) const {
    const DType compute = problem_.compute;
    LaunchBuilder builder(target_, "rows", compute, threads);
    leaves_.declare(builder);
    spread.declare(builder);
    builder.define("RUN", run_);
    builder.define("RAGGED", problem_.diagonal || loop_.columns.extent % run_ != 0);
    builder.define("ROW", loop_.outer.streams - 1);
    builder.output("output", operand_of(problem_.output), access(builder, "output", 0));
    std::vector<bool> numbers;
    for (int i = 0; i < std::ssize(problem_.inputs); ++i) {
      const View& input = problem_.inputs[i];
      const std::string name = "in" + std::to_string(i);
      numbers.push_back(is_number(input.place));
      if (numbers.back()) {
        builder.scalar(name, compute, input.place);
      } else {
        builder.input(name, operand_of(input), access(builder, name, 1 + i));
      }
    }
    for (size_t i = 0; i < problem_.scalars.size(); ++i) {
      builder.scalar("scalar" + std::to_string(i), compute, problem_.scalars[i]);
    }
    for (size_t i = 0; i < folds.size(); ++i)
      builder.input("fold" + std::to_string(i), folds[i], {});
    if (phase) builder.output("partial", partial, {});
    builder.nest("nest", loop_.outer);
    builder.number("columns", loop_.columns.extent);
    builder.number("diagonal", problem_.diagonal.value_or(loop_.columns.extent));
    builder.formula(problem_.formula->info.name,
                    [formula = problem_.formula, compute, numbers, phase] {
                      return print_row_formula(formula->trace(compute)[0], numbers, phase);
                    });
    return builder.finish(spread.blocks());
  }

  const RowsProblem& problem_;
  Target& target_;
  RowsLoop loop_;
  int run_;
  Leaves leaves_;
};

}  // namespace

StepPointer make_step(const RowsProblem& problem, const Settings& /*settings*/, Target& target) {
  return RowsPlanner(problem, target).plan();
}

}  // namespace stridewise::gpu
