// The gather engine on the CPU. A task turns some indices into offsets, and moves a tile: a row for
// each index, and columns along which the index stays the same.

#include "engines/gather.h"

#include <cstdlib>
#include <cstring>

#include "backends/cpu/parallel.h"
#include "backends/cpu/steps.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {
namespace {

constexpr int64_t kTileRows = 512;
constexpr int64_t kTileBytes = 128 << 10;
// Fewer elements than this do not pay for a call that moves them.
constexpr int64_t kShortRun = 16;

// Single elements, each at its offset.
template <class Byte>
struct Scattered {
  Byte* data;
  const int64_t* offsets_bytes;

  Byte* operator[](int64_t i) const { return data + offsets_bytes[i]; }
};

struct Adjacent {
  std::byte* data;
  int64_t size;

  std::byte* operator[](int64_t i) const { return data + i * size; }
};

template <class To, class From>
void copy_elements(To to, From from, int64_t count, int64_t size) {
  const auto copy = [=]<class Bits>(Bits /*zero*/) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) std::memcpy(to[i], from[i], sizeof(Bits));
  };
  if (size == 1) return copy(uint8_t{});
  if (size == 2) return copy(uint16_t{});
  size == 4 ? copy(uint32_t{}) : copy(uint64_t{});
}

// Takes the last axis that qualifies out of the nest, or else gives one of extent 1.
template <class Predicate>
Axis take_last_that(Nest& nest, const Predicate& qualifies) {
  for (int i = static_cast<int>(nest.axes.size()) - 1; i >= 0; --i) {
    if (qualifies(nest.axes[i])) return nest.take(i);
  }
  return {};
}

class GatherStep final : public Step {
 public:
  GatherStep(const GatherProblem& problem, const Settings& settings)
      : problem_(problem),
        set_(instruction_set_of(settings)),
        mover_(move_kernels(set_)),
        tasks_(plan_loop(problem)) {
    const int64_t size = size_of(problem.source.dtype);
    const bool index_is_fastest =
        !tasks_.axes.empty() && tasks_.axes.back().strides_bytes[kIndexStream] != 0;
    columns_ = take_last_that(
        tasks_, [](const Axis& axis) { return axis.strides_bytes[kIndexStream] == 0; });
    rows_ = take_last_that(tasks_, [](const Axis& axis) { return axis.extent >= kShortRun; });
    if (rows_.extent == 1) rows_ = tasks_.take_last();

    const Offsets& steps = columns_.strides_bytes;
    dense_ = problem.source.dtype == problem.destination.dtype && steps[kPlainStream] == size &&
             steps[kTableStream] == size;
    const bool table_is_turned = !dense_ && rows_.extent >= kShortRun &&
                                 std::abs(problem.row_stride_bytes) < std::abs(steps[kTableStream]);
    by_column_ = index_is_fastest || table_is_turned || columns_.extent < (dense_ ? 3 : kShortRun);

    const int64_t count = problem.indices.count();
    const int64_t runs = by_column_ ? count : count / columns_.extent;
    threads_ = threads_for(
        settings, count,
        static_cast<double>(count * size) / 8 + static_cast<double>(runs) * (by_column_ ? 2 : 8));
    tile_columns_ = std::min(columns_.extent, by_column_ ? kShortRun : kTileBytes / size);
    tile_rows_ = std::min({kTileRows, divide_up(rows_.extent, threads_),
                           divide_up(kTileBytes, tile_columns_ * size)});
    // By column, the next task wants the same columns of the table, which are then in the cache.
    tasks_.axes.push_back(rows_.in_steps_of(tile_rows_));
    tasks_.axes.insert(tasks_.axes.end() - (by_column_ ? 1 : 0),
                       columns_.in_steps_of(tile_columns_));
    threads_ = static_cast<int>(std::min<int64_t>(threads_, tasks_.count()));
  }

  void run(const Frame& frame) const override {
    if (problem_.rows == 0) return;
    parallel_for(threads_, tasks_.count(), Schedule::Even, [&](int64_t begin, int64_t end, int) {
      Cursor cursor(tasks_, begin);
      for (int64_t task = begin; task < end; ++task, cursor.advance()) move_task(frame, cursor);
    });
  }

  std::string explain() const override {
    return text(problem_, by_column_ ? ", element by element" : ", row by row",
                describe_work(set_, tasks_.count(), threads_));
  }

