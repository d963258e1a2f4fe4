// The gather engine on the CPU.

#include "engines/gather.h"

#include "backends/cpu/parallel.h"
#include "backends/cpu/scan.h"
#include "backends/cpu/steps.h"

namespace stridewise::cpu {
namespace {

class GatherStep final : public Step {
 public:
  GatherStep(const GatherProblem& problem, const Settings& settings)
      : problem_(problem),
        set_(instruction_set_of(settings)),
        mover_(move_kernels(set_)),
        indices_(problem.indices, set_),
        nest_(plan_loop(problem)) {
    const int64_t row_bytes = problem.table.shape[1] * size_of(problem.table.dtype);
    threads_ = threads_for(settings, nest_.count(),
                           static_cast<double>(nest_.count() * (row_bytes / 8 + 50)));
  }

  void run(const Frame& frame) const override {
    const View& table = problem_.table;
    const View& output = problem_.output;
    const int64_t rows = table.shape[0];
    if (const auto bad = indices_.find(frame, [=](int64_t i) { return i < 0 || i >= rows; })) {
      const bool is_unsigned = problem_.indices.dtype == DType::U64;
      fail(ErrorKind::Index, problem_.indices_name, ": expected indices into a table of ", rows,
           " rows, got ", is_unsigned ? text(static_cast<uint64_t>(*bad)) : text(*bad));
    }
    const ConstTile from{frame.read(table.place), table.dtype, table.strides_bytes[0],
                         table.strides_bytes[1]};
    const std::byte* indices = frame.read(problem_.indices.place);
    std::byte* to = frame.write(output.place);
    parallel_for(threads_, nest_.count(), Schedule::Even, [&](int64_t begin, int64_t end, int) {
      Cursor cursor(nest_, begin);
      const auto read_index = [&] {
        return read_as<int64_t>(mover_, indices + cursor.offset_bytes(1), problem_.indices.dtype);
      };
      for (int64_t task = begin, index = read_index(); task < end; ++task) {
        const Tile row{to + cursor.offset_bytes(0), output.dtype, 0, output.strides_bytes[-1],
                       2048};
        ConstTile source = from.at(index, 0);
        cursor.advance();  // past the last index it comes round to the first
        index = read_index();
        source.prefetch_bytes = from.at(index, 0).data - source.data;
        move_tile(mover_, row, source, 1, table.shape[1]);
      }
    });
  }

  std::string explain() const override {
    return text("gather of rows of ", problem_.table.shape[1], " by ", problem_.indices_name,
                "\n  merged axes ", nest_, describe_work(set_, nest_.count(), threads_));
  }

 private:
  GatherProblem problem_;
  InstructionSet set_;
  const MoveKernels& mover_;
  Scan<int64_t> indices_;
  Nest nest_;
  int threads_;
};

}  // namespace

StepPointer make_step(const GatherProblem& problem, const Settings& settings) {
  return std::make_unique<GatherStep>(problem, settings);
}

}  // namespace stridewise::cpu
