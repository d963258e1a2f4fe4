// The rows engine's kernel: gives a row formula its folds and its final write.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/rows.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/block-inl.h"
#include "backends/cpu/kernels/lookup.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

// See cmake/formula_families.cmake.
#include SW_FAMILY_FILE

struct Adding {
  template <class V>
  static HWY_INLINE V merge(V a, V b) {
    return a + b;
  }
  static constexpr double kIdentity = 0;
};

struct Maximising {
  template <class V>
  static HWY_INLINE V merge(V a, V b) {
    return max(a, b);
  }
  static constexpr double kIdentity = -std::numeric_limits<double>::infinity();
};

template <class F, class T>
class Row {
 public:
  using Value = Block<T>;

  HWY_INLINE explicit Row(const RowsJob& job)
      : scalars_(job.scalars),
        kept_(reinterpret_cast<T*>(job.kept)),
        looks_ahead_(job.columns <= kLookAheadColumns) {
    std::memcpy(operands_, job.operands, sizeof(operands_));
  }

  HWY_INLINE Value scalar(int index) const { return Value(scalars_[index]); }
  HWY_INLINE Value length() const { return Value(length_); }
  HWY_INLINE Value max(const auto& function) const { return fold<Maximising, false>(function); }
  HWY_INLINE Value sum(const auto& function) const { return fold<Adding, false>(function); }
  HWY_INLINE Value sum_and_keep(const auto& function) const { return fold<Adding, true>(function); }

  HWY_INLINE void write(const auto& function) const {
    int64_t column = 0;
    for (; column + kBlock <= length_; column += kBlock) {
      fetch_next_input(column);
      store_operand(evaluate(function, column, Whole{}), operands_[0], column, Whole{});
    }
    const int64_t rest = length_ - column;
    if (rest > 0) store_operand(evaluate(function, column, rest), operands_[0], column, rest);
  }

  HWY_INLINE void write_kept(const auto& function) const {
    int64_t column = 0;
    for (; column + kBlock <= length_; column += kBlock) {
      store_operand(function(load_all<Value>(kept_ + column)), operands_[0], column, Whole{});
    }
    const int64_t rest = length_ - column;
    if (rest > 0)
      store_operand(function(load_all<Value>(kept_ + column)), operands_[0], column, rest);
  }

  HWY_INLINE void apply_and_advance(int64_t visible, int64_t columns) {
    length_ = visible;
    if (visible > 0) F::apply(*this);
    if (visible < columns) {
      const int64_t size = element_bytes(operands_[0]);
      std::memset(operands_[0].data + visible * size, 0, (columns - visible) * size);
    }
    HWY_UNROLL(8)
    for (int i = 0; i <= F::kInputs; ++i) operands_[i].data += operands_[i].row_stride_bytes;
  }

 private:
  static constexpr int64_t kBlock = kLanesOf<Value>;
  // Longer rows would push each other out of the second-level cache.
  static constexpr int64_t kLookAheadColumns = 16384;

  static HWY_INLINE int64_t element_bytes(const Operand& operand) {
    return operand.storage == Storage::Native ? sizeof(T) : 2;
  }

  // A pass that works from the cache keeps memory busy with what a later pass will need.
  HWY_INLINE void fetch(const Operand& operand, int64_t offset_bytes, int64_t column) const {
    if (!looks_ahead_) return;
    if (operand.storage == Storage::Native) {
      prefetch_range<kBlock * sizeof(T), 2>(operand.data, offset_bytes + column * sizeof(T));
    } else {
      prefetch_range<kBlock * 2, 2>(operand.data, offset_bytes + column * 2);
    }
  }
  HWY_INLINE void fetch_next_input(int64_t column) const {
    fetch(operands_[1], operands_[1].row_stride_bytes, column);
  }

