// The reduce engine on the CPU.
//
// A pass folds one axis, in chunks of at most kMaxFoldBytes. While anything is left to fold, its
// states go to scratch memory and the next pass folds those. Chunks and the order within them
// depend on the length alone, so no strategy, tile size or thread count changes a bit of the
// result.

#include "engines/reduce.h"

#include <bit>
#include <cstdlib>
#include <utility>

#include "backends/cpu/parallel.h"
#include "backends/cpu/steps.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {
namespace {

constexpr int kIn = 0;
constexpr int kOut = 1;
// In a pass that is not the last: where its results go in the end.
constexpr int kFinal = 2;

int bits_for(int64_t count) {
  return count <= 1 ? 0 : static_cast<int>(std::bit_width(static_cast<uint64_t>(count - 1)));
}

// The input or output of a pass: the problem's own, or states in scratch memory.
struct Side {
  DType dtype;
  bool states = false;
  int64_t offset_bytes = 0;
  int64_t plane_stride_bytes = 0;
};

struct Pass {
  Side input;
  Side output;
  Axis folded;  // its stride in kOut is from chunk to chunk
  Axis kept;    // the fastest kept axis
  Nest tasks;   // the other kept axes, the chunks, and tiles of `kept`
  bool across;  // vectors lie along `kept`, and not along `folded`
  bool staged;
  bool joined;  // across narrow rows that follow each other in memory
  int64_t tile;
  int threads;
  // Each thread's scratch: tiles of states, then the staged input.
  int64_t plane_bytes;
  int64_t states_bytes;
  int64_t thread_bytes;
};

class ReduceStep final : public Step {
 public:
  ReduceStep(const ReduceProblem& problem, const Settings& settings)
      : formula_(*problem.formula),
        compute_(problem.compute),
        input_(problem.input.place),
        output_(problem.output.place),
        set_(instruction_set_of(settings)),
        kernels_(reduce_kernels(set_, formula_, compute_)),
        mover_(move_kernels(set_)),
        lanes_(mover_.vector_bytes / size_of(compute_)),
        chunk_(kMaxFoldBytes / size_of(compute_)) {
    ReduceLoop loop = plan_loop(problem);
    Side input{problem.input.dtype};
    do {
      passes_.push_back(plan_pass(loop, input, problem.output.dtype, settings));
      input = passes_.back().output;
    } while (input.states);
  }

  void run(const Frame& frame) const override {
    for (const Pass& pass : passes_) {
      parallel_for(pass.threads, pass.tasks.count(), Schedule::Even,
                   [&](int64_t begin, int64_t end, int thread) {
                     Cursor cursor(pass.tasks, begin);
                     for (int64_t task = begin; task < end; ++task, cursor.advance()) {
                       run_task(frame, pass, cursor, thread);
                     }
                   });
    }
  }

  int64_t scratch_bytes() const override {
    int64_t most = 0;
    for (const Pass& pass : passes_) most = std::max(most, pass.threads * pass.thread_bytes);
    return shared_.bytes() + most;
  }

  std::string explain() const override {
    std::string result = text("reduce by ", formula_.info.name, " in ", compute_);
    for (const Pass& pass : passes_) {
      const int64_t chunks = pass.tasks.axes.end()[-2].extent;
      const int64_t outputs = pass.tasks.count() / chunks / pass.tasks.axes.back().extent;
      result +=
          text("\n  ", pass.across ? "outer" : "inner", pass.staged ? ", staged" : "", ": folds ",
               pass.folded.extent, chunks > 1 ? text(", split into ", chunks, " chunks,") : "",
               " and keeps ", Dims{outputs, pass.kept.extent}, " in tiles of ", pass.tile,
               describe_work(set_, pass.tasks.count(), pass.threads));
    }
    return text(result, "\n  merge: ", formula_.trace(compute_)[1]);
  }

 private:
  // One chunk of one tile.
  struct Task {
    const Pass& pass;
    ConstTile input;  // a row for each index along the folded axis
    int64_t length;
    int64_t width;
    int64_t first_position;
    std::byte* states;
    std::byte* staging;
  };

  int planes_of(const Side& side) const { return side.states ? formula_.planes : 1; }
  DType staged_dtype(const Pass& pass) const {
    return storage_of(pass.input.dtype, compute_) ? pass.input.dtype : compute_;
  }

