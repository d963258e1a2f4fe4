// What the attention operators share with those for serving.
#pragma once

#include <string_view>

#include "engines/attention.h"
#include "ops/lowering.h"

namespace stridewise {

// An operator's names for its query, key and value.
struct AttentionNames {
  std::string_view query;
  std::string_view key;
  std::string_view value;
};

// Checks the dtypes, and the last two axes.
void check_attention_matrices(const AttentionNames& names, const View& query, const View& key,
                              const View& value);
// How many query heads share each head of the named key or value.
int64_t head_group(const AttentionNames& names, std::string_view name, int64_t query_heads,
                   int64_t heads);

// Sets the compute type and the scale, and narrows the band to the window, if there is one. The
// query and the band are in place.
void apply_scale_and_window(const Lowering& lowering, AttentionProblem& problem);

// Also where the values have no columns, but the logarithms are wanted.
void emit_attention(Lowering& lowering, AttentionProblem problem);

}  // namespace stridewise
