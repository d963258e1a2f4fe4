// The compact engine on a GPU. Each block counts a span of the input, and then lists it from where
// the counts before it end.

#include "engines/compact.h"

#include "backends/gpu/launch_builder.h"
#include "backends/gpu/launches.h"

namespace stridewise::gpu {
namespace {

// Every block adds up the counts of all the others, so there are few.
constexpr int64_t kMostBlocks = 1024;

}  // namespace

StepPointer make_step(const CompactProblem& problem, const Settings& /*settings*/, Target& target) {
  const View& input = problem.input;
  const View& coordinates = problem.coordinates;
  const int64_t length = input.shape[0];
  const int run = run_of(input.dtype);
  const int64_t tile = int64_t{run} * kThreads;
  const int64_t span = tile * std::max<int64_t>(divide_up(length, tile * kMostBlocks), 2);
  const int64_t blocks = std::max<int64_t>(divide_up(length, span), 1);
  const bool lists = coordinates.count() > 0;
  auto step = std::make_unique<Launches>();
  step->summary = text(problem);
  const Operand counts = take_scratch(step->kernel_scratch_bytes, DType::I64, blocks);
  // All dtypes of a size share their kernels: only a float's sign does not count.
  Operand bits = operand_of(input);
  bits.dtype = unsigned_dtype(size_of(input.dtype));

  const auto start = [&](bool counts_spans, bool reads) {
    LaunchBuilder builder(target, "compact", DType::I64);
    builder.define("COUNTS", counts_spans);
    builder.define("READS", reads);
    builder.buffer("counts", counts);
    if (!reads) return builder;
    builder.define("RUN", run);
    builder.input("input", bits, {run, input.strides_bytes[0]}, "u64");
    builder.number("ignored_bits", 64 - 8 * size_of(input.dtype) + (is_float(input.dtype) ? 1 : 0));
    builder.number("length", length);
    builder.number("span", span);
    return builder;
  };
  step->sequence.push_back({start(true, true).finish(blocks)});

  LaunchBuilder builder = start(false, lists);
  builder.output("total", operand_of(problem.count), {});
  builder.number("blocks", blocks);
  if (lists) {
    const int rank = problem.shape.size();
    const int64_t row_stride = coordinates.shape[0] > 1 ? coordinates.strides_bytes[0] : 0;
    builder.output("coordinates", operand_of(coordinates),
                   {1, rank > 1 ? coordinates.strides_bytes[1] : 0, row_stride});
    builder.number("row_stride", row_stride);
    builder.number("capacity", coordinates.shape[0]);
    builder.number("rank", rank);
    // As in a nest, the rank specialises the kernel in classes.
    for (int axis = static_cast<int>(round_up(rank, 4)) - 1; axis > 0; --axis) {
      const std::string name = "axis" + std::to_string(axis);
      builder.define(name + "_NUMBER", axis);
      builder.divisor(name, axis < rank ? problem.shape[axis] : 1);
      builder.add_to_group("axis", name);
    }
  }
  step->sequence.push_back({builder.finish(lists ? blocks : 1)});
  return step;
}

}  // namespace stridewise::gpu
