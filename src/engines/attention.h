// The attention engine: softmax(scale * query @ key^T + mask) @ value, without the score matrix.
#pragma once

#include <optional>
#include <vector>

#include "core/bindings.h"
#include "engines/check.h"
#include "engines/nest.h"

namespace stridewise {

// Sequences of different lengths, whose keys and values lie in pages. Key t of sequence s is row
// t % p of page tables[s, t / p], where a page has p rows. All three have any integer dtype.
//
// The lengths have been checked to fit the tables. The engine checks the rest, as far as it reads
// it: the entries of pages that hold no visible key may be anything.
struct AttentionPages {
  View tables;   // [sequences, pages]
  View lengths;  // [sequences]
  // Sequence s has the queries from query_starts[s] up to query_starts[s + 1], and no more of them
  // than keys. They start at 0 and cover all queries. Without this, it has query s.
  std::optional<View> query_starts;
  const char* tables_name = "";
  const char* query_starts_name = "";
};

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
  // [..., l, 1]: a further result, the logarithm of each softmax's denominator.
  std::optional<View> log_totals;
  // [..., l, 1], repeated for all queries: a key's score falls by this for each place that it lies
  // before the band's end.
  std::optional<View> slopes;
  // With these, key and value have a leading axis of pages, there is no mask, and the band counts
  // from each sequence's end: diagonal 0 joins its last query and its last key.
  std::optional<AttentionPages> pages;
  // Problems with more keys will follow, and are to find their kernels compiled.
  bool keys_grow = false;
  Place scale;
  // The band: query i sees the keys from i + first_diagonal to i + last_diagonal.
  int64_t first_diagonal = 0;
  int64_t last_diagonal = 0;
};

// What the engine says about a bad entry of the tables, and about a bad start.
CheckProblem check_of_tables(const AttentionProblem& problem);
CheckProblem check_of_starts(const AttentionProblem& problem);

struct AttentionStreams {
  enum Stream {
    kOutput,
    kQuery,
    kKey,
    kValue,
    kMask,
    kLogTotal,
    kSlope,
    // Of the gradient engine alone.
    kOutputGradient,
    kQueryGradient,
    kKeyGradient,
    kValueGradient,
    kStreams
  };
};

struct AttentionLoop : AttentionStreams {
  // A batch of matrices for each stream; with pages, the first page. The output stands in for what
  // is absent.
  std::vector<View> views;
  Nest batch;
  Axis heads;  // those that share their keys and values, and the gradients of both
  Axis queries;
  Axis keys;  // with pages, as many as a table can name
  Axis key_width;
  Axis value_width;
  Axis pages;
  int64_t page_keys = 0;
};

// `gradients` are the streams from kOutputGradient on, if any.
AttentionLoop plan_loop(const AttentionProblem& problem, const std::vector<View>& gradients = {});

}  // namespace stridewise
