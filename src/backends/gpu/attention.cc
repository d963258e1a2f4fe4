// The attention engine on a GPU.

#include "engines/attention.h"

#include "backends/gpu/launch_builder.h"
#include "backends/gpu/launches.h"

namespace stridewise::gpu {
namespace {

enum Stream {
  kOutput = AttentionLoop::kOutput,
  kQuery,
  kKey,
  kValue,
  kMask,
  kPartial,
  kRow,
  kColumn,
  kFirstKey,
  kStreams
};

constexpr int kAttentionThreads = 128;
// Splits start at multiples of this, which every kernel's tile divides.
constexpr int kTileKeys = 128;
// As many as the registers of one of NVIDIA's multiprocessors hold.
constexpr int64_t kResidentBlocks = 3;
constexpr int64_t kMostSplits = 128;
constexpr int kTensorCoreRows = 64;
constexpr int64_t kTensorCoreWidth = 256;

class AttentionPlanner {
 public:
  AttentionPlanner(const AttentionProblem& problem, const Settings& settings, Target& target)
      : problem_(problem),
        target_(target),
        invariant_(settings.batch_invariant),
        loop_(plan_loop(problem)),
        rows_(loop_.queries.extent * loop_.heads.extent),
        run_(run_of(problem.key.dtype)) {}

  StepPointer plan() {
    auto step = std::make_unique<Launches>();
    const bool tensor_cores = suits_tensor_cores();
    // The order of a row's sums depends on the rows of a block.
    const int64_t most_rows = problem_.compute == DType::F64 ? 8 : 16;
    const int64_t block_rows = invariant_ || rows_ > 8 ? most_rows
                               : rows_ == 1            ? 1
                                                       : round_up(rows_, 4);
    split(loop_.batch.count() * divide_up(rows_, tensor_cores ? kTensorCoreRows : block_rows),
          *step);
    step->summary =
        text("attention in ", problem_.compute, "\n  batch ", loop_.batch, ", ", loop_.heads.extent,
             " heads to a key, ", loop_.queries.extent, " queries, ", loop_.keys.extent, " keys",
             tensor_cores ? ", on tensor cores" : "",
             splits_ > 1 ? text(", split ", splits_, " ways over the keys") : "");
    Choice& choice = step->sequence.emplace_back();
    if (tensor_cores) choice.push_back(tensor_core_launch());
    choice.push_back(general_launch(block_rows));
    if (splits_ > 1) step->sequence.push_back({merge_launch()});
    return step;
  }

 private:
  bool has_aligned_rows(const Axis& width, int stream) const {
    return width.strides_bytes[stream] == 2 && width.extent % 8 == 0 && width.extent > 0 &&
           width.extent <= kTensorCoreWidth &&
           (stride_bits(loop_.batch, stream) | stride_bits(loop_.keys, stream)) % kPackBytes == 0;
  }

  bool suits_tensor_cores() const {
    return target_.device.limits().tensor_cores && is_half(problem_.key.dtype) && !invariant_ &&
           rows_ > 16 && loop_.keys.extent > 0 && has_aligned_rows(loop_.key_width, kKey) &&
           has_aligned_rows(loop_.value_width, kValue);
  }

  // Shares the keys among blocks where those would not fill the device.
  void split(int64_t blocks, Launches& step) {
    first_key_ = std::max<int64_t>(problem_.first_diagonal, 0) / kTileKeys * kTileKeys;
    const int64_t end = std::min(loop_.keys.extent, loop_.queries.extent + problem_.last_diagonal);
    const int64_t tiles = std::max<int64_t>(divide_up(end - first_key_, kTileKeys), 1);
    const int64_t wanted =
        invariant_ ? 1
                   : std::clamp<int64_t>(kResidentBlocks * target_.device.limits().units / blocks,
                                         1, kMostSplits);
    split_keys_ = divide_up(tiles, wanted) * kTileKeys;
    splits_ = divide_up(tiles * kTileKeys, split_keys_);
    if (splits_ == 1) return;

    // Partial results are [batch..., row, split, the sums and then the peak and the total].
    split_bytes_ = (loop_.value_width.extent + 2) * size_of(problem_.compute);
    int64_t bytes = rows_ * splits_ * split_bytes_;
    for (auto axis = loop_.batch.axes.rbegin(); axis != loop_.batch.axes.rend(); ++axis) {
      axis->strides_bytes[kPartial] = bytes;
      bytes *= axis->extent;
    }
    partial_ = take_scratch(step.kernel_scratch_bytes, DType::U8, bytes);
  }

  Access by_rows(LaunchBuilder& builder, const std::string& name, int stream, const Axis& last,
                 int width) const {
    const int64_t query = stride_bits(loop_.queries, stream);
    const int64_t head = stride_bits(loop_.heads, stream);
    builder.number(name + "_query", query);
    builder.number(name + "_head", head);
    return {width, stride_bits(last, stream), stride_bits(loop_.batch, stream) | query | head,
            last.extent};
  }

  Access by_keys(LaunchBuilder& builder, const std::string& name, int stream,
                 const Axis& last) const {
    const int64_t row = stride_bits(loop_.keys, stream);
    builder.number(name + "_row", row);
    return {run_, stride_bits(last, stream), stride_bits(loop_.batch, stream) | row, last.extent};
  }

