// The attention engine's vector kernels.
//
// A bias is added to the scaled scores, and -inf in it hides a key. Hidden keys get the weight -0,
// which no other key has.
#pragma once

#include "backends/cpu/kernels/kernels.h"

namespace stridewise::cpu {

// Each query of a tile is one lane of `vectors` vectors. Rows are `stride` values apart.
template <class T>
struct QueryTile {
  int64_t vectors;
  int64_t stride;
  int64_t value_width;
  T* scores;  // a row for each key of a block
  T* peak;
  T* total;
  T* sums;  // a row for each column of the values
};

enum class MaskKind { None, Flags, Additive };

template <class T>
struct AttentionKernels {
  // Turns a block of the mask into a bias in which each query sees only keys in [first, last].
  // Returns whether any key is visible.
  bool (*make_bias)(const QueryTile<T>& tile, T* mask, MaskKind kind, int64_t keys, const T* first,
                    const T* last);
  // Turns scores into weights, and rescales the sums to the new peak. The bias may be null.
  void (*weigh_block)(const QueryTile<T>& tile, const T* bias, int64_t keys, T scale);
  // Adds weights times values to the sums as the packed kernel does, but passes over hidden keys.
  void (*add_visible)(const QueryTile<T>& tile, const std::byte* values, int64_t key_stride_bytes,
                      int64_t column_stride_bytes, int64_t keys);
  // Divides the sums by the totals. Returns whether all are finite.
  bool (*normalise)(const QueryTile<T>& tile);
  // Turns one query's scores, with room for whole vectors, into weights. Returns peak and total.
  std::array<T, 2> (*weigh_row)(T* scores, const T* bias, int64_t keys, T scale);
};

template <class T>
const AttentionKernels<T>& attention_kernels(InstructionSet set);

}  // namespace stridewise::cpu
