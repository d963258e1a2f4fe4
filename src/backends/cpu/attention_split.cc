// Attention for few queries, as in decoding.
//
// Each part of the keys gives every query a peak, a total and sums of values. A second phase merges
// the parts in order, so the result does not depend on which thread took which. Parts are sized by
// the keys that a run finds, so neither the work nor the workspace follows the width of the tables.

#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/attention.h"

namespace stridewise::cpu {
namespace {

// A part is a whole number of chunks.
constexpr int64_t kChunkKeys = 256;
// Enough to keep the cores of any machine evenly busy.
constexpr int64_t kWantedTasks = 1024;
// Rows in shorter pages are gathered first: the kernels take four keys at a time.
constexpr int64_t kLeastRunKeys = 4;

template <class T>
class SplitAttention final : public AttentionStep {
 public:
  SplitAttention(const AttentionProblem& problem, const AttentionLoop& loop, int64_t few,
                 const Settings& settings)
      : AttentionStep(problem, loop, settings),
        kernels_(attention_kernels<T>(set_)),
        settings_(settings),
        few_(few),
        rows_(loop.heads.extent * few),
        key_stride_(round_up(loop.key_width.extent, products_.lanes)),
        value_vectors_(divide_up(loop.value_width.extent, products_.lanes)),
        value_stride_(value_vectors_ * products_.lanes),
        partial_stride_(value_stride_ + products_.lanes),
        wanted_parts_(divide_up(kWantedTasks, loop.batch.count())),
        keys_in_place_(has_long_runs(kKey)),
        values_in_place_(has_long_runs(kValue) && loop.value_width.extent == value_stride_) {
    const int64_t sequences = sequences_.count();
    const int64_t keys =
        std::min(loop.keys.extent, problem.last_diagonal - problem.first_diagonal + few);
    most_parts_ = std::min(sequences * divide_up(keys, kChunkKeys), wanted_parts_ + sequences);
    threads_ = attending_threads(most_parts_, sequences * keys);

    shared_.reserve((sequences + 1) * sizeof(int64_t));
    partials_ =
        shared_.reserve(loop.batch.count() * most_parts_ * rows_ * partial_stride_ * sizeof(T));
    const auto reserve = [&](int64_t values) { return scratch_.reserve(values * sizeof(T)); };
    queries_ = reserve(rows_ * key_stride_);
    scores_ = reserve(rows_ * kChunkKeys);
    bias_ = reserve(kChunkKeys);
    staged_ = reserve(kChunkKeys * std::max(key_stride_, value_stride_));
    chunk_partials_ = reserve(rows_ * partial_stride_);
  }

  void run(const Frame& frame) const override {
    const int64_t sequences = sequences_.count();
    int64_t* const first_parts = reinterpret_cast<int64_t*>(frame.scratch);
    int64_t keys = 0;
    for (int64_t s = 0; s < sequences; ++s) keys += keys_of(sequences_.at(frame, s));
    const int64_t part_keys = kChunkKeys * divide_up(keys, wanted_parts_ * kChunkKeys);
    first_parts[0] = 0;
    for (int64_t s = 0; s < sequences; ++s) {
      const int64_t own = keys_of(sequences_.at(frame, s));
      first_parts[s + 1] = first_parts[s] + (own > 0 ? divide_up(own, part_keys) : 0);
    }

    const int64_t batch = loop_.batch.count();
    const int64_t parts = first_parts[sequences];
    const auto attend_tasks = [&](int64_t begin, int64_t end, int thread) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t part = task % parts;
        const int64_t* own = std::upper_bound(first_parts, first_parts + sequences, part) - 1;
        const Cursor cursor(loop_.batch, task / parts);
        attend({frame, cursor, sequences_.at(frame, own - first_parts)}, (part - *own) * part_keys,
               part_keys, partials_of(frame, task), thread);
      }
    };
    parallel_for(attending_threads(parts, keys), batch * parts, Schedule::Even, attend_tasks);

    const auto merge_items = [&](int64_t begin, int64_t end, int thread) {
      for (int64_t item = begin; item < end; ++item) {
        const int64_t s = item % sequences;
        const Cursor cursor(loop_.batch, item / sequences);
        merge({frame, cursor, sequences_.at(frame, s)},
              partials_of(frame, item / sequences * parts + first_parts[s]),
              first_parts[s + 1] - first_parts[s], thread);
      }
    };
    parallel_for(merging_threads(parts), batch * sequences, Schedule::Even, merge_items);
  }