  // Declares what kernels/attention_block.kernel uses. Queries and results go in packs of `width`.
  Launch finish(LaunchBuilder& builder, int64_t block_rows, int64_t block_columns,
                int width) const {
    const auto counting = [](int stream, int64_t extent, int64_t step) {
      Axis axis{extent, {}};
      axis.strides_bytes[stream] = 1;
      return axis.in_steps_of(step);
    };
    // Rows are slowest, so that the blocks with most keys all start early.
    Nest nest{kStreams, {counting(kRow, rows_, block_rows)}};
    nest.axes.insert(nest.axes.end(), loop_.batch.axes.begin(), loop_.batch.axes.end());
    nest.axes.push_back(counting(kFirstKey, splits_ * split_keys_, split_keys_));
    nest.axes.back().strides_bytes[kPartial] = split_bytes_;
    nest.axes.push_back(counting(kColumn, loop_.value_width.extent, block_columns));

    const std::optional<View>& mask = problem_.mask;
    builder.define("ROWS", block_rows);
    builder.define("MASKS", mask.has_value());
    builder.define("MASK_IS_BOOL", mask && mask->dtype == DType::Bool);
    builder.output("output", operand_of(problem_.output),
                   by_rows(builder, "output", kOutput, loop_.value_width, width));
    builder.input("query", operand_of(problem_.query),
                  by_rows(builder, "query", kQuery, loop_.key_width, width));
    builder.input("key", operand_of(problem_.key), by_keys(builder, "key", kKey, loop_.key_width));
    builder.input("values", operand_of(problem_.value),
                  by_keys(builder, "values", kValue, loop_.value_width));
    builder.input("mask", mask ? operand_of(*mask) : Operand{},
                  by_rows(builder, "mask", kMask, loop_.keys, 1));
    builder.buffer("partial", partial_);
    builder.scalar("scale", problem_.compute, problem_.scale);
    builder.nest("nest", nest);
    builder.divisor("heads", loop_.heads.extent);
    builder.number("blocks", nest.count());
    builder.number("rows", rows_);
    builder.number("keys", loop_.keys.extent);
    builder.number("key_width", loop_.key_width.extent);
    builder.number("value_width", loop_.value_width.extent);
    builder.number("first_diagonal", problem_.first_diagonal);
    builder.number("last_diagonal", problem_.last_diagonal);
    builder.number("first_key", first_key_);
    builder.number("split_keys", split_keys_);
    builder.number("splits", splits_);
    builder.number("partial_row", splits_ * split_bytes_);
    return builder.finish(nest.count());
  }

  void add_exponential(LaunchBuilder& builder) const {
    builder.formula("", [compute = problem_.compute] { return print_exponential(compute); });
  }

  Launch general_launch(int64_t block_rows) const {
    // Up to 128 columns, or 64 in float64: 64 registers of sums. Other blocks take the rest.
    const int64_t chunk = 8 * run_;
    const int64_t chunks = std::min(
        {power_of_two_from(divide_up(loop_.value_width.extent, chunk)), 128 / chunk, int64_t{4}});
    LaunchBuilder builder(target_, "attention", problem_.compute, kAttentionThreads);
    builder.settle_for_resident_blocks(block_rows > 4 ? 2 : kResidentBlocks);
    builder.define("KEYS", kTileKeys);
    builder.define("RUN", run_);
    builder.define("CHUNKS", chunks);
    add_exponential(builder);
    return finish(builder, block_rows, chunks * chunk, 1);
  }

  Launch tensor_core_launch() const {
    const int64_t key_width = round_up(loop_.key_width.extent, 32);
    const int64_t value_width = std::min<int64_t>(round_up(loop_.value_width.extent, 32), 128);
    const bool f16 = problem_.key.dtype == DType::F16;
    LaunchBuilder builder(target_, "attention_tensor_cores", problem_.compute, kAttentionThreads);
    builder.define("KEYS", key_width > 128 ? 32 : 64);
    builder.define("KEY_WIDTH", key_width);
    builder.define("VALUE_WIDTH", value_width);
    builder.define("MMA", f16 ? "mma_float16" : "mma_bfloat16");
    builder.define("EXPONENTS", f16 ? "0x7C007C00u" : "0x7F807F80u");
    return finish(builder, kTensorCoreRows, value_width, 2);
  }

  Launch merge_launch() const {
    const auto merged = [](const Axis& axis, int64_t partial_stride, int64_t column_step = 0) {
      return Axis{axis.extent, {axis.strides_bytes[kOutput], partial_stride, column_step}};
    };
    Nest nest{3, {}};
    for (const Axis& axis : loop_.batch.axes)
      nest.axes.push_back(merged(axis, axis.strides_bytes[kPartial]));
    nest.axes.push_back(merged(loop_.queries, loop_.heads.extent * splits_ * split_bytes_));
    nest.axes.push_back(merged(loop_.heads, splits_ * split_bytes_));
    nest.axes.push_back(merged(loop_.value_width, 0, 1));

    LaunchBuilder builder(target_, "attention_merge", problem_.compute, kAttentionThreads);
    builder.output("output", operand_of(problem_.output), {.stride_bits = stride_bits(nest, 0)});
    builder.buffer("partial", partial_);
    builder.nest("nest", nest);
    builder.number("items", nest.count());
    builder.number("splits", splits_);
    builder.number("value_width", loop_.value_width.extent);
    add_exponential(builder);
    return builder.finish(divide_up(nest.count(), kAttentionThreads));
  }

  const AttentionProblem& problem_;
  Target& target_;
  bool invariant_;
  AttentionLoop loop_;
  int64_t rows_;
  int run_;
  int64_t first_key_ = 0;
  int64_t split_keys_ = 0;
  int64_t splits_ = 1;
  int64_t split_bytes_ = 0;
  Operand partial_;
};

}  // namespace

StepPointer make_step(const AttentionProblem& problem, const Settings& settings, Target& target) {
  return AttentionPlanner(problem, settings, target).plan();
}

}  // namespace stridewise::gpu
