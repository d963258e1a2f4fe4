// The rows engine's kernel: gives a row formula its folds and its final write.

#include "backends/cpu/kernels/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backends/cpu/kernels/rows.cc"
#include <hwy/foreach_target.h>

#include "backends/cpu/kernels/block-inl.h"
#include "backends/cpu/kernels/lookup.h"
#include "backends/cpu/kernels/rows.h"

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

// What a formula's function gives, as a list even if it is one value.
template <class T>
HWY_INLINE Values<Block<T>, 1> listed(const Block<T>& value) {
  return {value};
}
template <class T, size_t kCount>
HWY_INLINE std::array<Block<T>, kCount> listed(const std::array<Block<T>, kCount>& values) {
  return values;
}
template <class Result>
inline constexpr int kCountOf = std::tuple_size_v<decltype(listed(std::declval<Result>()))>;

template <class Result, class List>
HWY_INLINE Result unlisted(const List& values) {
  if constexpr (std::is_same_v<Result, List>) {
    return values;
  } else {
    return values[0];
  }
}

template <class T>
inline constexpr auto kLaneNumbers = [] {
  std::array<T, kBlockBytes / sizeof(T)> numbers{};
  for (size_t i = 0; i < numbers.size(); ++i) numbers[i] = static_cast<T>(i);
  return numbers;
}();

template <class F, class T>
class Row {
 public:
  using Value = Block<T>;

  HWY_INLINE explicit Row(const RowsJob& job)
      : job_(job), looks_ahead_(job.columns <= kLookAheadColumns) {
    HWY_UNROLL(8)
    for (int i = 0; i < kShape.inputs; ++i) inputs_[i] = job.inputs[i];
    HWY_UNROLL(8)
    for (int i = 0; i < kShape.outputs; ++i) outputs_[i] = has_output(i) ? job.outputs[i] : Operand{};
  }

  HWY_INLINE Value input(int index) const { return Value(of_row<T>(job_.row_inputs[index])); }
  HWY_INLINE Value length() const { return Value(length_); }
  HWY_INLINE auto max(const auto& function) const { return fold<Maximising>(function); }
  HWY_INLINE auto sum(const auto& function) const { return fold<Adding>(function); }
  HWY_INLINE void output(int index, const Value& value) const {
    store_one(first_lane(value.low.low), array(job_.row_outputs, index, row_));
  }

  HWY_INLINE void write(const auto& function) const {
    int64_t column = 0;
    for (; column + kBlock <= length_; column += kBlock) {
      if constexpr (!kSumsFetchInputs) fetch_next_inputs(column);
      write_block(function, column, Whole{});
    }
    if (column < length_) write_block(function, column, length_ - column);
  }

  HWY_INLINE void apply_and_advance() {
    length_ = HWY_MIN(HWY_MAX(job_.visible + row_ * job_.visible_step, 0), job_.columns);
    origin_ = of_row<uint64_t>(job_.origins);
    F::apply(*this);
    HWY_UNROLL(8)
    for (int i = 0; i < kShape.outputs; ++i) {
      if (length_ < job_.columns && has_output(i)) {
        const int64_t size = outputs_[i].storage == Storage::Native ? sizeof(T) : 2;
        std::memset(outputs_[i].data + length_ * size, 0, (job_.columns - length_) * size);
      }
      outputs_[i].data += outputs_[i].row_stride_bytes;
    }
    HWY_UNROLL(8)
    for (Operand& input : inputs_) input.data += input.row_stride_bytes;
    ++row_;
  }

 private:
  static constexpr RowShape kShape = F::kShape;
  static constexpr int64_t kBlock = kLanesOf<Value>;
  // Longer rows would push each other out of the second-level cache.
  static constexpr int64_t kLookAheadColumns = 16384;
  // What is kept took long to compute, and the writing is then short.
  static constexpr bool kSumsFetchInputs = kShape.keeps || kShape.outputs == 0;

  template <class Count>
  struct Element {
    HWY_INLINE Value operator[](int input) const {
      return load_operand<Value, Storage::Splat>(row.inputs_[input], column, count);
    }
    HWY_INLINE Value position() const {
      const auto first = static_cast<int64_t>(static_cast<uint64_t>(column) - row.origin_);
      return Value(first) + load_all<Value>(kLaneNumbers<T>.data());
    }
    HWY_INLINE Value keep(const Value& value) const {
      static_assert(kShape.keeps);
      store_all(value, row.job_.kept + column * sizeof(T));
      return value;
    }
    HWY_INLINE Value kept() const { return load_all<Value>(row.job_.kept + column * sizeof(T)); }

