// The gather engine on a GPU.

#include "engines/gather.h"

#include <cstdlib>

#include "backends/gpu/launch_builder.h"
#include "backends/gpu/launches.h"

namespace stridewise::gpu {
namespace {

// One side of the copy.
struct Side {
  Operand operand;
  int stream;
  int64_t stride_bits;
};

Side side_of(const GatherProblem& problem, const Nest& outer, bool is_table) {
  const int stream = is_table ? kTableStream : kPlainStream;
  Side side{operand_of(is_table ? problem.table() : problem.plain()), stream,
            stride_bits(outer, stream)};
  // All dtypes of a size share the kernels that move bits.
  if (problem.source.dtype == problem.destination.dtype) {
    side.operand.dtype = unsigned_dtype(size_of(side.operand.dtype));
  }
  if (!is_table) return side;
  const int64_t block_rows = problem.block_rows > 0 ? problem.block_rows : problem.rows;
  side.stride_bits |= problem.row_stride_bytes | problem.block_stride_bytes;
  side.operand.span_bytes += (block_rows - 1) * std::abs(problem.row_stride_bytes) +
                             (problem.rows / block_rows - 1) * std::abs(problem.block_stride_bytes);
  return side;
}

// The most elements of one index that both sides can take in an aligned access.
int pack_width(const Axis& columns, const Side& to, const Side& from) {
  if (stride_bits(columns, kIndexStream) != 0) return 1;
  int64_t width = power_of_two_from(columns.extent);
  for (const Side* side : {&to, &from}) {
    const int64_t size = size_of(side->operand.dtype);
    if (columns.strides_bytes[side->stream] != size) return 1;
    const int64_t bits = side->stride_bits | kPackBytes;
    width = std::min(width, (bits & -bits) / size);
  }
  return static_cast<int>(std::max<int64_t>(width, 1));
}

}  // namespace

StepPointer make_step(const GatherProblem& problem, const Settings& /*settings*/, Target& target) {
  auto step = std::make_unique<Launches>();
  step->summary = text(problem);
  if (problem.rows == 0) return step;

  Nest nest = plan_loop(problem);
  Axis columns = nest.take_last();
  const Side to = side_of(problem, nest, problem.scatters);
  const Side from = side_of(problem, nest, !problem.scatters);
  const int width = pack_width(columns, to, from);
  // At least 32 bytes in flight for each thread, where its registers allow.
  const int rounds = width >= 4 ? 2 : 4;
  const bool converts = to.operand.dtype != from.operand.dtype;
  const auto access = [&](const Side& side) {
    return Access{width, stride_bits(columns, side.stream), side.stride_bits, columns.extent};
  };
  columns.strides_bytes[nest.streams++] = 1;
  nest.axes.push_back(columns.in_steps_of(width));

  LaunchBuilder builder(target, "gather", converts ? compute_type(from.operand.dtype) : DType::U64);
  builder.define("WIDTH", width);
  builder.define("ROUNDS", rounds);
  builder.define("CONVERTS", converts);
  builder.define("DESTINATION", to.stream);
  builder.define("SOURCE", from.stream);
  builder.define("IN_BLOCKS", problem.block_rows > 0);
  builder.output("destination", to.operand, access(to));
  builder.input("source", from.operand, access(from));
  builder.input("indices", operand_of(problem.indices),
                {.stride_bits = stride_bits(nest, kIndexStream)}, "i64");
  builder.nest("nest", nest);
  builder.number("items", nest.count());
  builder.number("columns", columns.extent);
  builder.number("rows", problem.rows);
  builder.number("wrap", problem.wrap());
  builder.number("skipped", std::clamp<int64_t>(problem.skipped.value_or(-1), -1, problem.rows));
  builder.number("row_stride", problem.row_stride_bytes);
  builder.number("block_stride", problem.block_stride_bytes);
  builder.divisor("block_rows", problem.block_rows);
  step->sequence.push_back({builder.finish(divide_up(nest.count(), rounds * kThreads))});
  return step;
}

}  // namespace stridewise::gpu
