// Attention for many queries.
//
// Everything is held transposed, with the queries of a tile along the lanes. Keys and values are
// then the broadcast operand of both products and need no packing, and the softmax needs no
// operation between lanes. A tile takes its queries from all the heads that share their keys, so
// it spans few positions and wastes little at a causal edge.

#include <limits>

#include "backends/cpu/attention.h"

namespace stridewise::cpu {
namespace {

// A multiple of the kernel's rows, and small enough that a block of scores stays in L1.
constexpr int64_t kBlockKeys = 10 * kTileRows;
constexpr int64_t kMaxTileQueries = 64;

template <class T>
class TiledAttention final : public AttentionStep {
 public:
  TiledAttention(const AttentionProblem& problem, const AttentionLoop& loop,
                 const Settings& settings)
      : AttentionStep(problem, loop, settings),
        kernels_(attention_kernels<T>(set_)),
        tasks_(loop.batch) {
    const int64_t queries = loop.queries.extent;
    const int64_t room = sizeof(T) == 4 ? kMaxTileQueries : kMaxTileQueries / 2;
    tile_heads_ =
        divide_up(loop.heads.extent, divide_up(loop.heads.extent, queries == 1 ? room : 8));
    tile_positions_ = std::min(queries, room / tile_heads_);
    stride_ = round_up(tile_heads_ * tile_positions_, products_.lanes);
    tasks_.axes.push_back(loop.heads.in_steps_of(tile_heads_));
    tasks_.axes.push_back(Axis{divide_up(queries, tile_positions_), {}});

    const int64_t widths = loop.key_width.extent + loop.value_width.extent;
    threads_ = threads_for(settings, tasks_.count(),
                           static_cast<double>(tasks_.count() * stride_) *
                               static_cast<double>((loop.keys.extent + 8) * widths) / 32);
    const auto reserve = [&](int64_t values) { return scratch_.reserve(values * sizeof(T)); };
    queries_ = reserve(loop.key_width.extent * stride_);
    scores_ = reserve(kBlockKeys * stride_);
    bias_ = reserve(kBlockKeys * stride_);
    sums_ = reserve(loop.value_width.extent * stride_);
    staged_ = reserve(kBlockKeys * std::max(loop.key_width.extent, loop.value_width.extent));
  }

  void run(const Frame& frame) const override {
    const int64_t count = tasks_.count();
    parallel_for(threads_, count, Schedule::Queued, [&](int64_t begin, int64_t end, int thread) {
      // From the end, where a causal mask leaves the most work.
      for (int64_t task = begin; task < end; ++task) {
        run_task(frame, Cursor(tasks_, count - 1 - task),
                 frame.scratch + thread * scratch_.bytes());
      }
    });
  }

  int64_t scratch_bytes() const override { return threads_ * scratch_.bytes(); }

  std::string explain() const override {
    return describe(text("tiles of ", tile_heads_, " heads x ", tile_positions_, " queries by ",
                         kBlockKeys, " keys"),
                    tasks_.count(), threads_);
  }

 private:
  // Lane head * positions + i holds the query at `first_position` + i.
  struct Task {
    const Frame& frame;
    const Cursor& cursor;
    std::byte* scratch;
    int64_t heads;
    int64_t first_position;
    int64_t positions;
    QueryTile<T> tile;

    T* values_at(int64_t offset) const { return reinterpret_cast<T*>(scratch + offset); }
  };

  // The lanes of one head, as a matrix with a row for each query.
  Tile lanes_of(const Task& task, T* values, int64_t head) const {
    return dense_tile(values + head * task.positions, compute_, stride_).transposed();
  }
  Tile rows_of(const Task& task, int stream, int64_t head) const {
    return matrix(task.frame, task.cursor, stream, head).at(task.first_position, 0);
  }

  void run_task(const Frame& frame, const Cursor& cursor, std::byte* scratch) const {
    alignas(kWorkspaceAlignment) T peak[kMaxTileQueries];
    alignas(kWorkspaceAlignment) T total[kMaxTileQueries];
    const int64_t first = cursor.index(-1) * tile_positions_;
    Task task{frame,   cursor,
              scratch, std::min(tile_heads_, loop_.heads.extent - cursor.index(-2) * tile_heads_),
              first,   std::min(tile_positions_, loop_.queries.extent - first),
              {}};
    const int64_t used = task.heads * task.positions;
    const int64_t width = loop_.value_width.extent;
    task.tile = {divide_up(used, products_.lanes),
                 stride_,
                 width,
                 task.values_at(scores_),
                 peak,
                 total,
                 task.values_at(sums_)};

    T* queries = task.values_at(queries_);
    if (used % products_.lanes != 0) std::fill_n(queries, loop_.key_width.extent * stride_, T{0});
    for (int64_t head = 0; head < task.heads; ++head) {
      move_tile(mover_, lanes_of(task, queries, head), rows_of(task, kQuery, head), task.positions,
                loop_.key_width.extent);
    }
    // A weight of zero does not hide a NaN or an infinity in a value. That is rare, so it is looked
    // for in the result, and the tile is then done again with more care.
    if (!attend(task, /*careful=*/false)) attend(task, /*careful=*/true);
    for (int64_t head = 0; head < task.heads; ++head) {
      move_tile(mover_, rows_of(task, kOutput, head), lanes_of(task, task.tile.sums, head),
                task.positions, width);
    }
  }

