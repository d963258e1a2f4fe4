// The top engine on a GPU. Blocks sort chunks of a row and keep the first k of each; further passes
// merge those runs in pairs.

#include "engines/top.h"

#include <limits>

#include "backends/gpu/launch_builder.h"
#include "backends/gpu/launches.h"

namespace stridewise::gpu {
namespace {

// The entries of a block: at most 16 KiB of shared memory.
constexpr int64_t kChunk = 1024;

// Each row's sorted runs, of which one covers `width` elements and holds at most `capacity`.
struct Runs {
  int64_t width;
  int64_t count;
  int64_t capacity;
};

struct Lists {
  Operand keys;
  Operand positions;
};

class Planner {
 public:
  Planner(const TopProblem& problem, Target& target, int64_t& scratch_bytes)
      : problem_(problem),
        target_(target),
        nest_(plan_loop(problem)),
        length_(problem.input.shape[-1]),
        k_(problem.positions.shape[-1]),
        key_(unsigned_dtype(size_of(compute_type(problem.input.dtype)))),
        position_(length_ <= std::numeric_limits<int32_t>::max() ? DType::U32 : DType::U64) {
    int64_t entries[2] = {0, 0};
    for (int64_t width = std::min(kChunk, power_of_two_from(length_));; width *= 2) {
      const Runs runs{width, divide_up(length_, width), std::min(k_, width)};
      int64_t& most = entries[levels_.size() % 2];
      levels_.push_back(runs);
      if (runs.count == 1) break;
      most = std::max(most, nest_.count() * runs.count * runs.capacity);
    }
    for (int i = 0; i < 2; ++i) {
      lists_[i] = {take_scratch(scratch_bytes, key_, entries[i]),
                   take_scratch(scratch_bytes, position_, entries[i])};
    }
  }

  size_t levels() const { return levels_.size(); }

  Launch sort() const {
    const Runs& runs = levels_[0];
    const View& input = problem_.input;
    Nest chunks = nest_;
    chunks.streams = 3;
    chunks.axes.push_back({runs.count, {0, 0, runs.width}});
    const int64_t entries = chunks.count() * runs.width;
    LaunchBuilder builder = start("top_sort", compute_type(input.dtype), 0);
    builder.define("CHUNK", kChunk);
    builder.input("input", operand_of(input),
                  {1, length_ > 1 ? input.strides_bytes[-1] : 0, stride_bits(nest_, 0)});
    builder.nest("nest", chunks);
    builder.number("entries", entries);
    builder.number("width", runs.width);
    builder.number("width_bits", std::countr_zero(static_cast<uint64_t>(runs.width)));
    builder.number("kept", power_of_two_from(runs.capacity));
    builder.number("largest", problem_.largest ? 1 : 0);
    return builder.finish(divide_up(entries, kChunk));
  }

  // Makes the runs of `level` from those below.
  Launch merge(size_t level) const {
    const Runs& from = levels_[level - 1];
    const int64_t entries = nest_.count() * from.count * from.capacity;
    LaunchBuilder builder = start("top_merge", DType::I64, level);
    builder.buffer("old_keys", lists_[(level - 1) % 2].keys);
    builder.buffer("old_positions", lists_[(level - 1) % 2].positions);
    builder.nest("nest", nest_);
    builder.number("entries", entries);
    builder.number("old_width", from.width);
    builder.divisor("old_runs", from.count);
    builder.divisor("old_capacity", from.capacity);
    return builder.finish(divide_up(entries, kThreads));
  }

 private:
  // Declares what top_lists.kernel needs to write the runs of `level`.
  LaunchBuilder start(const char* name, DType compute, size_t level) const {
    const View& output = problem_.positions;
    const bool last = level + 1 == levels_.size();
    LaunchBuilder builder(target_, name, compute);
    builder.define("Key", type_name(key_));
    builder.define("Position", type_name(position_));
    builder.define("LAST", last);
    if (last) {
      builder.output("output", operand_of(output),
                     {1, k_ > 1 ? output.strides_bytes[-1] : 0, stride_bits(nest_, 1)});
    } else {
      builder.buffer("keys", lists_[level % 2].keys);
      builder.buffer("positions", lists_[level % 2].positions);
    }
    builder.number("length", length_);
    builder.number("capacity", levels_[level].capacity);
    return builder;
  }

  const TopProblem& problem_;
  Target& target_;
  Nest nest_;
  int64_t length_;
  int64_t k_;
  DType key_;
  DType position_;
  std::vector<Runs> levels_;
  std::array<Lists, 2> lists_;  // levels take turns
};

}  // namespace

StepPointer make_step(const TopProblem& problem, const Settings& /*settings*/, Target& target) {
  auto step = std::make_unique<Launches>();
  step->summary = text(problem);
  const Planner planner(problem, target, step->kernel_scratch_bytes);
  step->sequence.push_back({planner.sort()});
  for (size_t level = 1; level < planner.levels(); ++level) {
    step->sequence.push_back({planner.merge(level)});
  }
  return step;
}

}  // namespace stridewise::gpu
