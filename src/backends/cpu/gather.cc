// The gather engine on the CPU.

#include "engines/gather.h"

#include "backends/cpu/parallel.h"
#include "backends/cpu/steps.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {
namespace {

class GatherStep final : public Step {
 public:
  GatherStep(const GatherProblem& problem, const Settings& settings)
      : problem_(problem),
        set_(instruction_set_of(settings)),
        mover_(move_kernels(set_)),
        tasks_(plan_loop(problem)),
        inner_(tasks_.take_last()) {
    const int64_t row_bytes = problem.table.shape[1] * size_of(problem.table.dtype);
    const int64_t rows = problem.indices.count();
    threads_ = threads_for(settings, rows, static_cast<double>(rows * (row_bytes + 64)) / 8);
    task_rows_ = std::clamp<int64_t>((128 << 10) / row_bytes, 1, kMaxTaskRows);
    task_rows_ = std::min(task_rows_, divide_up(inner_.extent, threads_));
    tasks_.axes.push_back(inner_.in_steps_of(task_rows_));
    threads_ = static_cast<int>(std::min<int64_t>(threads_, tasks_.count()));
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, tasks_.count(), Schedule::Even, [&](int64_t begin, int64_t end, int) {
      Cursor cursor(tasks_, begin);
      for (int64_t task = begin; task < end; ++task, cursor.advance()) copy_rows(frame, cursor);
    });
  }

  std::string explain() const override {
    return text("gather of rows of ", problem_.table.shape[1], "\n  merged axes ",
                plan_loop(problem_), describe_work(set_, tasks_.count(), threads_));
  }

 private:
  static constexpr int64_t kMaxTaskRows = 256;

  void copy_rows(const Frame& frame, const Cursor& cursor) const {
    const View& table = problem_.table;
    const View& output = problem_.output;
    const int64_t rows = std::min(task_rows_, inner_.extent - cursor.index(-1) * task_rows_);
    int64_t indices[kMaxTaskRows];
    move_tile(mover_, dense_tile(indices, DType::I64, 0),
              {frame.read(problem_.indices.place) + cursor.offset_bytes(1), problem_.indices.dtype,
               0, inner_.strides_bytes[1]},
              1, rows);
    const ConstTile from{frame.read(table.place), table.dtype, table.strides_bytes[0],
                         table.strides_bytes[1]};
    const Tile to{frame.write(output.place) + cursor.offset_bytes(0), output.dtype,
                  inner_.strides_bytes[0], output.strides_bytes[-1]};
    if (to.dtype == from.dtype && to.has_dense_rows() && from.has_dense_rows()) {
      const int64_t bytes = table.shape[1] * size_of(table.dtype);
      return mover_.gather(
          {to.data, to.row_stride_bytes, prefetch_distance(bytes, to.row_stride_bytes)},
          {from.data, from.row_stride_bytes}, indices, rows, bytes);
    }
    for (int64_t row = 0; row < rows; ++row) {
      move_tile(mover_, to.at(row, 0), from.at(indices[row], 0), 1, table.shape[1]);
    }
  }

  GatherProblem problem_;
  InstructionSet set_;
  const MoveKernels& mover_;
  Nest tasks_;
  Axis inner_;
  int64_t task_rows_;
  int threads_;
};

}  // namespace

StepPointer make_step(const GatherProblem& problem, const Settings& settings) {
  return std::make_unique<GatherStep>(problem, settings);
}

}  // namespace stridewise::cpu
