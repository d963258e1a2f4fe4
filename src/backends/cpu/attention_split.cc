// Attention for few queries, as in decoding.
//
// Each chunk of keys gives every query a peak, a total and sums of values. A second phase merges
// the chunks in order, so the result does not depend on which thread took which.

#include <cmath>
#include <cstring>
#include <limits>

#include "backends/cpu/attention.h"

namespace stridewise::cpu {
namespace {

constexpr int64_t kChunkKeys = 256;

template <class T>
class SplitAttention final : public AttentionStep {
 public:
  SplitAttention(const AttentionProblem& problem, const AttentionLoop& loop,
                 const Settings& settings)
      : AttentionStep(problem, loop, settings),
        kernels_(attention_kernels<T>(set_)),
        rows_(loop.heads.extent * loop.queries.extent),
        key_stride_(round_up(loop.key_width.extent, products_.lanes)),
        value_stride_(round_up(loop.value_width.extent, products_.lanes)),
        partial_stride_(value_stride_ + products_.lanes),
        keys_(visible_keys(0, loop.queries.extent - 1)),
        chunks_(divide_up(keys_[1] - keys_[0], kChunkKeys)),
        keys_in_place_(loop.key_width.strides_bytes[kKey] == size_of(dtypes_[kKey])),
        values_in_place_(loop.value_width.strides_bytes[kValue] == size_of(dtypes_[kValue]) &&
                         loop.value_width.extent == value_stride_) {
    const int64_t batch = loop.batch.count();
    const double cycles = static_cast<double>(batch * (keys_[1] - keys_[0])) *
                          static_cast<double>((key_stride_ + value_stride_) * (rows_ + 4)) / 16;
    threads_ = threads_for(settings, batch * chunks_, cycles);
    merge_threads_ =
        threads_for(settings, batch,
                    static_cast<double>(batch * rows_ * (chunks_ + 1) * (value_stride_ + 40)) / 2);
    partials_bytes_ =
        round_up(batch * chunks_ * rows_ * partial_stride_ * sizeof(T), kWorkspaceAlignment);

    const auto reserve = [&](int64_t values) { return scratch_.reserve(values * sizeof(T)); };
    queries_ = reserve(rows_ * std::max(key_stride_, value_stride_));
    scores_ = reserve(rows_ * kChunkKeys);
    bias_ = reserve(kChunkKeys);
    staged_ = reserve(kChunkKeys * std::max(key_stride_, value_stride_));
  }

  void run(const Frame& frame) const override {
    const int64_t batch = loop_.batch.count();
    parallel_for(threads_, batch * chunks_, Schedule::Even,
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t task = begin; task < end; ++task) {
                     attend(frame, Cursor(loop_.batch, task / chunks_), task, thread);
                   }
                 });
    parallel_for(merge_threads_, batch, Schedule::Even,
                 [&](int64_t begin, int64_t end, int thread) {
                   for (int64_t item = begin; item < end; ++item) {
                     merge(frame, Cursor(loop_.batch, item), item * chunks_, thread);
                   }
                 });
  }

  int64_t scratch_bytes() const override {
    return partials_bytes_ + std::max(threads_, merge_threads_) * scratch_.bytes();
  }

  std::string explain() const override {
    return describe(text("split into ", chunks_, " chunks of up to ", kChunkKeys, " keys"),
                    loop_.batch.count() * chunks_, threads_);
  }

 private:
  static constexpr T kHidden = -std::numeric_limits<T>::infinity();

  T* scratch_at(const Frame& frame, int thread, int64_t offset) const {
    return reinterpret_cast<T*>(frame.scratch + partials_bytes_ + thread * scratch_.bytes() +
                                offset);
  }
  // The sums, and after `value_stride_` of them the peak and the total.
  T* partial(const Frame& frame, int64_t task, int64_t row) const {
    return reinterpret_cast<T*>(frame.scratch) + (task * rows_ + row) * partial_stride_;
  }