  // Takes the longest axis out of `loop`, and leaves there what the next pass has to do.
  Pass plan_pass(ReduceLoop& loop, const Side& input, DType output_dtype,
                 const Settings& settings) {
    Pass pass{};
    pass.input = input;
    pass.output = {output_dtype};
    std::vector<Axis>& rest = loop.reduced.axes;
    if (!rest.empty()) {
      const auto shorter = [](const Axis& a, const Axis& b) { return a.extent < b.extent; };
      const auto longest = std::max_element(rest.begin(), rest.end(), shorter);
      pass.folded = loop.reduced.take(static_cast<int>(longest - rest.begin()));
    }
    Axis chunks = pass.folded.in_steps_of(chunk_);
    chunks.extent = std::max<int64_t>(chunks.extent, 1);
    pass.tasks = loop.kept;
    if (chunks.extent > 1 || !rest.empty()) pass.output = place_states(loop, chunks, pass.tasks);
    pass.kept = pass.tasks.take_last();
    choose_strategy(pass, pass.tasks.count() * chunks.extent, settings);
    pass.tasks.axes.push_back(chunks);
    pass.tasks.axes.push_back(pass.kept.in_steps_of(pass.tile));
    return pass;
  }

  // Lays the states out densely in the input's order. `kept` receives the axes that this pass
  // keeps, `chunks` its stride, and `loop` the problem that the states pose.
  Side place_states(ReduceLoop& loop, Axis& chunks, Nest& kept) {
    std::vector<Axis*> axes = {&chunks};
    for (Nest* nest : {&loop.kept, &loop.reduced}) {
      for (Axis& axis : nest->axes) axes.push_back(&axis);
    }
    std::stable_sort(axes.begin(), axes.end(), [](const Axis* a, const Axis* b) {
      return std::abs(a->strides_bytes[kIn]) < std::abs(b->strides_bytes[kIn]);
    });
    int64_t bytes = size_of(compute_);
    for (Axis* axis : axes) {
      axis->strides_bytes[kFinal] = std::exchange(axis->strides_bytes[kOut], bytes);
      bytes *= axis->extent;
    }
    kept = loop.kept;
    kept.axes.insert(kept.axes.end(), loop.reduced.axes.begin(), loop.reduced.axes.end());
    kept.simplify();

    loop.reduced.axes.push_back(chunks);
    for (Nest* nest : {&loop.kept, &loop.reduced}) {
      for (Axis& axis : nest->axes) {
        axis.strides_bytes = {axis.strides_bytes[kOut], axis.strides_bytes[kFinal]};
      }
      nest->simplify();
    }
    return {compute_, true, shared_.reserve(bytes * formula_.planes), bytes};
  }

  void choose_strategy(Pass& pass, int64_t other_tasks, const Settings& settings) const {
    const int64_t size = size_of(pass.input.dtype);
    const int64_t length = std::min(pass.folded.extent, chunk_);
    const int64_t width = pass.kept.extent;
    const int64_t kept_stride = pass.kept.strides_bytes[kIn];
    const int64_t folded_stride = pass.folded.strides_bytes[kIn];
    const bool kept_is_faster = kept_stride != 0 && std::abs(kept_stride) < std::abs(folded_stride);
    const bool readable = storage_of(pass.input.dtype, compute_).has_value();
    const double cycles = 0.3 * static_cast<double>(other_tasks * width * (length + 16));
    const int threads = threads_for(settings, other_tasks * width, cycles);
    // Joined rows are one task, so wider ones are rather shared out among idle threads.
    const int64_t widest_joined = other_tasks >= threads ? 256 : 96;
    pass.joined = readable && !formula_.info.positional && kept_stride == size &&
                  folded_stride == width * size && width > 1 && width <= widest_joined &&
                  length >= 4 * lanes_;
    pass.across = pass.joined ||
                  (length > 0 && width >= 4 && (kept_is_faster || (length <= 3 && width > length)));
    pass.staged =
        !readable || (pass.across ? kept_stride != size : folded_stride != size && length > 1);

    // Across: a page of each row, or less if that leaves threads idle. Along: equal parts of a
    // share.
    const int64_t share = divide_up(width, divide_up(threads, other_tasks));
    pass.tile =
        pass.across
            ? std::min<int64_t>(4096 / size_of(compute_), round_up(share, 64))
            : divide_up(share, divide_up(share, std::clamp<int64_t>(65536 / (length + 1), 4, 256)));
    pass.tile = pass.joined ? width : std::min(pass.tile, width);
    pass.threads = threads_for(settings, other_tasks * divide_up(width, pass.tile), cycles);

    const int levels = static_cast<int>(divide_up(bits_for(length), 3));
    const int64_t tiles = pass.across ? 1 + kFoldRadix * std::max(levels - 1, 0) : 1;
    // With a vector to spare, since joined rows are written from the middle of a plane.
    pass.plane_bytes =
        round_up(pass.tile * (pass.joined ? lanes_ : 1) * size_of(compute_), kWorkspaceAlignment) +
        kWorkspaceAlignment;
    pass.states_bytes = tiles * formula_.planes * pass.plane_bytes;
    const int64_t staged_bytes =
        (pass.across ? kFoldRadix : length) * pass.tile * size_of(compute_) * planes_of(pass.input);
    pass.thread_bytes =
        pass.states_bytes + (pass.joined   ? formula_.planes * pass.plane_bytes
                             : pass.staged ? round_up(staged_bytes, kWorkspaceAlignment)
                                           : 0);
  }