    const Row& row;
    int64_t column;
    Count count;
  };

  HWY_INLINE bool has_output(int index) const { return index < job_.output_count; }
  template <class Number>
  HWY_INLINE Number of_row(const Operand& values) const {
    return load_one<Number>(values.data + row_ * values.row_stride_bytes);
  }
  static HWY_INLINE std::byte* array(const Arrays& arrays, int index, int64_t element) {
    return arrays.data + index * arrays.stride_bytes + element * sizeof(T);
  }

  // A pass that works from the cache keeps memory busy with what a later pass will need.
  static HWY_INLINE void fetch(const Operand& operand, int64_t offset_bytes, int64_t column) {
    if (operand.storage == Storage::Native) {
      prefetch_range<kBlock * sizeof(T), 2>(operand.data, offset_bytes + column * sizeof(T));
    } else if (operand.storage != Storage::Splat) {
      prefetch_range<kBlock * 2, 2>(operand.data, offset_bytes + column * 2);
    }
  }
  HWY_INLINE void fetch_next_inputs(int64_t column) const {
    if (!looks_ahead_) return;
    HWY_UNROLL(8)
    for (const Operand& input : inputs_) {
      if (input.row_stride_bytes != 0) fetch(input, input.row_stride_bytes, column);
    }
  }
  HWY_INLINE void fetch_outputs(int64_t column) const {
    if (!looks_ahead_) return;
    HWY_UNROLL(8)
    for (int i = 0; i < kShape.outputs; ++i) {
      if (has_output(i)) fetch(outputs_[i], 0, column);
    }
  }

  template <class Count>
  HWY_INLINE void write_block(const auto& function, int64_t column, Count count) const {
    const Values<Value, kShape.outputs + kShape.totals> values =
        listed(function(Element<Count>{*this, column, count}));
    HWY_UNROLL(8)
    for (int i = 0; i < kShape.totals; ++i) {
      if (i >= job_.totals.count) continue;
      std::byte* const total = array(job_.totals, i, column);
      const Value terms = values[kShape.outputs + i];
      store_all(load_all<Value>(total) + within(count, terms, Adding::kIdentity), total);
    }
    HWY_UNROLL(8)
    for (int i = 0; i < kShape.outputs; ++i) {
      if (has_output(i)) store_operand(values[i], outputs_[i], column, count);
    }
  }

  static HWY_INLINE Value within(Whole /*count*/, const Value& terms, double /*identity*/) {
    return terms;
  }
  static HWY_INLINE Value within(int64_t count, const Value& terms, double identity) {
    return select(first_lanes_of<Value>(count), terms, Value(identity));
  }

  template <class Fold>
  static HWY_INLINE Vec<T> merge_block(const Value& block) {
    const Twin<Vec<T>> half = Fold::merge(block.low, block.high);
    return Fold::merge(half.low, half.high);
  }

  // Runs of eight blocks are merged in turn, and the runs pairwise: the error grows as log n.
  template <class Fold>
  HWY_INLINE auto fold(const auto& function) const {
    using Result = decltype(function(std::declval<Element<Whole>>()));
    constexpr int kCount = kCountOf<Result>;
    Vec<T> pending[kCount][48];  // one for each set bit of `runs`
    Value totals[kCount];
    int64_t column = 0;
    uint64_t runs = 0;
    for (; column + kBlock <= length_; ++runs) {
      HWY_UNROLL(8)
      for (Value& total : totals) total = Value(Fold::kIdentity);
      const int64_t last = HWY_MIN(length_ - kBlock, column + 7 * kBlock);
      for (; column <= last; column += kBlock) {
        const auto terms = listed(function(Element<Whole>{*this, column, {}}));
        if constexpr (std::is_same_v<Fold, Adding>) {
          if constexpr (kSumsFetchInputs) fetch_next_inputs(column);
          fetch_outputs(column);
        }
        HWY_UNROLL(8)
        for (int i = 0; i < kCount; ++i) totals[i] = Fold::merge(totals[i], terms[i]);
      }
      HWY_UNROLL(8)
      for (int i = 0; i < kCount; ++i) {
        Vec<T> total = merge_block<Fold>(totals[i]);
        int level = 0;
        for (; (runs >> level & 1) != 0; ++level) total = Fold::merge(pending[i][level], total);
        pending[i][level] = total;
      }
    }
    Vec<T> tails[kCount];
    HWY_UNROLL(8)
    for (Vec<T>& tail : tails) tail = Vec<T>(Fold::kIdentity);
    if (const int64_t rest = length_ - column; rest > 0) {
      const auto terms = listed(function(Element<int64_t>{*this, column, rest}));
      HWY_UNROLL(8)
      for (int i = 0; i < kCount; ++i) {
        tails[i] = merge_block<Fold>(within(rest, terms[i], Fold::kIdentity));
      }
    }
    Values<Value, kCount> results;
    HWY_UNROLL(8)
    for (int i = 0; i < kCount; ++i) {
      Vec<T> total = tails[i];
      for (uint64_t rest = runs; rest != 0; rest &= rest - 1) {
        total = Fold::merge(pending[i][std::countr_zero(rest)], total);
      }
      results[i] = Value(merge_lanes(total, [](Vec<T> a, Vec<T> b) { return Fold::merge(a, b); }));
    }
    return unlisted<Result>(results);
  }

