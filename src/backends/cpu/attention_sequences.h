// The sequences of an attention problem, as a run finds them. Without pages there is one.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "backends/cpu/tile.h"
#include "engines/attention.h"

namespace stridewise::cpu {

// Positions count from its first query.
struct Sequence {
  int64_t index;
  int64_t first_query;
  int64_t queries;
  int64_t keys;
  int64_t first_diagonal;
  int64_t last_diagonal;

  // The keys that the band shows to some position in [first, last] lie in [begin, end).
  std::array<int64_t, 2> visible_keys(int64_t first, int64_t last) const {
    const int64_t begin = std::clamp<int64_t>(first + first_diagonal, 0, keys);
    return {begin, std::clamp(last + last_diagonal + 1, begin, keys)};
  }
  std::array<int64_t, 2> visible_keys() const { return visible_keys(0, queries - 1); }
};

class Sequences {
 public:
  Sequences(const AttentionProblem& problem, const AttentionLoop& loop, const MoveKernels& mover);

  bool paged() const { return pages_.has_value(); }
  int64_t count() const { return pages_ ? pages_->lengths.shape[0] : 1; }
  int64_t most_queries() const { return pages_ && !pages_->query_starts ? 1 : whole_.queries; }
  // Refuses bad starts and table entries. The other functions trust them.
  void check(const Frame& frame) const;

  Sequence at(const Frame& frame, int64_t index) const;
  int64_t page(const Frame& frame, const Sequence& sequence, int64_t entry) const {
    const Dims& strides = pages_->tables.strides_bytes;
    return read(frame, pages_->tables, sequence.index * strides[0] + entry * strides[1]);
  }

  // Numbers the tiles of up to `positions` queries of one sequence, whatever the starts are. That
  // leaves gaps: a number's tile may start at or after the end of its sequence.
  int64_t tiles(int64_t positions) const;
  struct TileStart {
    Sequence sequence;
    int64_t first_position;
  };
  TileStart find_tile(const Frame& frame, int64_t number, int64_t positions) const;

 private:
  int64_t read(const Frame& frame, const View& view, int64_t offset_bytes) const {
    const std::byte* element = frame.write(view.place) + offset_bytes;
    if (view.dtype != DType::I32) return read_as<int64_t>(mover_, element, view.dtype);
    // The usual dtype. With small pages, the general way would cost as much as the keys.
    int32_t value = 0;
    std::memcpy(&value, element, sizeof(value));
    return value;
  }
  int64_t start(const Frame& frame, int64_t index) const;
  void check_starts(const Frame& frame) const;

  std::optional<AttentionPages> pages_;
  std::optional<CheckProblem> tables_check_;
  std::optional<CheckProblem> starts_check_;
  Sequence whole_;
  int64_t page_keys_;
  const MoveKernels& mover_;
};

}  // namespace stridewise::cpu
