// Windowed products with a group in each lane.
//
// With one row and one channel to a group, nothing is multiplied often enough to pay for staging.
// The kernel reads the input and writes the output where they lie, a line of positions at a time.

#include <cmath>
#include <cstring>
#include <span>

#include "backends/cpu/box.h"
#include "backends/cpu/gemm.h"
#include "backends/cpu/kernels/windows.h"
#include "backends/cpu/window_tiling.h"
#include "backends/cpu/windowed_gemm.h"

namespace stridewise::cpu {
namespace {

constexpr int64_t kLongestLine = 256;
// A task lists its terms once for all its groups, so it takes as many as have this much in weights.
constexpr int64_t kWeightBytes = 40 << 10;

class LanewiseStep final : public Step {
 public:
  LanewiseStep(const WindowedGemmProblem& problem, const WindowLoop& loop, const Settings& settings,
               Storage storage)
      : problem_(problem),
        loop_(loop),
        set_(instruction_set_of(settings)),
        kernel_(window_kernels(set_, problem.compute).lanewise[static_cast<int>(storage)]),
        mover_(move_kernels(set_)),
        size_(size_of(problem.compute)) {
    const int64_t whole = kBlockBytes / size_;
    const int64_t most = std::max(whole, kWeightBytes / loop.taps / size_);
    width_ = round_up(even_piece(loop.groups, most), whole);
    tasks_.axes.push_back({divide_up(loop.groups, width_)});
    for (const Slide& slide : loop.slides) tasks_.axes.push_back({slide.positions});
    tasks_.axes.back().extent = divide_up(tasks_.axes.back().extent, kLongestLine);
    threads_ = threads_for(settings, tasks_.count(),
                           static_cast<double>(loop.groups * loop.positions) *
                               static_cast<double>(loop.taps + 8) / 24);
  }

  void run(const Frame& frame) const override {
    const auto work = [&](int64_t begin, int64_t end, int thread) {
      std::byte* packed = frame.scratch + thread * packed_bytes();
      Cursor cursor(tasks_, begin);
      int64_t held = -1;
      bool skips_padding = false;
      for (int64_t task = begin; task < end; ++task, cursor.advance()) {
        if (cursor.index(0) != held) {
          held = cursor.index(0);
          pack(frame, held * width_, packed);
          // With few positions, looking would cost more than it saves.
          skips_padding = loop_.positions >= 128 &&
                          (size_ == 4 ? are_finite<float>(packed) : are_finite<double>(packed));
        }
        multiply(frame, cursor, packed, skips_padding);
      }
    };
    parallel_for(threads_, tasks_.count(), Schedule::Even, work);
  }

  int64_t scratch_bytes() const override { return threads_ * packed_bytes(); }

  std::string explain() const override {
    return text("windowed gemm in ", problem_.compute, ", a group in each lane\n  ", loop_,
                "; lines of ", width_, " groups", describe_work(set_, tasks_.count(), threads_));
  }

 private:
  int64_t row_bytes() const { return width_ * size_; }
  int64_t packed_bytes() const { return (1 + loop_.taps) * row_bytes(); }

  template <class T>
  bool are_finite(const std::byte* packed) const {
    const std::span values(reinterpret_cast<const T*>(packed), packed_bytes() / size_);
    return std::ranges::count_if(values, [](T value) { return !std::isfinite(value); }) == 0;
  }

  // A row for the bias, and one for each tap.
  void pack(const Frame& frame, int64_t first, std::byte* packed) const {
    const int64_t groups = std::min(width_, loop_.groups - first);
    const auto move = [&](const View& view, std::byte* to, Box box) {
      box[0] = {groups, size_, view.strides_bytes[0]};
      move_box(mover_, {to, problem_.compute, true},
               {frame.read(view.place) + first * view.strides_bytes[0], view.dtype}, box);
    };
    std::memset(packed, 0, packed_bytes());
    if (problem_.bias) move(*problem_.bias, packed, {});
    Box taps;
    int64_t stride = row_bytes();
    for (int i = kSlides - 1; i > 0; --i) {
      taps[i] = {loop_.slides[i].taps, stride, loop_.slides[i].weight_stride_bytes};
      stride *= loop_.slides[i].taps;
    }
    move(problem_.weight, packed + row_bytes(), taps);
  }

