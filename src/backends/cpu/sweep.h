// Cuts an element loop into tiles and deals them out to threads, for the map and copy steps.
#pragma once

#include <optional>
#include <string>

#include "backends/cpu/parallel.h"
#include "engines/elements.h"

namespace stridewise::cpu {

class Sweep {
 public:
  // A tile has at most `tile_elements`. `cycles_per_element` decides how many threads pay.
  Sweep(ElementLoop loop, int64_t tile_elements, double cycles_per_element,
        const Settings& settings);

  const Axis& rows() const { return loop_.rows; }
  const Axis& columns() const { return loop_.columns; }
  int64_t tile_rows() const { return tile_rows_; }
  int64_t tile_columns() const { return tile_columns_; }
  int threads() const { return threads_; }
  // For a stream whose tiles are short and far apart, the distance to its next one.
  std::optional<int64_t> prefetch_bytes(int stream) const;
  std::string explain() const;

  // Calls body(cursor, rows, columns, thread) for each tile.
  template <class Body>
  void for_each_tile(const Body& body) const {
    parallel_for(threads_, tasks_, Schedule::Even, [&](int64_t begin, int64_t end, int thread) {
      Cursor cursor(tiles_, begin);
      for (int64_t task = begin;; cursor.advance()) {
        body(cursor, std::min(tile_rows_, rows().extent - cursor.index(row_axis_) * tile_rows_),
             std::min(tile_columns_, columns().extent - cursor.index(-1) * tile_columns_), thread);
        if (++task == end) break;
      }
    });
  }

 private:
  ElementLoop loop_;
  Settings settings_;
  int64_t tile_rows_;
  int64_t tile_columns_;
  Nest tiles_;
  int row_axis_ = -2;
  int64_t tasks_;
  int threads_;
};

// Puts the longer axis inside when rows are too short for vectors.
ElementLoop with_long_rows(ElementLoop loop);

}  // namespace stridewise::cpu
