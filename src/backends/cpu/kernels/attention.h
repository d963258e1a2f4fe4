// The attention engine's vector kernels.
//
// A bias is added to the scaled scores, and -inf in it hides a key. Hidden keys get the weight -0,
// which no other key has.
#pragma once

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {

inline constexpr int64_t kMaxTileQueries = 64;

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

// Some rows of such lanes.
template <class T>
struct LaneRows {
  int64_t vectors;
  int64_t stride;
  int64_t rows;
  T* values;
};

// left @ right, for sums. The rows of right and sums are `vectors` vectors, `stride` values apart.
template <class T>
struct Product {
  ConstTile left;
  int64_t rows;
  int64_t depth;
  const T* right;
  T* sums;
  int64_t stride;
  int64_t vectors;
};

enum class MaskKind { None, Flags, Additive };

template <class T>
struct AttentionKernels {
  // Turns a block of the mask into a bias in which each query sees only keys in [first, last], and
  // which falls by its slope for each key before the last. The slopes may be null. Returns whether
  // any key is visible.
  bool (*make_bias)(const LaneRows<T>& mask, MaskKind kind, const T* first, const T* last,
                    const T* slopes);
  // Turns scores into weights, and rescales the sums to the new peak. The bias may be null.
  void (*weigh_block)(const QueryTile<T>& tile, const T* bias, int64_t keys, T scale);
  // Adds to the sums as the packed kernel does, but passes over the weights of hidden keys.
  void (*add_visible)(const Product<T>& product, bool weights_are_left);
  // Divides the sums by the totals. Returns whether all are finite.
  bool (*normalise)(const QueryTile<T>& tile);

  // These two take one query's keys along the lanes, with room for whole vectors.
  // Adds slope * (key - last) to the bias of visible keys.
  void (*tilt_row)(T* bias, int64_t keys, T slope, T last);
  // Turns scores into weights. Returns peak and total.
  std::array<T, 2> (*weigh_row)(T* scores, const T* bias, int64_t keys, T scale);

  bool (*all_finite)(const LaneRows<T>& block);
  // Adds each visible weight times its factor to one row of sums.
  void (*add_products)(const LaneRows<T>& weights, const T* factors, T* sums);
  // The tile's softmax is complete, and its first row of sums is that of the weights times their
  // gradients. Normalises a block of weights that were taken from `block_peak`, and turns their
  // gradients into those of the unscaled scores. Hidden keys get -0 in both.
  void (*differentiate)(const QueryTile<T>& tile, const T* block_peak, T* gradients, int64_t keys,
                        T scale);
};

template <class T>
const AttentionKernels<T>& attention_kernels(InstructionSet set);

}  // namespace stridewise::cpu
