// The gemm engine on the CPU: the choice of strategy, tasks and the epilogue.

#include "backends/cpu/gemm.h"

namespace stridewise::cpu {
namespace {

using enum GemmLoop::Stream;

// Up to this many rows, packing the right operand costs more than it saves.
constexpr int64_t kUnpackedRows = 8;

struct Orientation {
  GemmProblem problem;
  GemmLoop loop;

  void transpose() {
    std::swap(problem.left, problem.right);
    loop.transpose();
  }
  bool is_dense(const View& view, int stream, const Axis& axis) const {
    return axis.extent > 1 && axis.strides_bytes[stream] == size_of(view.dtype);
  }
  bool right_is_readable() const {
    return problem.right.dtype == problem.compute || is_half(problem.right.dtype);
  }
  bool suits_dots() const {
    return right_is_readable() && is_dense(problem.right, kRight, loop.depth) &&
           loop.depth.extent >= 8;
  }
  bool suits_streaming() const {
    return right_is_readable() && is_dense(problem.right, kRight, loop.columns);
  }

  // Estimated cycles of the packed strategy.
  double packed_cycles(int64_t lanes) const {
    const auto moving = [](bool dense) { return dense ? 0.1 : 0.4; };
    const auto rows = static_cast<double>(loop.rows.extent);
    const auto columns = static_cast<double>(loop.columns.extent);
    const auto depth = static_cast<double>(loop.depth.extent);
    const auto vectors = static_cast<double>(divide_up(loop.columns.extent, lanes));
    return rows * depth * std::max(vectors, 1.5) / 2 +
           depth * columns * moving(is_dense(problem.right, kRight, loop.columns)) +
           rows * depth * moving(is_dense(problem.left, kLeft, loop.depth)) * (1 + columns / 256) +
           rows * columns * moving(is_dense(problem.output, kOutput, loop.columns));
  }
};

// Weights are decoded along the depth. So with many rows they become the left operand, of which a
// few rows at a time are staged anyway. That pays once the other operand fills more than a vector.
StepPointer make_quantized_step(Orientation& given, const Settings& settings) {
  const int64_t lanes = gemm_kernels(instruction_set_of(settings), DType::F32).lanes;
  const bool few = given.loop.rows.extent <= std::max(kUnpackedRows, lanes);
  if (given.loop.depth.extent > 0 && (few || settings.batch_invariant)) {
    return make_dot_step(given.problem, given.loop, settings);
  }
  given.transpose();
  return make_packed_step(given.problem, given.loop, settings);
}

}  // namespace

GemmStep::GemmStep(const GemmProblem& problem, GemmLoop loop, const Settings& settings)
    : loop_(std::move(loop)),
      settings_(settings),
      compute_(problem.compute),
      left_dtype_(problem.left.dtype),
      right_dtype_(problem.right.dtype),
      kernels_(gemm_kernels(instruction_set_of(settings), compute_)),
      mover_(move_kernels(instruction_set_of(settings))),
      output_dtype_(problem.output.dtype),
      places_{problem.output.place, problem.left.place, problem.right.place},
      alpha_(problem.alpha),
      beta_(problem.beta) {
  if (problem.quantization) {
    quantized_.emplace(is_float(left_dtype_) ? problem.right : problem.left, *problem.quantization,
                       instruction_set_of(settings));
  }
  if (!problem.addend) return;
  addend_dtype_ = problem.addend->dtype;
  places_[kAddend] = problem.addend->place;
}

int GemmStep::wanted_threads() const {
  // Reading the right operand costs as much as several rows of arithmetic.
  const double products = static_cast<double>(loop_.batch.count() * loop_.columns.extent) *
                          static_cast<double>(loop_.rows.extent + 8) *
                          static_cast<double>(loop_.depth.extent + 8);
  return threads_for(settings_, settings_.threads, products / 24);
}

void GemmStep::divide(int64_t block_rows, int64_t block_columns, int64_t finished_rows,
                      Schedule schedule) {
  block_rows_ = block_rows;
  block_columns_ = block_columns;
  tasks_ = loop_.batch;
  tasks_.axes.push_back(loop_.rows.in_steps_of(block_rows));
  tasks_.axes.push_back(loop_.columns.in_steps_of(block_columns));
  threads_ = static_cast<int>(std::min<int64_t>(wanted_threads(), tasks_.count()));
  // Taking small tasks from a queue would cost more than it evens out.
  schedule_ = tasks_.count() > 32 * threads_ ? Schedule::Even : schedule;
  if (!addend_dtype_) return;
  addend_offset_ = scratch_.reserve(finished_rows * block_columns * size_of(compute_));
}

void GemmStep::run(const Frame& frame) const {
  const double alpha = frame.real(alpha_);
  const double beta = frame.real(beta_);
  const bool adds = addend_dtype_ && beta != 0;
  const Offsets& down = loop_.rows.strides_bytes;
  const Offsets& along = loop_.columns.strides_bytes;
  const Offsets& deep = loop_.depth.strides_bytes;
  const QuantizedRows weights = quantized_ ? quantized_->rows(frame) : QuantizedRows{};
  parallel_for(threads_, tasks_.count(), schedule_, [&](int64_t begin, int64_t end, int thread) {
    Cursor cursor(tasks_, begin);
    const auto at = [&](int stream) {
      return frame.write(places_[stream]) + cursor.offset_bytes(stream);
    };
    for (int64_t task = begin; task < end; ++task, cursor.advance()) {
      const int64_t row = cursor.index(-2) * block_rows_;
      const int64_t column = cursor.index(-1) * block_columns_;
      multiply({{at(kOutput), output_dtype_, down[kOutput], along[kOutput]},
                {at(kLeft), left_dtype_, down[kLeft], deep[kLeft]},
                {at(kRight), right_dtype_, deep[kRight], along[kRight]},
                {adds ? at(kAddend) : nullptr, addend_dtype_.value_or(compute_), down[kAddend],
                 along[kAddend]},
                alpha,
                beta,
                std::min(block_rows_, loop_.rows.extent - row),
                std::min(block_columns_, loop_.columns.extent - column),
                frame.scratch + thread * scratch_.bytes(),
                weights.at(is_float(left_dtype_) ? column : row, 0)});
    }
  });
}

void GemmStep::finish(const Block& block, Tile sums, int64_t first_row, int64_t rows) const {
  Tile addend{};
  if (block.addend.data != nullptr) {
    const bool repeats = block.addend.row_stride_bytes == 0;
    addend = scratch_tile(block, addend_offset_, repeats ? 0 : block.columns);
    move_tile(mover_, addend, block.addend.at(first_row, 0), repeats ? 1 : rows, block.columns);
  }
  if (addend.data != nullptr || block.alpha != 1) {
    kernels_.blend(sums.data, sums.row_stride_bytes, addend.data, addend.row_stride_bytes, rows,
                   block.columns, block.alpha, block.beta);
  }
  const Tile output = block.output.at(first_row, 0);
  if (sums.data != output.data) move_tile(mover_, output, sums, rows, block.columns);
}

std::string GemmStep::explain() const {
  return text("gemm in ", compute_, ", ", strategy(),
              quantized_ ? text(", decoding ", name_of(quantized_->format()), " weights") : "",
              "\n  batch ", loop_.batch, " of ", loop_.rows.extent, " x ", loop_.columns.extent,
              ", depth ", loop_.depth.extent, "; blocks of ", block_rows_, " x ", block_columns_,
              describe_work(instruction_set_of(settings_), tasks_.count(), threads_));
}

// Batch invariance allows no choice that depends on the rows and changes the order of a sum. Dots
// have an order of their own, so the right operand alone decides for them; the others then share
// one order, in either orientation.
StepPointer make_step(const GemmProblem& problem, const Settings& settings) {
  Orientation given{problem, plan_loop(problem)};
  if (problem.quantization) return make_quantized_step(given, settings);
  if (settings.batch_invariant && given.suits_dots()) {
    return make_dot_step(given.problem, given.loop, settings);
  }
  if (suits_small_step(given.loop)) return make_small_step(problem, given.loop, settings);
  Orientation transposed = given;
  transposed.transpose();
  const Orientation& narrow =
      given.loop.rows.extent <= given.loop.columns.extent ? given : transposed;
  const Orientation& wide = &narrow == &given ? transposed : given;
  for (const Orientation* choice : {&narrow, &wide}) {
    if (choice->loop.rows.extent > kUnpackedRows || choice->loop.depth.extent == 0) continue;
    if (choice->suits_dots() && !settings.batch_invariant) {
      return make_dot_step(choice->problem, choice->loop, settings);
    }
    if (choice->suits_streaming()) {
      return make_streamed_step(choice->problem, choice->loop, settings);
    }
  }
  const int64_t lanes = gemm_kernels(instruction_set_of(settings), problem.compute).lanes;
  const Orientation& best =
      given.packed_cycles(lanes) <= transposed.packed_cycles(lanes) ? given : transposed;
  return make_packed_step(best.problem, best.loop, settings);
}

}  // namespace stridewise::cpu
