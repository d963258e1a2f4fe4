// The scatter-add engine on a GPU: a kernel finds each row's run, one for each level sums the
// pieces, and the last sums the runs.

#include "engines/scatter_add.h"

#include "backends/gpu/launch_builder.h"
#include "backends/gpu/launches.h"

namespace stridewise::gpu {
namespace {

constexpr int kPieceBits = ScatterAddProblem::kPieceBits;

Access access_of(const View& matrix, int width) {
  return {width, matrix.shape[1] > 1 ? matrix.strides_bytes[1] : 0,
          matrix.shape[0] > 1 ? matrix.strides_bytes[0] : 0, matrix.shape[1]};
}

}  // namespace

StepPointer make_step(const ScatterAddProblem& problem, const Settings& /*settings*/,
                      Target& target) {
  const int64_t terms = problem.source.shape[0];
  const int64_t rows = problem.destination.shape[0];
  const int64_t columns = problem.destination.shape[1];
  const int width = run_of(problem.source.dtype);
  const int64_t packs = divide_up(columns, width);
  auto step = std::make_unique<Launches>();
  step->summary = text(problem);
  int64_t piece_count = 0;
  for (int level = 1; level <= problem.levels(); ++level) {
    piece_count += terms >> (level * kPieceBits);
  }
  int64_t& scratch_bytes = step->kernel_scratch_bytes;
  const Operand pieces = take_scratch(scratch_bytes, problem.compute, piece_count * packs * width);
  const Operand starts = take_scratch(scratch_bytes, DType::I64, rows + 1);

  LaunchBuilder finder(target, "run_starts", DType::I64);
  finder.buffer("starts", starts);
  finder.buffer("sorted", operand_of(problem.sorted));
  finder.number("terms", terms);
  finder.number("rows", rows);
  step->sequence.push_back({finder.finish(divide_up(rows + 1, kThreads))});

  for (int level = 1; level <= problem.levels() + 1; ++level) {
    const bool last = level > problem.levels();
    const int64_t items = (last ? rows : terms >> (level * kPieceBits)) * packs;
    LaunchBuilder builder(target, "scatter_add", problem.compute);
    builder.define("WIDTH", width);
    builder.define("PIECE_BITS", kPieceBits);
    builder.define("LAST", last);
    builder.input("source", operand_of(problem.source), access_of(problem.source, width));
    builder.buffer("order", operand_of(problem.order));
    builder.buffer("pieces", pieces);
    builder.number("source_stride", access_of(problem.source, width).stride_bits);
    builder.number("terms", terms);
    builder.number("level", level);
    builder.number("items", items);
    builder.number("columns", columns);
    builder.number("skipped", problem.skipped);
    builder.divisor("packs", packs);
    if (last) {
      const Access access = access_of(problem.destination, width);
      builder.output("destination", operand_of(problem.destination), access);
      builder.buffer("starts", starts);
      builder.number("destination_stride", access.stride_bits);
      builder.number("averages", problem.averages ? 1 : 0);
    } else {
      builder.buffer("sorted", operand_of(problem.sorted));
    }
    step->sequence.push_back({builder.finish(divide_up(items, kThreads))});
  }
  return step;
}

}  // namespace stridewise::gpu
