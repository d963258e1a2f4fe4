// Attention for many queries: a task is one tile of them.

#include <cmath>

#include "backends/cpu/attention_tiles.h"

namespace stridewise::cpu {
namespace {

template <class T>
class TiledAttention final : public QueryTileStep<T> {
  using Base = QueryTileStep<T>;
  using Base::kernels_, Base::loop_, Base::scratch_, Base::stride_, Base::tiles_;
  using typename Base::Block, typename Base::Task;
  using enum AttentionStreams::Stream;

 public:
  TiledAttention(const AttentionProblem& problem, const AttentionLoop& loop, int64_t few,
                 const Settings& settings)
      : Base(problem, loop, settings), few_(few), tasks_(loop.batch.count() * tiles_) {
    const int64_t widths = loop.key_width.extent + loop.value_width.extent;
    threads_ = threads_for(settings, tasks_,
                           static_cast<double>(tasks_ * stride_) *
                               static_cast<double>((loop.keys.extent + 8) * widths) / 32);
    scores_ = this->reserve(kBlockKeys * stride_);
    sums_ = this->reserve(loop.value_width.extent * stride_);
  }

  void run(const Frame& frame) const override {
    parallel_for(threads_, tasks_, Schedule::Queued, [&](int64_t begin, int64_t end, int thread) {
      // From the end, where a causal mask leaves the most work.
      for (int64_t number = tasks_ - 1 - begin; number >= tasks_ - end; --number) {
        const Cursor cursor(loop_.batch, number / tiles_);
        const Task task = this->task_of(frame, cursor, number % tiles_,
                                        frame.scratch + thread * scratch_.bytes());
        if (task.positions > 0 && task.item.sequence.queries > few_) run_task(task);
      }
    });
  }

  int64_t scratch_bytes() const override { return threads_ * scratch_.bytes(); }

  std::string explain() const override {
    return this->describe(this->describe_tiles(), tasks_, threads_);
  }

 private:
  void run_task(const Task& task) const {
    alignas(kWorkspaceAlignment) T peak[kMaxTileQueries];
    alignas(kWorkspaceAlignment) T total[kMaxTileQueries];
    const QueryTile<T> tile{
        task.vectors, stride_, loop_.value_width.extent, task.values_at(scores_),
        peak,         total,   task.values_at(sums_)};
    this->load_lanes(task, kQuery, task.values_at(this->queries_));
    // A weight of zero does not hide a NaN or an infinity in a value. That is rare, so it is looked
    // for in the result, and the tile is then done again with more care.
    if (!attend(task, tile, /*careful=*/false)) attend(task, tile, /*careful=*/true);
    this->store_lanes(task, kOutput, tile.sums);
    if (!this->has_log_totals_) return;
    for (int64_t i = 0; i < task.heads * task.positions; ++i) peak[i] += std::log(total[i]);
    this->store_lanes(task, kLogTotal, peak);
  }

  // Returns whether the result is finite.
  bool attend(const Task& task, const QueryTile<T>& tile, bool careful) const {
    this->clear(tile);
    this->for_each_block(task, [&](const Block& block) {
      this->multiply_block(task, kKey, block, task.values_at(this->queries_), tile.scores);
      this->weigh(task, block, tile);
      this->add_weighted(task, kValue, block, tile.scores, tile.sums, careful && block.biased);
    });
    return kernels_.normalise(tile);
  }

  int64_t few_;
  int64_t tasks_;
  int threads_;
  int64_t scores_;
  int64_t sums_;
};

}  // namespace

StepPointer make_tiled_attention(const AttentionProblem& problem, const AttentionLoop& loop,
                                 int64_t few, const Settings& settings) {
  if (problem.compute == DType::F64) {
    return std::make_unique<TiledAttention<double>>(problem, loop, few, settings);
  }
  return std::make_unique<TiledAttention<float>>(problem, loop, few, settings);
}

}  // namespace stridewise::cpu
