// The attention gradient engine on a GPU. kernels/attention_gradient.kernel describes its passes.

#include "engines/attention_gradient.h"

#include "backends/gpu/attention_builder.h"
#include "backends/gpu/launches.h"

namespace stridewise::gpu {
namespace {

using enum AttentionStreams::Stream;
using enum AttentionBuilder::BlockStream;
using Use = AttentionBuilder::Use;

enum class Pass { Softmax, ByRows, ByKeys };

Launch plan_pass(Pass pass, const AttentionProblem& forward, const AttentionLoop& loop,
                 const Operand& softmaxes, Target& target) {
  const int64_t tile = forward.compute == DType::F64 ? 32 : 64;
  const int64_t columns = pass == Pass::Softmax ? 0
                          : pass == Pass::ByRows
                              ? loop.key_width.extent
                              : std::max(loop.key_width.extent, loop.value_width.extent);
  // More would not fit the registers. Other blocks take the rest.
  const int64_t chunks = columns > tile ? 2 : 1;

  AttentionBuilder builder(target, "attention_gradient", forward, loop, kThreads);
  builder.settle_for_resident_blocks(1);
  builder.define("PASS", static_cast<int>(pass));
  builder.define("TILE", tile);
  builder.define("CHUNKS", chunks);
  builder.by_rows("grad", kOutputGradient, Use::Read);
  if (pass == Pass::Softmax && forward.log_totals) {
    builder.by_rows("output", kOutput, Use::Read);
    builder.by_rows("log_totals", kLogTotal, Use::Read);
  } else {
    builder.by_rows("query", kQuery, Use::Read);
    builder.by_keys("key", kKey, Use::Read);
    builder.by_keys("values", kValue, Use::Read);
  }
  if (pass == Pass::ByRows) builder.by_rows("query_gradient", kQueryGradient, Use::Written);
  if (pass == Pass::ByKeys) {
    builder.by_keys("key_gradient", kKeyGradient, Use::Written);
    builder.by_keys("value_gradient", kValueGradient, Use::Written);
  }
  builder.buffer("partial", softmaxes);
  builder.follow("PARTIAL", kPartial);
  builder.follow("FIRST", kRow);
  builder.follow("COLUMN", kColumn);

  const int64_t owned =
      pass == Pass::ByKeys ? loop.keys.extent : loop.queries.extent * loop.heads.extent;
  std::vector<Axis> axes = {AttentionBuilder::counting(kRow, owned, tile)};
  axes.insert(axes.end(), loop.batch.axes.begin(), loop.batch.axes.end());
  axes.push_back(AttentionBuilder::counting(kColumn, columns, chunks * tile));
  return builder.finish_over(axes);
}

}  // namespace

StepPointer make_step(const AttentionGradientProblem& problem, const Settings& /*settings*/,
                      Target& target) {
  const AttentionProblem& forward = problem.forward;
  AttentionLoop loop = plan_loop(problem);
  auto step = std::make_unique<Launches>();
  step->summary =
      text("gradient of attention in ", forward.compute, "\n  batch ", loop.batch, ", ",
           loop.heads.extent, " heads to a key, ", loop.queries.extent, " queries, ",
           loop.keys.extent, " keys", forward.log_totals ? ", from the saved softmax" : "");
  const int64_t bytes = 3 * size_of(forward.compute) * loop.queries.extent * loop.heads.extent;
  const Operand softmaxes = take_scratch(step->kernel_scratch_bytes, DType::U8,
                                         AttentionBuilder::lay_out_partials(loop.batch, bytes));
  for (const Pass pass : {Pass::Softmax, Pass::ByRows, Pass::ByKeys}) {
    step->sequence.push_back({plan_pass(pass, forward, loop, softmaxes, target)});
  }
  return step;
}

}  // namespace stridewise::gpu