  int64_t scratch_bytes() const override {
    return shared_.bytes() + std::max(threads_, merging_threads(most_parts_)) * scratch_.bytes();
  }

  std::string explain() const override {
    return describe(
        text("split into up to ", most_parts_, " parts, in chunks of ", kChunkKeys, " keys"),
        loop_.batch.count() * most_parts_, threads_);
  }

 private:
  static constexpr T kHidden = -std::numeric_limits<T>::infinity();

  // Row head * queries + i of its scores and partial results belongs to the query at position i.
  struct Chunk {
    const Item& item;
    int64_t rows;
    int64_t first_key;
    int64_t keys;
    int thread;
  };

  bool has_long_runs(int stream) const {
    const View& view = loop_.views[stream];
    return view.strides_bytes[-1] == size_of(view.dtype) &&
           (!sequences_.paged() || loop_.page_keys >= kLeastRunKeys);
  }
  bool takes(const Sequence& sequence) const {
    return sequence.queries > 0 && sequence.queries <= few_;
  }
  int64_t keys_of(const Sequence& sequence) const {
    const auto [begin, end] = sequence.visible_keys();
    return takes(sequence) ? end - begin : 0;
  }

  // Neither falls as its arguments grow, so the plan's numbers bound those of any run.
  int attending_threads(int64_t parts, int64_t keys) const {
    const int64_t batch = loop_.batch.count();
    return threads_for(settings_, batch * parts,
                       static_cast<double>(batch) * static_cast<double>(keys) *
                           static_cast<double>((key_stride_ + value_stride_) * (rows_ + 4)) / 16);
  }
  int merging_threads(int64_t parts) const {
    const int64_t batch = loop_.batch.count();
    const int64_t rows = batch * rows_ * (parts + sequences_.count());
    return threads_for(settings_, batch * sequences_.count(),
                       static_cast<double>(rows * (value_stride_ + 40)) / 2);
  }

  T* scratch_at(const Frame& frame, int thread, int64_t offset) const {
    return reinterpret_cast<T*>(frame.scratch + shared_.bytes() + thread * scratch_.bytes() +
                                offset);
  }
  T* scratch_at(const Chunk& chunk, int64_t offset) const {
    return scratch_at(chunk.item.frame, chunk.thread, offset);
  }
  // For each row the sums, and after `value_stride_` of them the peak and the total.
  T* partials_of(const Frame& frame, int64_t task) const {
    return reinterpret_cast<T*>(frame.scratch + partials_) + task * rows_ * partial_stride_;
  }

  // Takes up to `keys` of the visible keys, after the first `skipped`.
  void attend(const Item& item, int64_t skipped, int64_t keys, T* partials, int thread) const {
    const int64_t positions = item.sequence.queries;
    const int64_t rows = loop_.heads.extent * positions;
    const Tile queries =
        dense_tile(scratch_at(item.frame, thread, queries_), compute_, key_stride_);
    for (int64_t head = 0; head < loop_.heads.extent; ++head) {
      move_tile(mover_, queries.at(head * positions, 0), query_rows(item, kQuery, head), positions,
                loop_.key_width.extent);
    }
    const std::array<int64_t, 2> visible = item.sequence.visible_keys();
    const int64_t begin = visible[0] + skipped;
    const int64_t end = std::min(visible[1], begin + keys);
    T* const later = scratch_at(item.frame, thread, chunk_partials_);
    for (int64_t key = begin; key < end; key += kChunkKeys) {
      attend_chunk({item, rows, key, std::min(kChunkKeys, end - key), thread},
                   key == begin ? partials : later);
      for (int64_t row = 0; key != begin && row < rows; ++row) {
        absorb(partials + row * partial_stride_, later + row * partial_stride_);
      }
    }
  }

