#include "backends/gpu/attention_builder.h"

namespace stridewise::gpu {

AttentionBuilder::AttentionBuilder(Target& target, const char* name,
                                   const AttentionProblem& problem, const AttentionLoop& loop,
                                   int threads)
    : LaunchBuilder(target, name, problem.compute, threads), problem_(problem), loop_(loop) {
  define("MASKS", problem.mask.has_value());
  define("MASK_IS_BOOL", problem.mask && problem.mask->dtype == DType::Bool);
  define("SLOPES", problem.slopes.has_value());
  define("LOG_TOTALS", problem.log_totals.has_value());
  define("PAGED", problem.pages.has_value());
  if (problem.mask) by_rows("mask", kMask, Use::Read);
  if (problem.slopes) by_rows("slopes", kSlope, Use::Read);
  scalar("scale", problem.compute, problem.scale);
  divisor("heads", loop.heads.extent);
  number("rows", loop.queries.extent * loop.heads.extent);
  number("keys", loop.keys.extent);
  number("key_width", loop.key_width.extent);
  number("value_width", loop.value_width.extent);
  number("first_diagonal", problem.first_diagonal);
  number("last_diagonal", problem.last_diagonal);
  formula("", [compute = problem.compute] { return print_exponential(compute); });
}

Axis AttentionBuilder::counting(int stream, int64_t extent, int64_t step) {
  Axis axis{std::max<int64_t>(extent, 1), {}};
  axis.strides_bytes[stream] = 1;
  return axis.in_steps_of(step);
}

int64_t AttentionBuilder::lay_out_partials(Nest& batch, int64_t bytes) {
  for (auto axis = batch.axes.rbegin(); axis != batch.axes.rend(); ++axis) {
    axis->strides_bytes[kPartial] = bytes;
    bytes *= axis->extent;
  }
  return bytes;
}

void AttentionBuilder::declare(const std::string& name, int stream, Use use, int width,
                               int64_t row_bits) {
  // These two span all their pages.
  const View& view = stream == kKey     ? problem_.key
                     : stream == kValue ? problem_.value
                                        : loop_.views[stream];
  const int64_t columns = view.shape[-1];
  const Access access{width, columns > 1 ? view.strides_bytes[-1] : 0,
                      stride_bits(loop_.batch, stream) | row_bits, columns};
  if (use == Use::Read) {
    input(name, operand_of(view), access);
  } else {
    output(name, operand_of(view), access);
  }
  follow(name + "_STREAM", stream);
}

void AttentionBuilder::by_rows(const std::string& name, int stream, Use use, int width) {
  const int64_t query = stride_bits(loop_.queries, stream);
  const int64_t head = stride_bits(loop_.heads, stream);
  number(name + "_query", query);
  number(name + "_head", head);
  declare(name, stream, use, width, query | head);
}

void AttentionBuilder::by_keys(const std::string& name, int stream, Use use, int width) {
  const int64_t row = stride_bits(loop_.keys, stream);
  const int64_t page = stride_bits(loop_.pages, stream);
  number(name + "_row", row);
  if (problem_.pages) number(name + "_page", page);
  declare(name, stream, use, width, row | page);
}

void AttentionBuilder::follow(const std::string& name, int stream) {
  define(name, std::ssize(followed_));
  followed_.push_back(stream);
}

Launch AttentionBuilder::finish_over(const std::vector<Axis>& axes) {
  Nest blocks{static_cast<int>(followed_.size()), {}};
  for (const Axis& axis : axes) {
    Axis& kept = blocks.axes.emplace_back(Axis{axis.extent, {}});
    for (int s = 0; s < blocks.streams; ++s)
      kept.strides_bytes[s] = axis.strides_bytes[followed_[s]];
  }
  define("STREAMS", blocks.streams);
  nest("nest", blocks);
  number("blocks", blocks.count());
  return finish(blocks.count());
}

}  // namespace stridewise::gpu