  template <size_t... kInput>
  HWY_INLINE Value evaluate(const auto& function, int64_t column, auto count,
                            std::index_sequence<kInput...> /*inputs*/) const {
    return function(load_operand<Value, Storage::Splat>(operands_[1 + kInput], column, count)...);
  }
  HWY_INLINE Value evaluate(const auto& function, int64_t column, auto count) const {
    return evaluate(function, column, count, std::make_index_sequence<F::kInputs>{});
  }

  template <class Fold>
  static HWY_INLINE Vec<T> merge_block(const Value& block) {
    const Twin<Vec<T>> half = Fold::merge(block.low, block.high);
    return Fold::merge(half.low, half.high);
  }

  // Runs of eight blocks are merged in turn, and the runs pairwise: the error grows as log n.
  template <class Fold, bool kKeep>
  HWY_INLINE Value fold(const auto& function) const {
    Vec<T> pending[48];  // one for each set bit of `runs`
    int depth = 0;
    int64_t column = 0;
    for (int64_t runs = 0; column + kBlock <= length_; ++runs) {
      Value totals(Fold::kIdentity);
      const int64_t last = HWY_MIN(length_ - kBlock, column + 7 * kBlock);
      for (; column <= last; column += kBlock) {
        const Value terms = evaluate(function, column, Whole{});
        if constexpr (kKeep) {
          store_all(terms, kept_ + column);
          fetch_next_input(column);
        }
        if constexpr (kKeep || !F::kKeeps) fetch(operands_[0], 0, column);
        totals = Fold::merge(totals, terms);
      }
      Vec<T> total = merge_block<Fold>(totals);
      for (int64_t carry = runs; (carry & 1) != 0; carry >>= 1) {
        total = Fold::merge(pending[--depth], total);
      }
      pending[depth++] = total;
    }
    Vec<T> total(Fold::kIdentity);
    if (const int64_t rest = length_ - column; rest > 0) {
      const Value terms = select(first_lanes_of<Value>(rest), evaluate(function, column, rest),
                                 Value(Fold::kIdentity));
      if constexpr (kKeep) store_all(terms, kept_ + column);
      total = merge_block<Fold>(terms);
    }
    while (depth > 0) total = Fold::merge(pending[--depth], total);
    return Value(merge_lanes(total, [](Vec<T> a, Vec<T> b) { return Fold::merge(a, b); }));
  }

  const double* scalars_;
  T* kept_;
  bool looks_ahead_;
  Operand operands_[1 + F::kInputs];
  int64_t length_ = 0;
};

// The sums of `count` blocks, lane by lane, in just the order in which Row::fold adds one row.
template <class T>
HWY_NOINLINE void sum_in_row_order(const Block<T>* terms, int64_t count, Block<T>* result) {
  constexpr int64_t kStep = kLanes<T>;
  const int64_t whole = count - count % (4 * kStep);
  const int64_t lanes = HWY_MIN(kStep, count);
  Block<T> totals[kStep];
  for (int64_t lane = 0; lane < lanes; ++lane) {
    // What the four vectors of a block hold in this lane after the columns [first, end).
    const auto run = [&](int64_t first, int64_t end) {
      const auto vector = [&](int64_t i) {
        Block<T> sum(0);
        for (i = first + i * kStep + lane; i < end; i += 4 * kStep) sum = sum + terms[i];
        return sum;
      };
      return (vector(0) + vector(2)) + (vector(1) + vector(3));
    };
    Block<T> pending[8];
    int depth = 0;
    for (int64_t first = 0, runs = 0; first < whole; first += 32 * kStep, ++runs) {
      Block<T> total = run(first, HWY_MIN(whole, first + 32 * kStep));
      for (int64_t carry = runs; (carry & 1) != 0; carry >>= 1) total = pending[--depth] + total;
      pending[depth++] = total;
    }
    totals[lane] = run(whole, count);
    while (depth > 0) totals[lane] = pending[--depth] + totals[lane];
  }
  for (int64_t distance = 1; distance < lanes; distance *= 2) {
    for (int64_t lane = 0; lane + distance < lanes; lane += 2 * distance) {
      totals[lane] = totals[lane] + totals[lane + distance];
    }
  }
  *result = totals[0];
}

