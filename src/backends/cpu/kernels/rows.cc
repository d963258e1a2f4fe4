// The rows engine's kernel: gives a row formula its folds and its final write.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/rows.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/lookup.h"
#include "backends/cpu/kernels/storage-inl.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {
namespace {

#include "ops/formulas/rows.inc"

template <class T, int kInputs>
class Row {
 public:
  using Value = Vec<T>;

  explicit Row(const RowsJob& job)
      : scalars_(job.scalars), kept_(reinterpret_cast<T*>(job.kept)), output_(job.operands[0]) {
    for (int i = 0; i < kInputs; ++i) inputs_[i] = job.operands[1 + i];
  }

  Value scalar(int index) const { return Value(scalars_[index]); }
  Value length() const { return Value(length_); }

  Value max(const auto& function) const {
    const auto larger = [](Value a, Value b) { return HWY_NAMESPACE::max(a, b); };
    return fold<false>(function, Value(-std::numeric_limits<T>::infinity()), larger);
  }
  Value sum(const auto& function) const {
    return fold<false>(function, Value(0), [](Value a, Value b) { return a + b; });
  }
  Value sum_and_keep(const auto& function) const {
    return fold<true>(function, Value(0), [](Value a, Value b) { return a + b; });
  }

  void write(const auto& function) const {
    for_each_block<T>(length_, [&](int64_t column, auto vectors, auto count) {
      Value results[vectors()];
      evaluate(function, column, count, results);
      store_block(results, output_, column, count);
    });
  }
  void write_kept(const auto& function) const {
    for_each_block<T>(length_, [&](int64_t column, auto vectors, auto count) {
      Value results[vectors()];
      for (int v = 0; v < vectors(); ++v) {
        results[v] = function(load(kept_ + column + v * kLanes<T>));
      }
      store_block(results, output_, column, count);
    });
  }

  template <class F>
  void apply_and_advance(int64_t visible, int64_t columns) {
    length_ = visible;
    if (visible > 0) F::apply(*this);
    if (visible < columns) {
      const int64_t size = output_.storage == Storage::Native ? sizeof(T) : 2;
      std::memset(output_.data + visible * size, 0, (columns - visible) * size);
    }
    output_.data += output_.row_stride_bytes;
    for (Operand& input : inputs_) input.data += input.row_stride_bytes;
  }

 private:
  template <int kVectors>
  void evaluate(const auto& function, int64_t column, auto count,
                Value (&results)[kVectors]) const {
    Value blocks[kInputs][kVectors];
    HWY_UNROLL(8)
    for (int i = 0; i < kInputs; ++i) load_block(inputs_[i], column, count, blocks[i]);
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) {
      results[v] = call_on(function, blocks, v, std::make_index_sequence<kInputs>{});
    }
  }

  // Runs of eight terms are merged in turn, and the runs pairwise: the error grows as log n.
  template <bool kKeep>
  Value fold(const auto& function, Value identity, const auto& merge) const {
    constexpr int64_t kBlock = kBlockVectors * kLanes<T>;
    Value pending[64];  // one for each set bit of `runs`
    int depth = 0;
    int64_t column = 0;
    for (int64_t runs = 0; column + kBlock <= length_; ++runs) {
      Value totals[kBlockVectors] = {identity, identity, identity, identity};
      const int64_t last = HWY_MIN(length_ - kBlock, column + 7 * kBlock);
      for (; column <= last; column += kBlock) {
        Value terms[kBlockVectors];
        evaluate(function, column, Whole{}, terms);
        for (int v = 0; v < kBlockVectors; ++v) {
          if constexpr (kKeep) store(terms[v], kept_ + column + v * kLanes<T>);
          totals[v] = merge(totals[v], terms[v]);
        }
      }
      Value total = merge(merge(totals[0], totals[1]), merge(totals[2], totals[3]));
      for (int64_t carry = runs; (carry & 1) != 0; carry >>= 1) {
        total = merge(pending[--depth], total);
      }
      pending[depth++] = total;
    }
    Value total = identity;
    for (; column < length_; column += kLanes<T>) {
      Value terms[1];
      evaluate(function, column, HWY_MIN(kLanes<T>, length_ - column), terms);
      const Value term = select(first_lanes<T>(length_ - column), terms[0], identity);
      if constexpr (kKeep) store(term, kept_ + column);
      total = merge(total, term);
    }
    while (depth > 0) total = merge(pending[--depth], total);
    return merge_lanes(total, merge);
  }

  const double* scalars_;
  T* kept_;
  Operand output_;
  Operand inputs_[kInputs];
  int64_t length_ = 0;
};

template <class F, class T>
struct CompiledRows {
  static HWY_FLATTEN void run(const RowsJob& job) {
    Row<T, F::kInputs> row(job);
    for (int64_t i = 0; i < job.rows; ++i) {
      const int64_t visible = job.visible + i * job.visible_step;
      row.template apply_and_advance<F>(HWY_MIN(HWY_MAX(visible, 0), job.columns), job.columns);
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
