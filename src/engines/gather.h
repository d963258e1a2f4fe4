// The gather engine: indexed rows, in or out.
#pragma once

#include <optional>

#include "core/bindings.h"
#include "engines/nest.h"

namespace stridewise {

// A copy in which an index moves each address of one side, the table, by so many rows. The three
// views are in memory and have one shape, in which the table's is its row 0: an index that serves a
// whole row has the stride 0 along it, and so has the table along the axes that only list indices.
// A batch axis is one on which both have a stride.
//
// Elements move as in the copy engine. Indices have any integer dtype. An index outside [0, rows)
// is never followed, and its element of the destination stays as it was; where that is an error,
// an earlier check says so. If several elements go to one place, it gets one of them.
struct GatherProblem {
  View destination;
  View source;
  View indices;
  bool scatters = false;  // the table is the destination, and not the source
  int64_t rows = 0;
  int64_t row_stride_bytes = 0;
  // Unless 0, index i is row i % block_rows of block i / block_rows.
  int64_t block_rows = 0;
  int64_t block_stride_bytes = 0;
  bool counts_from_end = false;                   // a negative index has `rows` added first
  std::optional<int64_t> skipped = std::nullopt;  // a row that is treated as outside the table

  const View& table() const { return scatters ? destination : source; }
  const View& plain() const { return scatters ? source : destination; }
  // Makes the table so far the first of `blocks`, as in a paged cache.
  void repeat_in_blocks(int64_t blocks, int64_t stride_bytes) {
    block_rows = rows;
    block_stride_bytes = stride_bytes;
    rows *= blocks;
  }
  // What is added to a negative index. A uint64 over 2^63 only looks like one.
  int64_t wrap() const { return counts_from_end && indices.dtype != DType::U64 ? rows : 0; }
};

// The rows of `table` lie along `axis`. Its other axes, and `indices`, broadcast to the shape of
// the remaining view. So for x [n, c] and targets [n], gathering(y, x, 1, targets) picks y [n]; for
// a table [v, d] and ids [n, 1], gathering(y, table, 0, ids) fills y [n, d].
GatherProblem gathering(const View& destination, const View& table, int axis, const View& indices);
GatherProblem scattering(const View& table, int axis, const View& source, const View& indices);

// destination[i..., :] = matrix[indices[i...], :]
GatherProblem gathering_rows(const View& destination, const View& matrix, View indices);
// destination[..., j] = rows[..., indices[..., j]]
GatherProblem gathering_elements(const View& destination, View rows, const View& indices);

// The streams of the loop. The plain side comes first, since it has a stride on every axis.
enum GatherStream { kPlainStream, kTableStream, kIndexStream };

Nest plan_loop(const GatherProblem& problem);

// As "gather from 7 rows", with the merged axes.
std::ostream& operator<<(std::ostream& stream, const GatherProblem& problem);

}  // namespace stridewise
