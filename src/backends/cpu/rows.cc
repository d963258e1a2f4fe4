// The rows engine on the CPU.

#include "engines/rows.h"

#include "backends/cpu/steps.h"
#include "backends/cpu/streams.h"

namespace stridewise::cpu {
namespace {

constexpr int kMaxScalars = 8;

// Whether to take a row in each lane: for short rows, and for longer ones if that spares a
// transposition.
bool suits_lanes(const RowsLoop& loop, DType input) {
  const bool crosswise = loop.rows.strides_bytes[1] == size_of(input);
  return loop.rows.extent >= 24 && loop.columns.extent <= (crosswise ? 256 : 48);
}

class RowsStep final : public Step {
 public:
  RowsStep(const RowsProblem& problem, const Settings& settings)
      : formula_(*problem.formula),
        compute_(problem.compute),
        scalars_(problem.scalars),
        diagonal_(problem.diagonal),
        set_(instruction_set_of(settings)),
        kernel_(rows_kernel(set_, formula_, compute_)),
        loop_(plan_loop(problem)),
        across_(!diagonal_ && suits_lanes(loop_, problem.inputs[0].dtype)),
        streams_({&problem.output, 1}, problem.inputs, compute_,
                 across_ ? loop_.columns : loop_.rows, across_ ? loop_.rows : loop_.columns, set_),
        tiles_(loop_.outer) {
    const int64_t columns = loop_.columns.extent;
    tile_rows_ = std::max<int64_t>(1, 8192 / columns);
    if (across_) {
      tile_rows_ = round_up(divide_up(tile_rows_, 4), kBlockBytes / size_of(compute_));
    } else if (const int64_t bytes = streams_.staged_bytes(); bytes > 0) {
      // Rows that run across memory are staged many at a time, so as to use whole cache lines.
      tile_rows_ = std::clamp<int64_t>((16 << 20) / (bytes * columns), 1, round_up(tile_rows_, 32));
    }
    tile_rows_ = std::min(tile_rows_, loop_.rows.extent);
    tiles_.axes.push_back(loop_.rows.in_steps_of(tile_rows_));
    threads_ = threads_for(settings, tiles_.count(), static_cast<double>(problem.output.count()));
    if (across_) {
      streams_.reserve(columns, tile_rows_, scratch_);
      kept_ = scratch_.reserve(2 * columns * kBlockBytes);
    } else {
      streams_.reserve(tile_rows_, columns, scratch_);
      if (kernel_.keeps) kept_ = scratch_.reserve(columns * size_of(compute_) + kBlockBytes);
    }
  }

  void run(const Frame& frame) const override {
    double scalars[kMaxScalars];
    for (size_t i = 0; i < scalars_.size(); ++i) scalars[i] = frame.real(scalars_[i]);
    const int64_t columns = loop_.columns.extent;
    const int row_index = tiles_.streams - 1;
    const Schedule schedule = diagonal_ ? Schedule::Queued : Schedule::Even;
    parallel_for(threads_, tiles_.count(), schedule, [&](int64_t begin, int64_t end, int thread) {
      std::byte* scratch = frame.scratch + thread * scratch_.bytes();
      Cursor cursor(tiles_, begin);
      for (int64_t task = begin; task < end; ++task, cursor.advance()) {
        const int64_t rows =
            std::min(tile_rows_, loop_.rows.extent - cursor.index(-1) * tile_rows_);
        const int64_t visible =
            diagonal_ ? cursor.offset_bytes(row_index) + *diagonal_ + 1 : columns;
        const auto run_kernel = [&](const Operand* operands) {
          (across_ ? kernel_.across
                   : kernel_.along)({operands, scalars, rows, columns, visible,
                                     loop_.rows.strides_bytes[row_index], scratch + kept_});
        };
        streams_.with_tile(frame, cursor, across_ ? columns : rows, across_ ? rows : columns,
                           scratch, run_kernel);
      }
    });
  }

  int64_t scratch_bytes() const override { return threads_ * scratch_.bytes(); }

  std::string explain() const override {
    Nest rows = loop_.outer;
    rows.axes.push_back(loop_.rows);
    return text("rows of ", formula_.info.name, " in ", compute_, streams_.explain(),
                "\n  merged axes ", rows, " of rows of ", loop_.columns.extent,
                diagonal_ ? text(", cut at diagonal ", *diagonal_) : "", "; tiles of ", tile_rows_,
                across_ ? " rows, one in each lane" : " rows",
                describe_work(set_, tiles_.count(), threads_),
                "\n  formula: ", formula_.trace(compute_)[0]);
  }

 private:
  const Formula& formula_;
  DType compute_;
  std::vector<Place> scalars_;
  std::optional<int64_t> diagonal_;
  InstructionSet set_;
  RowsKernel kernel_;
  RowsLoop loop_;
  bool across_;
  Streams streams_;
  Nest tiles_;
  int64_t tile_rows_;
  int threads_;
  ScratchLayout scratch_;
  int64_t kept_ = 0;
};

}  // namespace

StepPointer make_step(const RowsProblem& problem, const Settings& settings) {
  return std::make_unique<RowsStep>(problem, settings);
}

}  // namespace stridewise::cpu