  void attend_chunk(const Chunk& chunk, T* partials) const {
    T* scores = scratch_at(chunk, scores_);
    score(chunk);

    bool any_hidden = false;
    const auto scale = static_cast<T>(chunk.item.frame.real(scale_));
    for (int64_t row = 0; row < chunk.rows; ++row) {
      T* bias = scratch_at(chunk, bias_);
      const bool hides = make_bias(chunk, row, bias);
      any_hidden = any_hidden || hides;
      const std::array<T, 2> softmax = kernels_.weigh_row(
          scores + row * kChunkKeys, hides || has_slopes_ ? bias : nullptr, chunk.keys, scale);
      std::copy(softmax.begin(), softmax.end(), partials + row * partial_stride_ + value_stride_);
    }

    if (values_in_place_) {
      for_each_run(chunk.item, kValue, chunk.first_key, chunk.keys,
                   [&](int64_t done, const Tile& values, int64_t keys) {
                     add_values(scores + done, chunk.rows, values, keys, partials, done > 0);
                   });
    } else {
      add_values(scores, chunk.rows, staged_values(chunk, nullptr), chunk.keys, partials, false);
    }
    // A weight of zero does not hide a NaN or an infinity in a value. That is rare, so it is looked
    // for in the result, which is then made again from a copy without the hidden values.
    for (int64_t row = 0; any_hidden && row < chunk.rows; ++row) {
      T* sums = partials + row * partial_stride_;
      if (std::all_of(sums, sums + value_stride_, [](T x) { return std::isfinite(x); })) continue;
      const T* weights = scores + row * kChunkKeys;
      add_values(weights, 1, staged_values(chunk, weights), chunk.keys, sums, false);
    }
  }

  // With `weights`, the values of hidden keys become zeros.
  Tile staged_values(const Chunk& chunk, const T* weights) const {
    const Tile to =
        dense_tile(scratch_at(chunk, staged_), loop_.views[kValue].dtype, value_stride_);
    if (value_stride_ != width_of(kValue))
      std::memset(to.data, 0, chunk.keys * to.row_stride_bytes);
    stage(to, chunk.item, kValue, chunk.first_key, chunk.keys);
    for (int64_t key = 0; weights != nullptr && key < chunk.keys; ++key) {
      if (weights[key] != 0 || !std::signbit(weights[key])) continue;
      std::memset(to.at(key, 0).data, 0, to.row_stride_bytes);
    }
    return to;
  }

  static int64_t ahead_of(ConstTile rows) {
    return rows.prefetch_bytes == kUnknownDistance ? 0 : rows.prefetch_bytes;
  }

  void score(const Chunk& chunk) const {
    const DType dtype = loop_.views[kKey].dtype;
    const auto& dots = products_.dot[static_cast<int>(*storage_of(dtype, compute_))];
    const Tile queries = dense_tile(scratch_at(chunk, queries_), compute_, key_stride_);
    const Tile scores = dense_tile(scratch_at(chunk, scores_), compute_, kChunkKeys);
    const auto score_run = [&](int64_t done, const Tile& rows, int64_t keys) {
      for (int64_t row = 0; row < chunk.rows; row += kFewRows) {
        dots[std::min<int64_t>(kFewRows, chunk.rows - row) - 1](
            {queries.at(row, 0).data, queries.row_stride_bytes, rows.data, rows.row_stride_bytes,
             scores.at(row, done).data, scores.row_stride_bytes, keys, loop_.key_width.extent,
             /*accumulate=*/false, ahead_of(rows)});
      }
    };
    if (keys_in_place_)
      return for_each_run(chunk.item, kKey, chunk.first_key, chunk.keys, score_run);
    const Tile staged = dense_tile(scratch_at(chunk, staged_), dtype, key_stride_);
    stage(staged, chunk.item, kKey, chunk.first_key, chunk.keys);
    score_run(0, staged, chunk.keys);
  }

  // Returns whether any key may be hidden. If none is, the bias is written only for slopes.
  bool make_bias(const Chunk& chunk, int64_t row, T* bias) const {
    const Sequence& sequence = chunk.item.sequence;
    const int64_t head = row / sequence.queries;
    const int64_t position = row % sequence.queries;
    const std::array<int64_t, 2> visible = sequence.visible_keys(position, position);
    const int64_t begin = std::clamp<int64_t>(visible[0] - chunk.first_key, 0, chunk.keys);
    const int64_t end = std::clamp(visible[1] - chunk.first_key, begin, chunk.keys);
    const bool hides = mask_kind_ != MaskKind::None || end - begin < chunk.keys;
    if (!hides && !has_slopes_) return false;
    std::fill(bias, bias + begin, kHidden);
    std::fill(bias + end, bias + kChunkKeys, kHidden);
    if (mask_kind_ == MaskKind::None) {
      std::fill(bias + begin, bias + end, T{0});
    } else {
      move_tile(mover_, dense_tile(bias + begin, compute_, 0),
                query_rows(chunk.item, kMask, head).at(position, chunk.first_key + begin), 1,
                end - begin);
    }
    if (mask_kind_ == MaskKind::Flags) {
      for (int64_t key = begin; key < end; ++key) bias[key] = bias[key] != 0 ? T{0} : kHidden;
    }
    if (has_slopes_) {
      kernels_.tilt_row(bias, chunk.keys, slope<T>(chunk.item, head),
                        static_cast<T>(position + sequence.last_diagonal - chunk.first_key));
    }
    return hides;
  }

