// The attention engine on the CPU: the choice of strategy.

#include "backends/cpu/attention.h"

namespace stridewise::cpu {

AttentionStep::AttentionStep(const AttentionProblem& problem, AttentionLoop loop,
                             const Settings& settings)
    : loop_(std::move(loop)),
      set_(instruction_set_of(settings)),
      compute_(problem.compute),
      mask_kind_(!problem.mask                        ? MaskKind::None
                 : problem.mask->dtype == DType::Bool ? MaskKind::Flags
                                                      : MaskKind::Additive),
      scale_(problem.scale),
      first_diagonal_(problem.first_diagonal),
      last_diagonal_(problem.last_diagonal),
      products_(gemm_kernels(set_, compute_)),
      mover_(move_kernels(set_)) {
  const View& mask = problem.mask ? *problem.mask : problem.output;
  const std::array views = {&problem.output, &problem.query, &problem.key, &problem.value, &mask};
  for (int s = 0; s < kStreams; ++s) {
    dtypes_[s] = views[s]->dtype;
    places_[s] = views[s]->place;
  }
}

Tile AttentionStep::matrix(const Frame& frame, const Cursor& cursor, int stream,
                           int64_t head) const {
  const Axis& rows = stream == kKey || stream == kValue ? loop_.keys : loop_.queries;
  const Axis& columns = stream == kMask                      ? loop_.keys
                        : stream == kQuery || stream == kKey ? loop_.key_width
                                                             : loop_.value_width;
  return {frame.write(places_[stream]) + cursor.offset_bytes(stream) +
              head * loop_.heads.strides_bytes[stream],
          dtypes_[stream], rows.strides_bytes[stream], columns.strides_bytes[stream]};
}

std::array<int64_t, 2> AttentionStep::visible_keys(int64_t first, int64_t last) const {
  const int64_t begin = std::clamp<int64_t>(first + first_diagonal_, 0, loop_.keys.extent);
  return {begin, std::clamp(last + last_diagonal_ + 1, begin, loop_.keys.extent)};
}

std::string AttentionStep::describe(const std::string& strategy, int64_t tasks, int threads) const {
  return text("attention in ", compute_, ", ", strategy, "\n  batch ", loop_.batch, " of ",
              loop_.heads.extent, " heads x ", loop_.queries.extent, " queries on ",
              loop_.keys.extent, " keys", describe_work(set_, tasks, threads));
}

// Batch invariance needs tiles: there a query is one lane, and blocks of keys start at fixed
// places.
StepPointer make_step(const AttentionProblem& problem, const Settings& settings) {
  const AttentionLoop loop = plan_loop(problem);
  const int64_t rows = loop.heads.extent * loop.queries.extent;
  const bool few = rows <= (loop.queries.extent == 1 ? 32 : 12);
  return few && !settings.batch_invariant ? make_split_attention(problem, loop, settings)
                                          : make_tiled_attention(problem, loop, settings);
}

}  // namespace stridewise::cpu