 private:
  // Replaces the indices in `table` by offsets, and leaves out those to skip. Returns how many
  // stay.
  int64_t locate(int64_t* plain, int64_t* table, int64_t count) const {
    const int64_t wrap = problem_.wrap();
    const int64_t skipped = problem_.skipped.value_or(-1);
    const int64_t limit = problem_.rows;
    const int64_t block_rows = problem_.block_rows;
    const int64_t row_stride = problem_.row_stride_bytes;
    const int64_t block_gap = problem_.block_stride_bytes - block_rows * row_stride;
    const int64_t plain_step = rows_.strides_bytes[kPlainStream];
    const int64_t table_step = rows_.strides_bytes[kTableStream];
    int64_t kept = 0;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t index = table[i] + (table[i] < 0 ? wrap : 0);
      if (index < 0 || index >= limit || index == skipped) continue;
      plain[kept] = i * plain_step;
      table[kept++] = i * table_step + index * row_stride +
                      (block_rows > 0 ? index / block_rows * block_gap : 0);
    }
    return kept;
  }

  void move_column(Scattered<std::byte> to, Scattered<const std::byte> from, int64_t count) const {
    const DType to_dtype = problem_.destination.dtype;
    const DType from_dtype = problem_.source.dtype;
    if (to_dtype == from_dtype) return copy_elements(to, from, count, size_of(to_dtype));
    std::byte before[kTileRows * 8];
    std::byte after[kTileRows * 8];
    copy_elements(Adjacent{before, size_of(from_dtype)}, from, count, size_of(from_dtype));
    move_tile(mover_, dense_tile(after, to_dtype, 0), dense_tile(before, from_dtype, 0), 1, count);
    copy_elements(to, Adjacent{after, size_of(to_dtype)}, count, size_of(to_dtype));
  }

  void move_task(const Frame& frame, const Cursor& cursor) const {
    const int64_t rows =
        std::min(tile_rows_, rows_.extent - cursor.index(by_column_ ? -1 : -2) * tile_rows_);
    const int64_t columns = std::min(
        tile_columns_, columns_.extent - cursor.index(by_column_ ? -2 : -1) * tile_columns_);
    int64_t offsets[2][kTileRows];
    move_tile(mover_, dense_tile(offsets[kTableStream], DType::I64, 0),
              {frame.read(problem_.indices.place) + cursor.offset_bytes(kIndexStream),
               problem_.indices.dtype, 0, rows_.strides_bytes[kIndexStream]},
              1, rows);
    const int64_t kept = locate(offsets[kPlainStream], offsets[kTableStream], rows);

    const int written = problem_.scatters ? kTableStream : kPlainStream;
    const int read = problem_.scatters ? kPlainStream : kTableStream;
    const Tile to{frame.write(problem_.destination.place) + cursor.offset_bytes(written),
                  problem_.destination.dtype, 0, columns_.strides_bytes[written]};
    const ConstTile from{frame.read(problem_.source.place) + cursor.offset_bytes(read),
                         problem_.source.dtype, 0, columns_.strides_bytes[read]};
    if (by_column_) {
      for (int64_t column = 0; column < columns; ++column) {
        move_column({to.at(0, column).data, offsets[written]},
                    {from.at(0, column).data, offsets[read]}, kept);
      }
    } else if (dense_ && kept == rows && !problem_.scatters) {
      const int64_t bytes = columns * size_of(to.dtype);
      const int64_t stride = rows_.strides_bytes[kPlainStream];
      mover_.gather({to.data, stride, prefetch_distance(bytes, stride)}, {from.data, 1},
                    offsets[read], rows, bytes);
    } else {
      for (int64_t row = 0; row < kept; ++row) {
        move_tile(mover_, to.shifted(offsets[written][row]), from.shifted(offsets[read][row]), 1,
                  columns);
      }
    }
  }

  GatherProblem problem_;
  InstructionSet set_;
  const MoveKernels& mover_;
  Nest tasks_;
  Axis rows_;
  Axis columns_;
  bool dense_;      // rows are runs of bytes on both sides
  bool by_column_;  // the inner loop goes from index to index
  int64_t tile_rows_;
  int64_t tile_columns_;
  int threads_;
};

}  // namespace

StepPointer make_step(const GatherProblem& problem, const Settings& settings) {
  return std::make_unique<GatherStep>(problem, settings);
}

}  // namespace stridewise::cpu