  // Returns whether the result is finite.
  bool attend(const Task& task, bool careful) const {
    const QueryTile<T>& tile = task.tile;
    std::fill_n(tile.peak, stride_, -std::numeric_limits<T>::infinity());
    std::fill_n(tile.total, stride_, T{0});
    std::fill_n(tile.sums, tile.value_width * stride_, T{0});
    const auto scale = static_cast<T>(task.frame.real(scale_));
    const int64_t last_position = task.first_position + task.positions - 1;
    const auto [begin, end] = visible_keys(task.first_position, last_position);
    for (int64_t key = begin - begin % kBlockKeys; key < end; key += kBlockKeys) {
      const int64_t keys = std::min(kBlockKeys, end - key);
      const bool biased = mask_kind_ != MaskKind::None || key < last_position + first_diagonal_ ||
                          key + keys - 1 > task.first_position + last_diagonal_;
      if (biased && !make_bias(task, key, keys)) continue;

      const int64_t key_width = loop_.key_width.extent;
      multiply(tile, readable(task, kKey, key, keys, key_width), keys, key_width,
               task.values_at(queries_), tile.scores, /*accumulate=*/false);
      kernels_.weigh_block(tile, biased ? task.values_at(bias_) : nullptr, keys, scale);
      const ConstTile values = readable(task, kValue, key, keys, tile.value_width);
      if (careful && biased) {
        kernels_.add_visible(tile, values.data, values.row_stride_bytes, values.column_stride_bytes,
                             keys);
      } else {
        multiply(tile, values.transposed(), tile.value_width, keys, tile.scores, tile.sums,
                 /*accumulate=*/true);
      }
    }
    return kernels_.normalise(tile);
  }

  // Returns whether any query of the tile sees any key of the block.
  bool make_bias(const Task& task, int64_t key, int64_t keys) const {
    alignas(kWorkspaceAlignment) T first[kMaxTileQueries];
    alignas(kWorkspaceAlignment) T last[kMaxTileQueries];
    std::fill_n(first, stride_, T{0});
    std::fill_n(last, stride_, T{-1});
    T* bias = task.values_at(bias_);
    for (int64_t head = 0; head < task.heads; ++head) {
      for (int64_t i = 0; i < task.positions; ++i) {
        const int64_t offset = task.first_position + i - key;
        first[head * task.positions + i] = static_cast<T>(offset + first_diagonal_);
        last[head * task.positions + i] = static_cast<T>(offset + last_diagonal_);
      }
      if (mask_kind_ == MaskKind::None) continue;
      move_tile(mover_, lanes_of(task, bias, head), rows_of(task, kMask, head).at(0, key),
                task.positions, keys);
    }
    return kernels_.make_bias(task.tile, bias, mask_kind_, keys, first, last);
  }

  // A block of keys or values in the compute type.
  ConstTile readable(const Task& task, int stream, int64_t key, int64_t keys, int64_t width) const {
    const Tile block = matrix(task.frame, task.cursor, stream).at(key, 0);
    if (block.dtype == compute_) return block;
    const Tile staged = dense_tile(task.values_at(staged_), compute_, width);
    move_tile(mover_, staged, block, keys, width);
    return staged;
  }

  // sums (+)= left @ right, where right and sums are rows of lanes.
  void multiply(const QueryTile<T>& tile, ConstTile left, int64_t rows, int64_t depth,
                const T* right, T* sums, bool accumulate) const {
    const int64_t stride_bytes = stride_ * sizeof(T);
    for (int64_t vector = 0; vector < tile.vectors; vector += products_.tile_vectors) {
      const int64_t vectors = std::min(products_.tile_vectors, tile.vectors - vector);
      const int64_t lane = vector * products_.lanes;
      for (int64_t row = 0; row < rows; row += kTileRows) {
        products_.packed[std::min<int64_t>(kTileRows, rows - row) - 1][vectors - 1](
            {left.at(row, 0).data, left.row_stride_bytes, left.column_stride_bytes,
             reinterpret_cast<const std::byte*>(right + lane), stride_bytes,
             reinterpret_cast<std::byte*>(sums + row * stride_ + lane), stride_bytes, depth,
             accumulate});
      }
    }
  }

  const AttentionKernels<T>& kernels_;
  Nest tasks_;
  int64_t tile_heads_;
  int64_t tile_positions_;
  int64_t stride_;
  int threads_;
  ScratchLayout scratch_;
  int64_t queries_;
  int64_t scores_;
  int64_t bias_;
  int64_t sums_;
  int64_t staged_;
};

}  // namespace

StepPointer make_tiled_attention(const AttentionProblem& problem, const AttentionLoop& loop,
                                 const Settings& settings) {
  if (problem.compute == DType::F64) {
    return std::make_unique<TiledAttention<double>>(problem, loop, settings);
  }
  return std::make_unique<TiledAttention<float>>(problem, loop, settings);
}

}  // namespace stridewise::cpu
