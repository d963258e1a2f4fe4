// What the CPU's three ways of multiplying matrices share: blocks of the output as tasks, and the
// epilogue. gemm.cc chooses among them.
#pragma once

#include <string>

#include "backends/cpu/gemm_quantized.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/steps.h"
#include "backends/cpu/tile.h"
#include "engines/gemm.h"

namespace stridewise::cpu {

// Products are summed in order within runs of this many, and then the runs in order.
inline constexpr int64_t kDepthRun = 256;

class GemmStep : public Step {
 public:
  void run(const Frame& frame) const final;
  int64_t scratch_bytes() const final { return threads_ * scratch_.bytes(); }
  std::string explain() const final;

 protected:
  // One task: a block of the output, and the operands from its first row and column.
  struct Block {
    Tile output;
    ConstTile left;
    ConstTile right;
    ConstTile addend;  // with null data if there is nothing to add
    double alpha;
    double beta;
    int64_t rows;
    int64_t columns;
    std::byte* scratch;
    // In place of the right operand for dot products, and of the left one for packed panels.
    QuantizedRows weights;
  };

  GemmStep(const GemmProblem& problem, GemmLoop loop, const Settings& settings);

  // Threads for the whole product.
  int wanted_threads() const;
  // Completes the plan. `finish` will see at most `finished_rows` at once.
  void divide(int64_t block_rows, int64_t block_columns, int64_t finished_rows, Schedule schedule);
  // Writes `rows` rows of the block, from `first_row`. `sums` may be the output itself.
  void finish(const Block& block, Tile sums, int64_t first_row, int64_t rows) const;
  Tile scratch_tile(const Block& block, int64_t offset, int64_t stride) const {
    return dense_tile(block.scratch + offset, compute_, stride);
  }

  virtual void multiply(const Block& block) const = 0;
  virtual std::string strategy() const = 0;

  const GemmLoop loop_;
  const Settings settings_;
  const DType compute_;
  const DType left_dtype_;
  const DType right_dtype_;
  const GemmKernels& kernels_;
  const MoveKernels& mover_;
  ScratchLayout scratch_;

 private:
  DType output_dtype_;
  std::optional<DType> addend_dtype_;
  std::array<Place, GemmLoop::kStreams> places_;
  Place alpha_;
  Place beta_;
  std::optional<QuantizedOperand> quantized_;
  int64_t block_rows_ = 0;
  int64_t block_columns_ = 0;
  int64_t addend_offset_ = 0;
  Nest tasks_;
  int threads_ = 1;
  Schedule schedule_ = Schedule::Even;
};

// In all three, `problem` has had its operands exchanged if `loop` is transposed.

// For many rows: panels of the right operand are packed, and rows of the left one broadcast.
StepPointer make_packed_step(const GemmProblem& problem, const GemmLoop& loop,
                             const Settings& settings);
// For few rows, and a right operand that is dense along the depth.
StepPointer make_dot_step(const GemmProblem& problem, const GemmLoop& loop,
                          const Settings& settings);
// For few rows, and a right operand that is dense along the columns.
StepPointer make_streamed_step(const GemmProblem& problem, const GemmLoop& loop,
                               const Settings& settings);

// For a batch of small matrices, with a product in each lane. It has tasks of its own, and the
// order of the packed strategy.
bool suits_small_step(const GemmLoop& loop);
StepPointer make_small_step(const GemmProblem& problem, const GemmLoop& loop,
                            const Settings& settings);

}  // namespace stridewise::cpu