  void add_values(const T* weights, int64_t rows, ConstTile values, int64_t keys, T* sums,
                  bool accumulate) const {
    const auto& tiles = products_.streamed[static_cast<int>(*storage_of(values.dtype, compute_))];
    TileJob job{nullptr,
                kChunkKeys * sizeof(T),
                sizeof(T),
                nullptr,
                values.row_stride_bytes,
                nullptr,
                partial_stride_ * static_cast<int64_t>(sizeof(T)),
                keys,
                accumulate};
    job.ahead_bytes = ahead_of(values);
    for (int64_t row = 0; row < rows; row += kFewRows) {
      const auto& kernels = tiles[std::min<int64_t>(kFewRows, rows - row) - 1];
      job.left = reinterpret_cast<const std::byte*>(weights + row * kChunkKeys);
      for (int64_t vector = 0; vector < value_vectors_; vector += products_.tile_vectors) {
        const int64_t column = vector * products_.lanes;
        job.right = values.at(0, column).data;
        job.sums = reinterpret_cast<std::byte*>(sums + row * partial_stride_ + column);
        kernels[std::min(products_.tile_vectors, value_vectors_ - vector) - 1](job);
      }
    }
  }

  // Joins one row's partial results.
  void absorb(T* into, const T* from) const {
    const int64_t at = value_stride_;
    const T peak = std::max(into[at], from[at]);
    const auto factor = [peak](T own) { return own == peak ? T{1} : std::exp(own - peak); };
    const T kept = factor(into[at]);
    const T added = factor(from[at]);
    products_.blend(reinterpret_cast<std::byte*>(into), 0, reinterpret_cast<const std::byte*>(from),
                    0, 1, at, kept, added);
    into[at] = peak;
    into[at + 1] = kept * into[at + 1] + added * from[at + 1];
  }

  void merge(const Item& item, const T* partials, int64_t parts, int thread) const {
    if (!takes(item.sequence)) return;
    const int64_t width = loop_.value_width.extent;
    const int64_t positions = item.sequence.queries;
    T* result = scratch_at(item.frame, thread, chunk_partials_);
    for (int64_t row = 0; row < loop_.heads.extent * positions; ++row) {
      std::fill_n(result, partial_stride_, T{0});
      result[value_stride_] = kHidden;
      for (int64_t part = 0; part < parts; ++part) {
        absorb(result, partials + (part * rows_ + row) * partial_stride_);
      }
      const auto write = [&](int stream, T* values, int64_t count) {
        move_tile(mover_, query_rows(item, stream, row / positions).at(row % positions, 0),
                  dense_tile(values, compute_, 0), 1, count);
      };
      const T total = result[value_stride_ + 1];
      const T divisor = total == 0 ? T{1} : total;
      for (int64_t i = 0; i < width; ++i) result[i] /= divisor;
      write(kOutput, result, width);
      if (!has_log_totals_) continue;
      result[value_stride_] += std::log(total);
      write(kLogTotal, result + value_stride_, 1);
    }
  }

  const AttentionKernels<T>& kernels_;
  Settings settings_;
  int64_t few_;
  int64_t rows_;  // at most: heads times queries
  int64_t key_stride_;
  int64_t value_vectors_;
  int64_t value_stride_;
  int64_t partial_stride_;
  int64_t wanted_parts_;  // of all sequences together
  bool keys_in_place_;
  bool values_in_place_;
  int64_t most_parts_;
  int threads_;
  ScratchLayout shared_;  // opens with the number of each sequence's first part
  int64_t partials_;
  ScratchLayout scratch_;  // of each thread
  int64_t queries_;
  int64_t scores_;
  int64_t bias_;
  int64_t staged_;
  int64_t chunk_partials_;
};

}  // namespace

StepPointer make_split_attention(const AttentionProblem& problem, const AttentionLoop& loop,
                                 int64_t few, const Settings& settings) {
  if (problem.compute == DType::F64) {
    return std::make_unique<SplitAttention<double>>(problem, loop, few, settings);
  }
  return std::make_unique<SplitAttention<float>>(problem, loop, few, settings);
}

}  // namespace stridewise::cpu