  void run_task(const Frame& frame, const Pass& pass, const Cursor& cursor, int thread) const {
    const std::byte* input =
        pass.input.states ? frame.scratch + pass.input.offset_bytes : frame.read(input_);
    std::byte* output =
        pass.output.states ? frame.scratch + pass.output.offset_bytes : frame.write(output_);
    std::byte* scratch = frame.scratch + shared_.bytes() + thread * pass.thread_bytes;
    const int64_t first = cursor.index(-2) * chunk_;
    const Task task{pass,
                    {input + cursor.offset_bytes(kIn), pass.input.dtype,
                     pass.folded.strides_bytes[kIn], pass.kept.strides_bytes[kIn]},
                    std::min(chunk_, pass.folded.extent - first),
                    std::min(pass.tile, pass.kept.extent - cursor.index(-1) * pass.tile),
                    first,
                    scratch,
                    scratch + pass.states_bytes};
    const States result{scratch, pass.plane_bytes};
    if (pass.across) {
      fold_across(task, result);
    } else {
      fold_along(task, result);
    }
    if (!pass.output.states) kernels_.finish(result, task.width);
    for (int plane = 0; plane < planes_of(pass.output); ++plane) {
      move_tile(mover_,
                {output + cursor.offset_bytes(kOut) + plane * pass.output.plane_stride_bytes,
                 pass.output.dtype, 0, pass.kept.strides_bytes[kOut]},
                dense_tile(scratch + plane * pass.plane_bytes, compute_, 0), 1, task.width);
    }
  }

  // Copies a matrix of the input, in all its planes, to dense rows. Returns the planes' distance.
  int64_t stage(const Task& task, std::byte* to, ConstTile from, int64_t rows,
                int64_t columns) const {
    const Tile tile = dense_tile(to, staged_dtype(task.pass), columns);
    for (int plane = 0; plane < planes_of(task.pass.input); ++plane) {
      move_tile(mover_, tile.at(plane * rows, 0), from, rows, columns);
      from.data += task.pass.input.plane_stride_bytes;
    }
    return rows * tile.row_stride_bytes;
  }

  FoldFormat format_of(const Pass& pass) const {
    return {storage_of(pass.input.dtype, compute_).value_or(Storage::Native), pass.input.states,
            pass.input.plane_stride_bytes, 0};
  }

  void fold_along(const Task& task, const States& result) const {
    ConstTile rows = task.input.transposed();
    FoldFormat format = format_of(task.pass);
    if (task.pass.staged) {
      format.plane_stride_bytes = stage(task, task.staging, rows, task.width, task.length);
      rows = dense_tile(task.staging, staged_dtype(task.pass), task.length);
    } else {
      format.prefetch_bytes =
          prefetch_distance(task.length * size_of(rows.dtype), rows.row_stride_bytes);
    }
    kernels_.along(format, rows.data, rows.row_stride_bytes, task.width, task.length,
                   task.first_position, result);
  }