  const RowsJob job_;
  bool looks_ahead_;
  std::array<Operand, kShape.outputs> outputs_;
  std::array<Operand, kShape.inputs> inputs_;
  int64_t row_ = 0;
  int64_t length_ = 0;
  uint64_t origin_ = 0;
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

  HWY_INLINE Value input(int index) const { return of_rows(job_.row_inputs[index]); }
  HWY_INLINE Value length() const { return Value(job_.columns); }
  HWY_INLINE void output(int index, const Value& value) const {
    const Arrays& arrays = job_.row_outputs;
    store_all(value, arrays.data + index * arrays.stride_bytes + first_row_ * sizeof(T));
  }

  HWY_INLINE auto max(const auto& function) const {
    using Result = decltype(function(std::declval<Element>()));
    Values<Value, kCountOf<Result>> peaks;
    for (Value& peak : peaks) peak = Value(Maximising::kIdentity);
    for (int64_t column = 0; column < job_.columns; ++column) {
      const auto terms = listed(function(Element{*this, column}));
      HWY_UNROLL(8)
      for (size_t i = 0; i < peaks.size(); ++i) peaks[i] = Maximising::merge(peaks[i], terms[i]);
    }
    return unlisted<Result>(peaks);
  }

  HWY_INLINE auto sum(const auto& function) const {
    using Result = decltype(function(std::declval<Element>()));
    constexpr int kCount = kCountOf<Result>;
    static_assert(kCount <= kMaxRowFolds);
    Value* const lists = kept_ + job_.columns;
    for (int64_t column = 0; column < job_.columns; ++column) {
      const auto terms = listed(function(Element{*this, column}));
      HWY_UNROLL(8)
      for (int i = 0; i < kCount; ++i) lists[i * job_.columns + column] = terms[i];
    }
    Values<Value, kCount> totals;
    for (int i = 0; i < kCount; ++i) {
      sum_in_row_order<T>(lists + i * job_.columns, job_.columns, &totals[i]);
    }
    return unlisted<Result>(totals);
  }

  HWY_INLINE void write(const auto& function) const {
    for (int64_t column = 0; column < job_.columns; ++column) {
      const auto values = listed(function(Element{*this, column}));
      HWY_UNROLL(8)
      for (int i = 0; i < F::kShape.outputs; ++i) {
        if (i >= job_.output_count) continue;
        store_operand(values[i], at_column(job_.outputs[i], column), first_row_, rows_);
      }
    }
  }

 private:
  struct Element {
    HWY_INLINE Value operator[](int input) const {
      return load_operand<Value, Storage::Splat>(at_column(rows.job_.inputs[input], column),
                                                 rows.first_row_, rows.rows_);
    }
    HWY_INLINE Value position() const { return Value(column) - rows.of_rows(rows.job_.origins); }
    HWY_INLINE Value keep(const Value& value) const { return rows.kept_[column] = value; }
    HWY_INLINE Value kept() const { return rows.kept_[column]; }

    const RowsInLanes& rows;
    int64_t column;
  };

  static HWY_INLINE Operand at_column(Operand operand, int64_t column) {
    operand.data += column * operand.row_stride_bytes;
    return operand;
  }
  HWY_INLINE Value of_rows(const Operand& values) const {
    return load_among<Value, Storage::Splat, Storage::Native>(values, first_row_, rows_);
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
    for (int64_t i = 0; i < job.rows; ++i) row.apply_and_advance();
  }

  static HWY_FLATTEN void across([[maybe_unused]] const RowsJob& job) {
    if constexpr (F::kShape.totals == 0) {
      for (int64_t first = 0; first < job.rows; first += kLanesOf<Block<T>>) {
        RowsInLanes<F, T> rows(job, first);
        F::apply(rows);
      }
    }
  }

  static constexpr RowsKernel kKernel{&along, &across};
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
