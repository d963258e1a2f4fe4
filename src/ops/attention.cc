// Attention.

#include "engines/attention.h"

#include <cmath>

#include "ops/rules.h"

namespace stridewise {
namespace {

enum Causality { kNotCausal, kTopLeft, kBottomRight };

// How many query heads share a key head.
int64_t head_group(const View& query, const View& key, const View& value) {
  if (std::min({query.rank(), key.rank(), value.rank()}) < 3) {
    fail(ErrorKind::Value, "enable_gqa: expected query, key and value with an axis of heads, got ",
         "shapes ", query.shape, ", ", key.shape, " and ", value.shape);
  }
  const int64_t heads = query.shape[-3];
  const int64_t key_heads = key.shape[-3];
  if (value.shape[-3] != key_heads) {
    fail(ErrorKind::Value, "value: expected ", key_heads, " heads (those of key), got ",
         value.shape[-3]);
  }
  if (heads == key_heads) return 1;
  if (key_heads == 0 || heads % key_heads != 0) {
    fail(ErrorKind::Value, "key: expected a number of heads that divides the ", heads,
         " of query, got ", key_heads);
  }
  return heads / key_heads;
}

void set_band(const Lowering& lowering, AttentionProblem& problem) {
  const int64_t queries = problem.query.shape[-2];
  const int64_t keys = problem.key.shape[-2];
  const int64_t causality = lowering.integer("is_causal");
  problem.first_diagonal = -queries;
  problem.last_diagonal = causality == kNotCausal ? keys
                          : causality == kTopLeft ? 0
                                                  : keys - queries;
  if (!lowering.has("window")) return;
  const int64_t window = lowering.integer("window");
  if (window < 1) fail(ErrorKind::Value, "window: expected 1 or more, got ", window);
  if (causality == kNotCausal) fail(ErrorKind::Value, "is_causal: expected it on, with a window");
  problem.first_diagonal = problem.last_diagonal - std::min(window, queries + keys + 1) + 1;
}

void lower_attention(Lowering& lowering) {
  const View query = lowering.tensor("query", 2);
  const View key = lowering.tensor("key", 2);
  const View value = lowering.tensor("value", 2);
  require_float("query", query.dtype);
  require_same_dtype("key", key.dtype, "query", query.dtype);
  require_same_dtype("value", value.dtype, "query", query.dtype);
  const int64_t width = query.shape[-1];
  if (key.shape[-1] != width) {
    fail(ErrorKind::Value, "key: expected a last axis of ", width, " (that of query), got shape ",
         key.shape);
  }
  if (value.shape[-2] != key.shape[-2]) {
    fail(ErrorKind::Value, "value: expected ", key.shape[-2], " rows (those of key), got shape ",
         value.shape);
  }
  const int64_t group = lowering.integer("enable_gqa") != 0 ? head_group(query, key, value) : 1;
  Dims batch = query.shape.first(query.rank() - 2);
  for (const auto& [name, view] : {std::pair{"key", &key}, std::pair{"value", &value}}) {
    Dims axes = view->shape.first(view->rank() - 2);
    if (group != 1) axes[-1] = 1;
    if (broadcast_into(batch, axes)) continue;
    fail(ErrorKind::Value, name, ": expected batch axes that broadcast with ", batch,
         ", got shape ", view->shape, "; grouped heads need enable_gqa");
  }

  AttentionProblem problem;
  problem.compute = compute_type(query.dtype);
  problem.output = lowering.output(query.dtype, batch + Dims{query.shape[-2], value.shape[-1]});
  problem.query = query.expanded(batch + query.shape.last(2));
  problem.key = key;
  problem.value = value;
  if (lowering.has("attn_mask")) {
    const View mask = lowering.tensor("attn_mask");
    if (mask.dtype != DType::Bool) {
      require_same_or_single("attn_mask", mask.dtype, "query, or else bool", query.dtype);
    }
    problem.mask = expand_to("attn_mask", mask, batch + Dims{query.shape[-2], key.shape[-2]},
                             "batch, queries, keys");
  }
  if (group != 1) {
    const int heads = batch.size() - 1;
    problem.output.split_axis(heads, key.shape[-3], group);
    problem.query.split_axis(heads, key.shape[-3], group);
    if (problem.mask) problem.mask->split_axis(heads, key.shape[-3], group);
    problem.key.insert_axis(key.rank() - 2);
    problem.value.insert_axis(value.rank() - 2);
    batch = problem.output.shape.first(batch.size() + 1);
  }
  problem.key.expand(batch + key.shape.last(2));
  problem.value.expand(batch + value.shape.last(2));
  problem.scale = lowering.real("scale", width > 0 ? 1 / std::sqrt(width) : 1);
  set_band(lowering, problem);
  lowering.check_each_run([slot = lowering.slot("dropout_p")](const Bindings& bindings) {
    const double dropout = bindings.numbers[slot].real;
    if (dropout == 0) return;
    fail(ErrorKind::Value, "dropout_p: expected 0, because dropout is not supported, got ",
         dropout);
  });
  lowering.emit(problem.output, problem);
}

}  // namespace

void declare_attention(Registry& registry) {
  registry.push_back(
      {"scaled_dot_product_attention",
       "softmax(scale * query @ key.mT + attn_mask) @ value. is_causal=\"bottom_right\" lines the "
       "last query up with the last key, as a KV cache needs; window keeps that many of the latest "
       "keys, the query's own included. Hidden keys and values never reach the result, and a query "
       "that sees no key gets zeros.",
       {parameter("query"), parameter("key"), parameter("value"), parameter("attn_mask").optional(),
        parameter("dropout_p", Role::Real).by_default(0.0),
        parameter("is_causal", Role::Choice)
            .one_of({"none", "top_left", "bottom_right"}, /*or_flag=*/true)
            .by_default(kNotCausal),
        parameter("scale", Role::Real).optional(), flag("enable_gqa"),
        parameter("window", Role::Integer).optional().keyword(), out()},
       lower_attention,
       "query=T[4,2,8] key=T[2,5,8] value=T[2,5,8] is_causal=bottom_right enable_gqa=True"});
}

}  // namespace stridewise