  // Lists the taps of one position in order, but those in the padding from the end backward.
  // Returns how many are in the input.
  int64_t list_terms(const std::array<int64_t, kSlides>& position, LaneTerm* terms) const {
    LaneTerm* inside = terms;
    LaneTerm* outside = terms + loop_.taps;
    int64_t weight = 0;
    const auto each_tap = [&](int axis, bool within, int64_t offset, const auto& body) {
      const Slide& slide = loop_.slides[axis];
      for (int64_t tap = 0; tap < slide.taps; ++tap) {
        const int64_t element = slide.element(position[axis], tap);
        body(within && element >= 0 && element < slide.elements,
             offset + element * slide.input_stride_bytes);
      }
    };
    each_tap(1, true, position[0] * loop_.slides[0].input_stride_bytes, [&](bool in, int64_t at) {
      each_tap(2, in, at, [&](bool in_plane, int64_t line) {
        each_tap(3, in_plane, line, [&](bool in_line, int64_t offset) {
          weight += row_bytes();
          *(in_line ? inside++ : --outside) = {offset, weight};
        });
      });
    });
    return inside - terms;
  }

  void multiply(const Frame& frame, const Cursor& cursor, const std::byte* packed,
                bool skips_padding) const {
    const Slide& line = loop_.slides.back();
    const int64_t group = cursor.index(0) * width_;
    const int64_t group_bytes = group * size_of(problem_.output.dtype);
    std::array<int64_t, kSlides> position;
    std::byte* output = frame.write(problem_.output.place) + group_bytes;
    for (int i = 0; i < kSlides; ++i) {
      position[i] = cursor.index(i + 1);
      if (i < kSlides - 1) output += position[i] * loop_.slides[i].output_stride_bytes;
    }
    std::array<LaneTerm, kDepthRun> terms;
    LaneJob job{};
    job.output_stride_bytes = line.output_stride_bytes;
    job.input = frame.read(problem_.input.place) + group_bytes;
    job.input_stride_bytes = line.stride * line.input_stride_bytes;
    job.packed = packed;
    job.terms = terms.data();
    job.lanes = std::min(width_, loop_.groups - group);

    // The windows that lie wholly within the line share one list of terms.
    const int64_t first_inner = line.positions_before(0, 0);
    const int64_t inner_end = line.positions_before(line.elements, line.taps - 1);
    int64_t& at = position.back() *= kLongestLine;
    for (const int64_t end = std::min(line.positions, at + kLongestLine); at < end;) {
      job.positions = at >= first_inner && at < inner_end ? std::min(end, inner_end) - at : 1;
      job.output = output + at * line.output_stride_bytes;
      job.inside = list_terms(position, terms.data());
      job.taps = skips_padding ? job.inside : loop_.taps;
      kernel_(job);
      at += job.positions;
    }
  }

  WindowedGemmProblem problem_;
  WindowLoop loop_;
  InstructionSet set_;
  LaneKernel kernel_;
  const MoveKernels& mover_;
  int64_t size_;
  int64_t width_;  // the groups of a task
  Nest tasks_;
  int threads_;
};

}  // namespace

StepPointer make_lanewise_step(const WindowedGemmProblem& problem, const WindowLoop& loop,
                               const Settings& settings) {
  const DType dtype = problem.input.dtype;
  const bool adjacent = problem.input.strides_bytes[1] == size_of(dtype) &&
                        problem.output.strides_bytes[1] == size_of(dtype);
  const std::optional<Storage> storage = storage_of(dtype, problem.compute);
  if (loop.rows > 1 || loop.channels > 1 || loop.groups < 4 || loop.taps > kDepthRun || !adjacent ||
      !is_float(dtype) || problem.output.dtype != dtype || !storage) {
    return nullptr;
  }
  return std::make_unique<LanewiseStep>(problem, loop, settings, *storage);
}

}  // namespace stridewise::cpu
