// One row, as a formula of the rows engine sees it, and what the kernels of short rows share with
// it. Included once for each target.

#if defined(SW_ROW_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef SW_ROW_INL_H_
#undef SW_ROW_INL_H_
#else
#define SW_ROW_INL_H_
#endif

#include "backends/cpu/kernels/block-inl.h"
#include "backends/cpu/kernels/rows.h"

HWY_BEFORE_NAMESPACE();
namespace stridewise::cpu::HWY_NAMESPACE {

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

template <class V>
HWY_INLINE V positions(int64_t column, uint64_t origin) {
  const auto first = static_cast<int64_t>(static_cast<uint64_t>(column) - origin);
  return V(first) + load_all<V>(kLaneNumbers<typename V::Lane>.data());
}

HWY_INLINE Operand advanced(Operand operand, int64_t rows) {
  operand.data += rows * operand.row_stride_bytes;
  return operand;
}
template <class Number>
HWY_INLINE Number of_row(const Operand& values, int64_t row) {
  return load_one<Number>(advanced(values, row).data);
}
template <class T>
HWY_INLINE std::byte* element_of(const Arrays& arrays, int array, int64_t index) {
  return arrays.data + array * arrays.stride_bytes + index * sizeof(T);
}

// Calls `body` with the tag of the operand's storage. kExtra is Splat where it may be that too.
template <class T, Storage... kExtra>
HWY_INLINE auto with_storage(const Operand& operand, const auto& body) {
  if (operand.storage != Storage::Native) {
    if constexpr (sizeof...(kExtra) > 0) {
      if (operand.storage == Storage::Splat) return body(StorageTag<Storage::Splat>{});
    }
    if constexpr (std::is_same_v<T, float>) {
      if (operand.storage == Storage::BF16) return body(StorageTag<Storage::BF16>{});
      return body(StorageTag<Storage::F16>{});
    }
  }
  return body(StorageTag<Storage::Native>{});
}

template <class V, Storage kStorage>
HWY_INLINE V read(const Operand& operand, int64_t column, auto count, bool prefetches) {
  if constexpr (kStorage != Storage::Splat) {
    const std::byte* address = operand.data + column * kStoredBytes<typename V::Lane, kStorage>;
    if (!prefetches) return load_all<V, kStorage>(address, count);
  }
  return load_among<V, kStorage>(operand, column, count);
}

// Walks down a job's rows. It copies the job, which any store could otherwise have changed.
template <class F>
class RowCursor {
 public:
  HWY_INLINE RowCursor(const RowsJob& job, int64_t first_row) : job_(job) {
    HWY_UNROLL(8)
    for (int i = 0; i < F::kShape.inputs; ++i) inputs_[i] = job.inputs[i];
    HWY_UNROLL(8)
    for (int i = 0; i < F::kShape.outputs; ++i) {
      outputs_[i] = has_output(i) ? job.outputs[i] : Operand{};
    }
    advance(first_row);
  }

 protected:
  HWY_INLINE bool has_output(int index) const { return index < job_.output_count; }
  HWY_INLINE void advance(int64_t rows) {
    HWY_UNROLL(8)
    for (int i = 0; i < F::kShape.inputs; ++i) inputs_[i] = advanced(inputs_[i], rows);
    HWY_UNROLL(8)
    for (int i = 0; i < F::kShape.outputs; ++i) outputs_[i] = advanced(outputs_[i], rows);
    row_ += rows;
    cached_ = false;
  }

  const RowsJob job_;
  std::array<Operand, F::kShape.outputs> outputs_;
  std::array<Operand, F::kShape.inputs> inputs_;
  int64_t row_ = 0;
  // After its first sum a row is in the cache, and to prefetch it would only cost instructions.
  bool cached_ = false;
};

template <class F, class T>
class Row : RowCursor<F> {
  using Cursor = RowCursor<F>;
  using Cursor::cached_, Cursor::has_output, Cursor::inputs_, Cursor::job_, Cursor::outputs_,
      Cursor::row_;

 public:
  using Value = Block<T>;

  // An inherited constructor would not be compiled for the target.
  HWY_INLINE Row(const RowsJob& job, int64_t first_row) : Cursor(job, first_row) {}

  HWY_INLINE Value input(int index) const { return Value(of_row<T>(job_.row_inputs[index], row_)); }
  HWY_INLINE Value length() const { return Value(length_); }
  HWY_INLINE auto max(const auto& function) const { return fold<Maximising>(function, false); }
  HWY_INLINE auto sum(const auto& function) {
    const auto sums = fold<Adding>(function, !cached_);
    cached_ = true;
    return sums;
  }
  HWY_INLINE void output(int index, const Value& value) const {
    store_one(first_lane(value.low.low), element_of<T>(job_.row_outputs, index, row_));
  }

  HWY_INLINE void write(const auto& function) const {
    int64_t column = 0;
    for (; column + kBlock <= length_; column += kBlock) {
      if constexpr (!kSumsFetchInputs) fetch_next_inputs(column);
      write_block(function, column, Whole{});
    }
    if (column < length_) write_block(function, column, length_ - column);
  }

  HWY_INLINE void begin() {
    length_ = HWY_MIN(HWY_MAX(job_.visible + row_ * job_.visible_step, 0), job_.columns);
    origin_ = of_row<uint64_t>(job_.origins, row_);
  }

  HWY_INLINE void finish() {
    HWY_UNROLL(8)
    for (int i = 0; i < kShape.outputs; ++i) {
      if (length_ < job_.columns && has_output(i)) {
        const int64_t size = outputs_[i].storage == Storage::Native ? sizeof(T) : 2;
        std::memset(outputs_[i].data + length_ * size, 0, (job_.columns - length_) * size);
      }
    }
    this->advance(1);
  }

 private:
  static constexpr RowShape kShape = F::kShape;
  static constexpr int64_t kBlock = kLanesOf<Value>;
  // What is kept took long to compute, and the writing is then short.
  static constexpr bool kSumsFetchInputs = kShape.keeps || kShape.outputs == 0;

  template <class Count>
  struct Element {
    HWY_INLINE Value operator[](int input) const {
      const Operand& operand = row.inputs_[input];
      return with_storage<T, Storage::Splat>(operand, [&]<Storage kStorage>(StorageTag<kStorage>) {
        return read<Value, kStorage>(operand, column, count, !row.cached_);
      });
    }
    HWY_INLINE Value position() const { return positions<Value>(column, row.origin_); }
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

  // A pass that works from the cache keeps memory busy with what a later pass will need.
  static HWY_INLINE void fetch(const Operand& operand, int64_t offset_bytes, int64_t column) {
    if (operand.storage == Storage::Native) {
      prefetch_range<kBlock * sizeof(T), 2>(operand.data, offset_bytes + column * sizeof(T));
    } else if (operand.storage != Storage::Splat) {
      prefetch_range<kBlock * 2, 2>(operand.data, offset_bytes + column * 2);
    }
  }
  HWY_INLINE void fetch_next_inputs(int64_t column) const {
    if (!job_.looks_ahead) return;
    HWY_UNROLL(8)
    for (const Operand& input : inputs_) {
      if (input.row_stride_bytes != 0) fetch(input, input.row_stride_bytes, column);
    }
  }
  HWY_INLINE void fetch_outputs(int64_t column) const {
    if (!job_.looks_ahead) return;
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
      std::byte* const total = element_of<T>(job_.totals, i, column);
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
  HWY_INLINE auto fold(const auto& function, bool fetches) const {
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
        if (fetches) {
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

  int64_t length_ = 0;
  uint64_t origin_ = 0;
};

}  // namespace stridewise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
