#include "backends/gpu/tree.h"

#include <cstdlib>

namespace stridewise::gpu {
namespace {

constexpr int kRounds = 4;
constexpr int kLanes = 32;
// A thread's results, all planes counted. It holds three such states, and one in shared memory.
constexpr int64_t kStateBytes = 64;
// Of each input row, a block that works across reads at least a cache line.
constexpr int64_t kLineBytes = 128;

int bits_of(int64_t power_of_two) { return std::countr_zero(static_cast<uint64_t>(power_of_two)); }

bool goes_across(const Axis& kept, const Axis& reduced) {
  return kept.extent > 1 && (reduced.extent <= 1 ||
                             std::abs(kept.strides_bytes[0]) < std::abs(reduced.strides_bytes[0]));
}

std::string print_fold(const Fold& fold, bool lifts, bool finishes) {
  const std::vector<Expression> parts = fold.trace();
  return (lifts ? print_function("lift", parts[0]) : print_identity("lift", fold.planes)) +
         print_function("merge_pair", parts[1]) +
         (finishes ? print_function("finish", parts[2]) : print_identity("finish", fold.planes)) +
         print_function("identity", parts[3]);
}

// Gives stream 1 of `kept` the dense layout of partial results, with the pieces slowest or fastest
// so that they are written as the input is read. Returns the stride of the pieces.
int64_t lay_out_partials(Nest& kept, int64_t pieces, int64_t size, bool across) {
  int64_t stride = across ? size : size * pieces;
  for (auto axis = kept.axes.rbegin(); axis != kept.axes.rend(); ++axis) {
    axis->strides_bytes[1] = stride;
    stride *= axis->extent;
  }
  return across ? stride : size;
}

// Appends one pass. Unless that was the last, `reduction` becomes what is left to do.
bool add_pass(Launches& step, Target& target, Reduction& reduction) {
  constexpr int kCoordinate = 2;
  const Fold& fold = reduction.fold;
  const DType dtype = reduction.inputs[0].dtype;
  Nest kept = reduction.kept;
  Nest reduced = reduction.reduced;
  if (kept.axes.empty()) kept.axes.emplace_back();
  if (reduced.axes.empty()) reduced.axes.emplace_back();
  const Axis along = reduced.axes.back();
  const int64_t results = kept.axes.back().extent;
  const int64_t result_step = stride_bits(kept.axes.back(), 0);
  const bool across = goes_across(kept.axes.back(), along);
  const int run = run_of(dtype);
  const bool packs_results = across && result_step == size_of(dtype) && results >= run;
  const int width = packs_results
                        ? static_cast<int>(std::clamp<int64_t>(
                              kStateBytes / (fold.planes * size_of(fold.compute)), 1, run))
                        : 1;

  kept.streams = reduced.streams = kCoordinate + 1;
  reduced.axes.back().strides_bytes[kCoordinate] = 1;
  reduced.axes.back() = reduced.axes.back().in_steps_of(run);
  const Leaves leaves(reduced.count(), !reduction.from_partials);
  const Spread spread(
      kept.count() / results * divide_up(results, width), leaves.count,
      across ? std::clamp<int64_t>(kLineBytes / (width * size_of(dtype)), 8, 32) : 1);
  const bool last = spread.pieces == 1;

  Reduction rest{fold, {}, true, reduction.output, kept, {2, {}}};
  int64_t piece_stride = 0;
  if (!last) {
    piece_stride = lay_out_partials(kept, spread.pieces, size_of(fold.compute), across);
    for (int plane = 0; plane < fold.planes; ++plane) {
      rest.inputs.push_back(
          take_scratch(step.kernel_scratch_bytes, fold.compute, kept.count() * spread.pieces));
    }
    for (size_t i = 0; i < kept.axes.size(); ++i)
      rest.kept.axes[i].strides_bytes[0] = kept.axes[i].strides_bytes[1];
    rest.reduced.axes = {Axis{spread.pieces, {piece_stride}}};
  }
  const int64_t output_step = stride_bits(kept.axes.back(), 1);
  kept.axes.back().strides_bytes[kCoordinate] = 1;
  kept.axes.back() = kept.axes.back().in_steps_of(width);

  LaunchBuilder builder(target, "reduce", fold.compute);
  leaves.declare(builder);
  spread.declare(builder);
  builder.define("ACROSS", across);
  builder.define("RUN", run);
  builder.define("RAGGED", reduction.from_partials || along.extent % run != 0);
  builder.define("WIDTH", width);
  builder.define("PLANES", fold.planes);
  builder.define("INPUTS", std::ssize(reduction.inputs));
  builder.define("COORDINATE", kCoordinate);
  const int64_t moves = stride_bits(kept, 0) | stride_bits(reduced, 0);
  const int64_t along_step = stride_bits(along, 0);
  for (int i = 0; i < std::ssize(reduction.inputs); ++i) {
    const std::string name = "in" + std::to_string(i);
    builder.add_to_group("in", name);
    builder.define(name + "_STREAM", 0);
    builder.define(name + "_SLOT", i);
    builder.input(name, reduction.inputs[i],
                  across ? Access{width, result_step, moves | along_step, results}
                         : Access{run, along_step, moves, along.extent});
    builder.number(name + "_along", along_step);
  }
  for (int i = 0; i < (last ? 1 : fold.planes); ++i) {
    const std::string name = "out" + std::to_string(i);
    builder.add_to_group("out", name);
    builder.define(name + "_STREAM", 1);
    builder.define(name + "_SLOT", i);
    builder.output(name, last ? reduction.output : rest.inputs[i],
                   {1, output_step, stride_bits(kept, 1)});
  }
  builder.nest("kept", kept);
  builder.nest("reduced", reduced, /*may_be_flat=*/true);
  builder.number("results", results);
  builder.number("runs", reduced.count());
  builder.number("length", along.extent);
  builder.number("piece_stride", piece_stride);
  const bool lifts = !reduction.from_partials;
  builder.formula(fold.name + (lifts ? " lifts" : "") + (last ? " finishes" : ""),
                  [fold, lifts, last] { return print_fold(fold, lifts, last); });
  step.sequence.push_back({builder.finish(spread.blocks())});
  if (lifts)
    append(step.summary,
           across ? ", threads across the kept axis" : ", threads along the reduced axis");
  reduction = std::move(rest);
  return last;
}

}  // namespace

Leaves::Leaves(int64_t runs, bool interleaved)
    : lanes(interleaved ? kLanes : 1),
      rounds(interleaved && runs <= kLanes ? 1 : kRounds),
      count(std::max<int64_t>(1, runs / (lanes * kRounds) * lanes +
                                     std::min<int64_t>(lanes, runs % (lanes * kRounds)))) {}

void Leaves::declare(LaunchBuilder& builder) const {
  builder.define("LANES", lanes);
  builder.define("ROUNDS", rounds);
}

Spread::Spread(int64_t item_count, int64_t leaves, int64_t side_by_side, int threads)
    : items(item_count),
      across(side_by_side > 1),
      block_leaves(std::min(power_of_two_from(leaves),
                            threads / std::min(side_by_side, power_of_two_from(items)))),
      block_items(threads / block_leaves),
      pieces(divide_up(leaves, block_leaves)) {}

void Spread::declare(LaunchBuilder& builder) const {
  builder.number("items", items);
  builder.number("across", across ? 1 : 0);
  builder.number("leaf_bits", bits_of(block_leaves));
  builder.number("item_bits", bits_of(block_items));
  builder.number("first_distance", across ? block_items : 1);
  builder.number("end_distance", across ? block_items * block_leaves : block_leaves);
  builder.divisor("minor_blocks", across ? divide_up(items, block_items) : pieces);
}

void add_passes(Launches& step, Target& target, Reduction reduction) {
  while (!add_pass(step, target, reduction)) {
  }
}

}  // namespace stridewise::gpu
