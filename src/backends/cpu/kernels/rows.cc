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

#include "ops/formulas/rows.inc"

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
    return function(load_operand<Value>(operands_[1 + kInput], column, count)...);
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

template <class F, class T>
struct CompiledRows {
  static HWY_FLATTEN void run(const RowsJob& job) {
    Row<F, T> row(job);
    for (int64_t i = 0; i < job.rows; ++i) {
      const int64_t visible = job.visible + i * job.visible_step;
      row.apply_and_advance(HWY_MIN(HWY_MAX(visible, 0), job.columns), job.columns);
    }
  }

  static constexpr RowsKernel kKernel{&run, F::kKeeps};
};

RowsKernel find_rows_kernel(const Formula& formula, DType compute) {
  return find_kernel<RowsKernel, CompiledRows, RowsFormulas>(formula, compute);
}

}  // namespace
}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace stridewise::cpu {

RowsKernel rows_kernel(InstructionSet set, const Formula& formula, DType compute) {
  return SW_FOR_INSTRUCTION_SET(set, find_rows_kernel)(formula, compute);
}

}  // namespace stridewise::cpu
#endif
