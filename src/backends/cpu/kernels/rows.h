// What a kernel of the rows engine is given.
#pragma once

#include <bit>

#include "backends/cpu/kernels/kernels.h"
#include "engines/rows.h"

namespace stridewise::cpu {

// Arrays of the compute type, each with room for whole blocks.
struct Arrays {
  std::byte* data = nullptr;
  int64_t stride_bytes = 0;
  int count = 0;
};

inline constexpr int64_t kRowsAbreast = 4;
inline constexpr int64_t kMaxAbreastVectors = 8;

struct RowsJob {
  const Operand* outputs;
  int output_count;
  const Operand* inputs;
  // A value for each row: adjacent ones of the compute type, or a Splat.
  const Operand* row_inputs;
  Operand origins;     // likewise, but int64 for `along`
  Arrays row_outputs;  // all that the formula has
  Arrays totals;       // to add to
  int64_t rows;
  int64_t columns;
  int64_t visible;       // columns of the first row; clamped to the row
  int64_t visible_step;  // from row to row
  std::byte* kept;
  // `along` takes four rows at once. They are whole, and of 1 to kMaxAbreastVectors vectors, for
  // each of which `kept` has a block.
  bool abreast;
  bool looks_ahead;  // `along` prefetches the outputs and the next row
};

}  // namespace stridewise::cpu
