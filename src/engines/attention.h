// The attention engine: softmax(scale * query @ key^T + mask) @ value, without the score matrix.
#pragma once

#include <optional>

#include "core/bindings.h"
#include "engines/nest.h"

namespace stridewise {

// Shapes are query [..., l, d], key [..., s, d], value [..., s, dv], mask [..., l, s] and output
// [..., l, dv], with the same batch axes. Heads that share keys are a batch axis of stride 0.
//
// A key is hidden from a query outside the band, and where the mask is false or -inf. Nothing in a
// hidden key or value reaches that query's result, and a query that sees no key gets zeros.
struct AttentionProblem {
  DType compute = DType::F32;
  View output;
  View query;
  View key;
  View value;
  std::optional<View> mask;
  Place scale;
  // The band: query i sees the keys from i + first_diagonal to i + last_diagonal.
  int64_t first_diagonal = 0;
  int64_t last_diagonal = 0;
};

struct AttentionStreams {
  enum Stream { kOutput, kQuery, kKey, kValue, kMask, kStreams };
};

struct AttentionLoop : AttentionStreams {
  Nest batch;
  Axis heads;  // those that share their keys and values
  Axis queries;
  Axis keys;
  Axis key_width;
  Axis value_width;
};

AttentionLoop plan_loop(const AttentionProblem& problem);

}  // namespace stridewise