  void attend(const Frame& frame, const Cursor& cursor, int64_t task, int thread) const {
    const int64_t first_key = keys_[0] + task % chunks_ * kChunkKeys;
    const int64_t keys = std::min(kChunkKeys, keys_[1] - first_key);
    const int64_t positions = loop_.queries.extent;
    T* scores = scratch_at(frame, thread, scores_);
    score(frame, cursor, first_key, keys, thread);

    bool any_biased = false;
    const auto scale = static_cast<T>(frame.real(scale_));
    for (int64_t row = 0; row < rows_; ++row) {
      T* bias = scratch_at(frame, thread, bias_);
      const ConstTile mask = matrix(frame, cursor, kMask, row / positions);
      const bool biased = make_bias(mask, row % positions, first_key, keys, bias);
      any_biased = any_biased || biased;
      const std::array<T, 2> softmax =
          kernels_.weigh_row(scores + row * kChunkKeys, biased ? bias : nullptr, keys, scale);
      std::copy(softmax.begin(), softmax.end(), partial(frame, task, row) + value_stride_);
    }

    const Tile given = matrix(frame, cursor, kValue).at(first_key, 0);
    const Tile staged = dense_tile(scratch_at(frame, thread, staged_), compute_, value_stride_);
    if (!values_in_place_) stage_values(staged, given, keys, nullptr);
    for (int64_t row = 0; row < rows_; row += kFewRows) {
      add_values(scores + row * kChunkKeys, std::min<int64_t>(kFewRows, rows_ - row),
                 values_in_place_ ? given : staged, keys, partial(frame, task, row));
    }
    // A weight of zero does not hide a NaN or an infinity in a value. That is rare, so it is looked
    // for in the result, which is then made again from a copy without the hidden values.
    for (int64_t row = 0; any_biased && row < rows_; ++row) {
      T* sums = partial(frame, task, row);
      if (std::all_of(sums, sums + value_stride_, [](T x) { return std::isfinite(x); })) continue;
      stage_values(staged, given, keys, scores + row * kChunkKeys);
      add_values(scores + row * kChunkKeys, 1, staged, keys, sums);
    }
  }

  // With `weights`, the values of hidden keys become zeros.
  void stage_values(Tile to, ConstTile from, int64_t keys, const T* weights) const {
    std::memset(to.data, 0, keys * to.row_stride_bytes);
    move_tile(mover_, to, from, keys, loop_.value_width.extent);
    for (int64_t key = 0; weights != nullptr && key < keys; ++key) {
      if (weights[key] != 0 || !std::signbit(weights[key])) continue;
      std::memset(to.at(key, 0).data, 0, to.row_stride_bytes);
    }
  }

  void score(const Frame& frame, const Cursor& cursor, int64_t first_key, int64_t keys,
             int thread) const {
    const int64_t width = loop_.key_width.extent;
    const int64_t positions = loop_.queries.extent;
    const Tile queries = dense_tile(scratch_at(frame, thread, queries_), compute_, key_stride_);
    for (int64_t head = 0; head < loop_.heads.extent; ++head) {
      move_tile(mover_, queries.at(head * positions, 0), matrix(frame, cursor, kQuery, head),
                positions, width);
    }
    Tile block = matrix(frame, cursor, kKey).at(first_key, 0);
    if (!keys_in_place_) {
      const Tile dense = dense_tile(scratch_at(frame, thread, staged_), block.dtype, key_stride_);
      move_tile(mover_, dense, block, keys, width);
      block = dense;
    }
    const auto& dots = products_.dot[static_cast<int>(*storage_of(block.dtype, compute_))];
    const Tile scores = dense_tile(scratch_at(frame, thread, scores_), compute_, kChunkKeys);
    for (int64_t row = 0; row < rows_; row += kFewRows) {
      dots[std::min<int64_t>(kFewRows, rows_ - row) - 1](
          {queries.at(row, 0).data, queries.row_stride_bytes, block.data, block.row_stride_bytes,
           scores.at(row, 0).data, scores.row_stride_bytes, keys, width, /*accumulate=*/false});
    }
  }