// A block of rows, one in each lane. Short rows need this: alone, each is one long chain of
// dependent instructions.
template <class F, class T>
class RowsInLanes {
 public:
  using Value = Block<T>;

  HWY_INLINE RowsInLanes(const RowsJob& job, int64_t first_row)
      : job_(job),
        first_row_(first_row),
        rows_(job.rows - first_row),
        kept_(reinterpret_cast<Value*>(job.kept)) {}

  HWY_INLINE Value scalar(int index) const { return Value(job_.scalars[index]); }
  HWY_INLINE Value length() const { return Value(job_.columns); }
  HWY_INLINE Value max(const auto& function) const {
    Value peak(Maximising::kIdentity);
    for (int64_t i = 0; i < job_.columns; ++i)
      peak = Maximising::merge(peak, evaluate(function, i));
    return peak;
  }
  HWY_INLINE Value sum(const auto& function) const { return sum(function, kept_ + job_.columns); }
  HWY_INLINE Value sum_and_keep(const auto& function) const { return sum(function, kept_); }
  HWY_INLINE void write(const auto& function) const {
    for (int64_t i = 0; i < job_.columns; ++i) {
      store_operand(evaluate(function, i), operand(0, i), first_row_, rows_);
    }
  }
  HWY_INLINE void write_kept(const auto& function) const {
    for (int64_t i = 0; i < job_.columns; ++i) {
      store_operand(function(kept_[i]), operand(0, i), first_row_, rows_);
    }
  }

 private:
  HWY_INLINE Operand operand(int index, int64_t column) const {
    Operand result = job_.operands[index];
    result.data += column * result.row_stride_bytes;
    return result;
  }

  template <size_t... kInput>
  HWY_INLINE Value evaluate(const auto& function, int64_t column,
                            std::index_sequence<kInput...> /*inputs*/) const {
    return function(
        load_operand<Value, Storage::Splat>(operand(1 + kInput, column), first_row_, rows_)...);
  }
  HWY_INLINE Value evaluate(const auto& function, int64_t column) const {
    return evaluate(function, column, std::make_index_sequence<F::kInputs>{});
  }

  HWY_INLINE Value sum(const auto& function, Value* terms) const {
    for (int64_t i = 0; i < job_.columns; ++i) terms[i] = evaluate(function, i);
    Value total;
    sum_in_row_order<T>(terms, job_.columns, &total);
    return total;
  }

  const RowsJob job_;
  int64_t first_row_;
  int64_t rows_;
  Value* kept_;
};

template <class F, class T>
struct CompiledRows {
  static HWY_FLATTEN void along(const RowsJob& job) {
    Row<F, T> row(job);
    for (int64_t i = 0; i < job.rows; ++i) {
      const int64_t visible = job.visible + i * job.visible_step;
      row.apply_and_advance(HWY_MIN(HWY_MAX(visible, 0), job.columns), job.columns);
    }
  }

  static HWY_FLATTEN void across(const RowsJob& job) {
    for (int64_t first = 0; first < job.rows; first += kLanesOf<Block<T>>) {
      RowsInLanes<F, T> rows(job, first);
      F::apply(rows);
    }
  }

  static constexpr RowsKernel kKernel{&along, &across, F::kKeeps};
};

std::optional<RowsKernel> find_rows_kernel(const Formula& formula, DType compute) {
  return find_kernel<RowsKernel, CompiledRows, SW_FAMILY>(formula, compute);
}

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

std::optional<RowsKernel> SW_FAMILY_LOOKUP(InstructionSet set, const Formula& formula,
                                           DType compute) {
  return SW_FOR_INSTRUCTION_SET(set, find_rows_kernel)(formula, compute);
}

}  // namespace stridewise::cpu
#endif
