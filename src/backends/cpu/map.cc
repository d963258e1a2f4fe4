// The map engine on the CPU.

#include "backends/cpu/steps.h"
#include "backends/cpu/streams.h"
#include "backends/cpu/sweep.h"

namespace stridewise::cpu {
namespace {

// Rows too short for a kernel are best joined, if the output lets them.
bool joins_rows(const ElementLoop& loop) {
  return !loop.transposes && loop.columns.extent < 32 && loop.rows.extent >= 16 &&
         loop.rows.strides_bytes[0] == loop.columns.extent * loop.columns.strides_bytes[0];
}

// Moving the elements takes as long as about twenty operations.
double cycles_per_element(const Formula& formula, DType compute) {
  return 0.175 * static_cast<double>(size_of(compute)) *
         std::max(1.0, formula.info.operations / 20.0);
}

int64_t tile_elements(const ElementLoop& loop, const Streams& streams, const Settings& settings) {
  // Transposing tiles are large, for long runs on both sides; other staged ones stay in L1.
  if (loop.transposes) return 16384;
  if (streams.staged_bytes() > 0) return 2048;
  // The rest only divide the work: one tile for each thread if that comes out even, else many.
  const int64_t rows = loop.outer.count() * loop.rows.extent;
  const int64_t share = round_up(divide_up(rows * loop.columns.extent, settings.threads), 64);
  const bool even = rows == 1 || (loop.outer.axes.empty() && rows % settings.threads == 0);
  return even ? std::max<int64_t>(share, 8192) : 8192;
}

class MapStep final : public Step {
 public:
  MapStep(const MapProblem& problem, const ElementLoop& loop, const Settings& settings)
      : formula_(*problem.formula),
        compute_(problem.compute),
        set_(instruction_set_of(settings)),
        kernel_(map_kernel(set_, formula_, compute_)),
        joined_(joins_rows(loop)),
        streams_(problem.outputs, problem.inputs, compute_, loop.rows, loop.columns, set_, joined_,
                 formula_.info.bools),
        sweep_(loop, tile_elements(loop, streams_, settings),
               cycles_per_element(formula_, compute_), settings) {
    streams_.reserve(sweep_.tile_rows(), sweep_.tile_columns(), scratch_);
    for (int s = 0; s < loop.outer.streams; ++s) {
      if (const auto bytes = sweep_.prefetch_bytes(s)) streams_.set_prefetch(s, *bytes);
    }
  }

  void run(const Frame& frame) const override {
    sweep_.for_each_tile([&](const Cursor& cursor, int64_t rows, int64_t columns, int thread) {
      streams_.with_tile(frame, cursor, rows, columns, frame.scratch + thread * scratch_.bytes(),
                         [&](const Operand* operands) {
                           kernel_(operands, joined_ ? 1 : rows,
                                   joined_ ? rows * columns : columns);
                         });
    });
  }

  int64_t scratch_bytes() const override { return sweep_.threads() * scratch_.bytes(); }

  std::string explain() const override {
    return text("map of ", formula_.info.name, " in ", compute_, streams_.explain(),
                sweep_.explain(), "\n  formula: ", formula_.trace(compute_)[0]);
  }

 private:
  const Formula& formula_;
  DType compute_;
  InstructionSet set_;
  MapKernel kernel_;
  bool joined_;
  Streams streams_;
  Sweep sweep_;
  ScratchLayout scratch_;
};

}  // namespace

StepPointer make_step(const MapProblem& problem, const Settings& settings) {
  const ElementLoop loop = plan_loop(problem);
  return std::make_unique<MapStep>(problem, joins_rows(loop) ? loop : with_long_rows(loop),
                                   settings);
}

}  // namespace stridewise::cpu
