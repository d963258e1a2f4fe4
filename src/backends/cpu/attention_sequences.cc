#include "backends/cpu/attention_sequences.h"

namespace stridewise::cpu {

Sequences::Sequences(const AttentionProblem& problem, const AttentionLoop& loop,
                     const MoveKernels& mover)
    : pages_(problem.pages),
      whole_{0,
             0,
             loop.queries.extent,
             loop.keys.extent,
             problem.first_diagonal,
             problem.last_diagonal},
      page_keys_(loop.page_keys),
      mover_(mover) {
  if (pages_) tables_check_ = check_of_tables(problem);
  if (pages_ && pages_->query_starts) starts_check_ = check_of_starts(problem);
}

int64_t Sequences::start(const Frame& frame, int64_t index) const {
  const std::optional<View>& starts = pages_->query_starts;
  return starts ? read(frame, *starts, index * starts->strides_bytes[0]) : index;
}

Sequence Sequences::at(const Frame& frame, int64_t index) const {
  if (!pages_) return whole_;
  const int64_t first = start(frame, index);
  const int64_t queries = start(frame, index + 1) - first;
  const int64_t keys = read(frame, pages_->lengths, index * pages_->lengths.strides_bytes[0]);
  const int64_t shift = keys - queries;
  return {index, first, queries, keys, whole_.first_diagonal + shift, whole_.last_diagonal + shift};
}

int64_t Sequences::tiles(int64_t positions) const {
  if (!pages_) return divide_up(whole_.queries, positions);
  return count() + (pages_->query_starts ? whole_.queries / positions : 0);
}

Sequences::TileStart Sequences::find_tile(const Frame& frame, int64_t number,
                                          int64_t positions) const {
  if (!pages_) return {whole_, number * positions};
  if (!pages_->query_starts) return {at(frame, number), 0};
  const auto first_tile = [&](int64_t index) { return start(frame, index) / positions + index; };
  int64_t index = 0;
  for (int64_t above = count(); above - index > 1;) {
    const int64_t middle = (index + above) / 2;
    (first_tile(middle) <= number ? index : above) = middle;
  }
  return {at(frame, index), (number - first_tile(index)) * positions};
}

void Sequences::check_starts(const Frame& frame) const {
  for (int64_t index = 0; index < count(); ++index) {
    const int64_t first = start(frame, index);
    const int64_t end = start(frame, index + 1);
    const bool bad_first = first < 0 || first > (index == 0 ? 0 : whole_.queries);
    const int64_t least = index + 1 == count() ? whole_.queries : first;
    if (!bad_first && end >= least && end <= whole_.queries && end - first <= at(frame, index).keys)
      continue;
    throw Complaint(*starts_check_).about(bad_first ? first : end, whole_.queries);
  }
}

void Sequences::check(const Frame& frame) const {
  if (starts_check_) check_starts(frame);
  for (int64_t index = 0; index < count(); ++index) {
    const Sequence sequence = at(frame, index);
    const auto [begin, end] = sequence.visible_keys();
    if (sequence.queries == 0 || begin == end) continue;
    for (int64_t entry = begin / page_keys_; entry * page_keys_ < end; ++entry) {
      const int64_t number = page(frame, sequence, entry);
      if (tables_check_->accepts(number)) continue;
      throw Complaint(*tables_check_).about(number, tables_check_->limit);
    }
  }
}

}  // namespace stridewise::cpu