  // Returns whether the query needs a bias at all.
  bool make_bias(ConstTile mask, int64_t position, int64_t first_key, int64_t keys, T* bias) const {
    const std::array<int64_t, 2> visible = visible_keys(position, position);
    const int64_t begin = std::clamp<int64_t>(visible[0] - first_key, 0, keys);
    const int64_t end = std::clamp(visible[1] - first_key, begin, keys);
    if (mask_kind_ == MaskKind::None && end - begin == keys) return false;
    std::fill_n(bias, kChunkKeys, kHidden);
    if (mask_kind_ == MaskKind::None) {
      std::fill(bias + begin, bias + end, T{0});
      return true;
    }
    move_tile(mover_, dense_tile(bias + begin, compute_, 0), mask.at(position, first_key + begin),
              1, end - begin);
    if (mask_kind_ == MaskKind::Flags) {
      for (int64_t key = begin; key < end; ++key) bias[key] = bias[key] != 0 ? T{0} : kHidden;
    }
    return true;
  }

  void add_values(const T* weights, int64_t rows, ConstTile values, int64_t keys, T* sums) const {
    const auto& tiles = products_.streamed[static_cast<int>(*storage_of(values.dtype, compute_))];
    const int64_t panel = products_.lanes * products_.tile_vectors;
    for (int64_t column = 0; column < value_stride_; column += panel) {
      tiles[rows - 1][std::min(panel, value_stride_ - column) / products_.lanes - 1](
          {reinterpret_cast<const std::byte*>(weights), kChunkKeys * sizeof(T), sizeof(T),
           values.at(0, column).data, values.row_stride_bytes,
           reinterpret_cast<std::byte*>(sums + column),
           partial_stride_ * static_cast<int64_t>(sizeof(T)), keys, /*accumulate=*/false});
    }
  }

  void merge(const Frame& frame, const Cursor& cursor, int64_t first_task, int thread) const {
    const int64_t width = loop_.value_width.extent;
    T* result = scratch_at(frame, thread, queries_);
    for (int64_t row = 0; row < rows_; ++row) {
      T peak = kHidden;
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        peak = std::max(peak, partial(frame, first_task + chunk, row)[value_stride_]);
      }
      std::fill_n(result, width, T{0});
      T total = 0;
      for (int64_t chunk = 0; chunk < chunks_; ++chunk) {
        const T* sums = partial(frame, first_task + chunk, row);
        const T factor = sums[value_stride_] == peak ? T{1} : std::exp(sums[value_stride_] - peak);
        total += factor * sums[value_stride_ + 1];
        for (int64_t i = 0; i < width; ++i) result[i] += factor * sums[i];
      }
      const T divisor = total == 0 ? T{1} : total;
      for (int64_t i = 0; i < width; ++i) result[i] /= divisor;
      const int64_t positions = loop_.queries.extent;
      move_tile(mover_, matrix(frame, cursor, kOutput, row / positions).at(row % positions, 0),
                dense_tile(result, compute_, 0), 1, width);
    }
  }

  const AttentionKernels<T>& kernels_;
  int64_t rows_;  // heads times queries
  int64_t key_stride_;
  int64_t value_stride_;
  int64_t partial_stride_;
  std::array<int64_t, 2> keys_;
  int64_t chunks_;
  bool keys_in_place_;
  bool values_in_place_;
  int threads_;
  int merge_threads_;
  int64_t partials_bytes_;
  ScratchLayout scratch_;
  int64_t queries_;
  int64_t scores_;
  int64_t bias_;
  int64_t staged_;
};

}  // namespace

StepPointer make_split_attention(const AttentionProblem& problem, const AttentionLoop& loop,
                                 const Settings& settings) {
  if (problem.compute == DType::F64) {
    return std::make_unique<SplitAttention<double>>(problem, loop, settings);
  }
  return std::make_unique<SplitAttention<float>>(problem, loop, settings);
}

}  // namespace stridewise::cpu