  // What fold_tree merges: `length` rows of `width`. Row r belongs to lane r % 2^lane_bits.
  struct Tree {
    ConstTile rows;
    FoldFormat format;
    bool staged;
    int64_t length;
    int64_t width;
    int lane_bits;
    int step_bits = bits_for(((length - 1) >> lane_bits) + 1);
  };

  void fold_across(const Task& task, const States& result) const {
    const Pass& pass = task.pass;
    FoldFormat format = format_of(pass);
    if (!pass.joined || task.length < lanes_) {
      // Wide rows are streams of their own. For narrow ones, fetch the next group of leaves.
      const bool wide = task.width * size_of(task.input.dtype) >= 2048;
      const int64_t ahead =
          std::min(kFoldRadix * lanes_, task.length) * task.input.row_stride_bytes;
      if (!pass.staged) format.prefetch_bytes = wide ? 512 : ahead;
      return fold_tree(task,
                       {task.input, format, pass.staged, task.length, task.width, bits_for(lanes_)},
                       result);
    }
    // The rows of all lanes lie side by side, and are folded as one. The first lanes may have one
    // row more than the others.
    const int64_t steps = task.length / lanes_;
    const int64_t longer = task.length % lanes_;
    ConstTile joined = task.input;
    joined.row_stride_bytes *= lanes_;
    format.prefetch_bytes = kFoldRadix * joined.row_stride_bytes;
    const Tile lanes = dense_tile(task.staging, compute_, task.width);
    if (longer > 0) {
      fold_tree(task, {joined, format, false, steps + 1, longer * task.width, 0},
                {lanes.data, pass.plane_bytes});
    }
    fold_tree(task,
              {joined.at(0, longer * task.width), format, false, steps,
               (lanes_ - longer) * task.width, 0},
              {lanes.at(longer, 0).data, pass.plane_bytes});
    fold_tree(task,
              {lanes, {Storage::Native, true, pass.plane_bytes, 0}, false, lanes_, task.width, 0},
              result);
  }

  void fold_tree(const Task& task, const Tree& tree, const States& result) const {
    fold_subtree(task, tree, std::max(bits_for(tree.length) - 1, 0) / 3, 0, result);
  }

  // Folds kFoldRadix^(level + 1) leaves from `first_leaf`, which is present.
  void fold_subtree(const Task& task, const Tree& tree, int level, int64_t first_leaf,
                    const States& result) const {
    const Pass& pass = task.pass;
    const int64_t tile_bytes = formula_.planes * pass.plane_bytes;
    FoldFormat format =
        level == 0 ? tree.format : FoldFormat{Storage::Native, true, pass.plane_bytes, 0};
    FoldRow rows[kFoldRadix];
    for (int i = 0; i < kFoldRadix; ++i) {
      const int64_t leaf = first_leaf + (int64_t{i} << (3 * level));
      const int64_t lane = leaf >> tree.step_bits;
      const int64_t index = ((leaf - (lane << tree.step_bits)) << tree.lane_bits) + lane;
      rows[i] = {nullptr, task.first_position + index};
      if ((lane >> tree.lane_bits) != 0 || index >= tree.length) continue;
      if (level > 0) {
        std::byte* states = task.states + (1 + (level - 1) * kFoldRadix + i) * tile_bytes;
        fold_subtree(task, tree, level - 1, leaf, {states, pass.plane_bytes});
        rows[i].data = states;
      } else if (tree.staged) {
        std::byte* staged =
            task.staging + i * pass.tile * size_of(compute_) * planes_of(pass.input);
        format.plane_stride_bytes = stage(task, staged, tree.rows.at(index, 0), 1, tree.width);
        rows[i].data = staged;
      } else {
        rows[i].data = tree.rows.at(index, 0).data;
      }
    }
    kernels_.across(format, rows, tree.width, result);
  }

  const Formula& formula_;
  DType compute_;
  Place input_;
  Place output_;
  InstructionSet set_;
  ReduceKernels kernels_;
  const MoveKernels& mover_;
  int64_t lanes_;
  int64_t chunk_;
  ScratchLayout shared_;
  std::vector<Pass> passes_;
};

}  // namespace

StepPointer make_step(const ReduceProblem& problem, const Settings& settings) {
  return std::make_unique<ReduceStep>(problem, settings);
}

}  // namespace stridewise::cpu
