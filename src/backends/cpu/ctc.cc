// The CTC engine on the CPU: a task is one sample, and its states lie in the lanes.

#include "engines/ctc.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

#include "backends/cpu/kernels/ctc.h"
#include "backends/cpu/parallel.h"
#include "backends/cpu/steps.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {
namespace {

using Task = CtcProblem::Task;

int64_t* integers_of(const Frame& frame, const View& view) {
  return reinterpret_cast<int64_t*>(frame.write(view.place));
}

int64_t pitch_for(int64_t labels) { return round_up(labels + 2, kCtcPadding); }

class PaddingStep final : public Step {
 public:
  explicit PaddingStep(const CtcProblem& problem)
      : labels_(problem.labels), counts_(problem.label_counts) {}

  void run(const Frame& frame) const override {
    const int64_t width = labels_.shape[1];
    for (int64_t n = 0; n < labels_.shape[0]; ++n) {
      int64_t* row = integers_of(frame, labels_) + n * width;
      std::fill(row + integers_of(frame, counts_)[n], row + width, 0);
    }
  }
  std::string explain() const override { return "ctc: clears the padding of the labels"; }

 private:
  View labels_;
  View counts_;
};

// Where a thread's arrays lie in its scratch.
struct Arrays {
  int64_t gathered;   // a frame's log-probabilities of the blank and the labels, as stored
  int64_t log_probs;  // those in the compute type
  int64_t repeats;
  int64_t shares;
  int64_t logs;    // a row of log_alpha, in two planes and then interleaved
  int64_t betas;   // two rows of states
  int64_t alphas;  // two rows, or one more than the frames
  int64_t row;     // of the gradient
  int64_t class_shares;
};

template <class T>
class Sample {
 public:
  Sample(const CtcProblem& problem, InstructionSet set, const Frame& frame, const Arrays& arrays,
         std::byte* scratch, int64_t index, const int64_t* labels)
      : problem_(problem),
        kernels_(ctc_kernels<T>(set)),
        mover_(move_kernels(set)),
        frame_(frame),
        arrays_(arrays),
        scratch_(scratch),
        index_(index),
        labels_(labels),
        frames_(integers_of(frame, problem.frame_counts)[index]),
        length_(integers_of(frame, problem.label_counts)[index]),
        pitch_(pitch_for(length_)) {
    std::fill_n(array(arrays.log_probs), pitch_ + 1, -kInfinity);
    T* repeats = array(arrays.repeats);
    for (int64_t i = 0; i < pitch_; ++i) {
      repeats[i] = i > 0 && i < length_ && labels[i] == labels[i - 1] ? 1 : 0;
    }
  }

  void write_loss() const {
    T loss = T{0} - log_of(sweep_forward(false));
    if (problem_.zero_infinity && loss == kInfinity) loss = 0;
    loss /= divisor();
    move_tile(mover_, {element(problem_.output), problem_.output.dtype, 0, 0}, dense(&loss), 1, 1);
    if (!problem_.log_alpha) return;
    const int64_t states = 2 * length_ + 1;
    const Dims& shape = problem_.log_alpha->shape;
    fill(log_alpha().at(0, states), frames_, shape[2] - states, -kInfinity);
    fill(log_alpha().at(frames_, 0), shape[1] - frames_, shape[2], -kInfinity);
  }

  void write_gradient() const {
    const Tile output = frames_of(problem_.output);
    const Dims& shape = problem_.output.shape;
    fill(output.at(frames_, 0), shape[0] - frames_, shape[2], 0);
    const Probability total = problem_.log_alpha ? given_likelihood() : sweep_forward(true);
    const bool impossible = total.exponent == -kInfinity;
    if (impossible || std::isnan(total.mantissa)) {
      const bool zeros = problem_.zero_infinity && !std::isnan(total.mantissa);
      return fill(output, frames_, shape[2], zeros ? 0 : std::numeric_limits<T>::quiet_NaN());
    }
    const T factor = read_as<T>(mover_, element(problem_.grad), problem_.grad.dtype) / divisor();
    const T inverse[] = {1 / total.mantissa, -total.exponent};
    T* shares = array(arrays_.shares);
    T* row = array(arrays_.row);
    T* class_shares = array(arrays_.class_shares);
    std::fill_n(row, round_up(shape[2], kCtcPadding), 0);
    std::fill_n(class_shares, round_up(shape[2], kCtcPadding), 0);
    for (const int64_t turn : {0, 1}) start(states(arrays_.betas, turn), length_);
    for (int64_t t = frames_ - 1; t >= 0; --t) {
      kernels_.backward(
          frame_at(t, -1), states(arrays_.betas, (t + 1) % 2), states(arrays_.betas, t % 2),
          problem_.log_alpha ? given_alpha(t) : states(arrays_.alphas, t + 1), inverse, shares);
      class_shares[problem_.blank] = shares[0];
      for (int64_t i = 0; i < length_; ++i) class_shares[labels_[i]] += shares[i + 1];
      move_tile(mover_, dense(row), frames_of(problem_.log_probs).at(t, 0), 1, shape[2]);
      kernels_.gradient(row, class_shares, shape[2], factor);
      move_tile(mover_, output.at(t, 0), dense(row), 1, shape[2]);
    }
  }

 private:
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  struct Probability {
    T mantissa;
    T exponent;
  };

  T divisor() const {
    const int64_t samples = problem_.log_probs.shape[1];
    return static_cast<T>(problem_.averages ? samples * std::max<int64_t>(length_, 1) : 1);
  }

  static Tile dense(T* values) { return dense_tile(values, kDTypeOf<T>, 0); }
  T* array(int64_t offset_bytes) const { return reinterpret_cast<T*>(scratch_ + offset_bytes); }
  T* states(int64_t offset_bytes, int64_t row) const {
    return array(offset_bytes) + row * 4 * pitch_;
  }
  std::byte* element(const View& view, int axis = 0) const {
    return frame_.write(view.place) + index_ * view.strides_bytes[axis];
  }
  Tile frames_of(const View& view) const {
    return {element(view, 1), view.dtype, view.strides_bytes[0], view.strides_bytes[2]};
  }
  Tile log_alpha() const {
    const View& view = *problem_.log_alpha;
    return {element(view), view.dtype, view.strides_bytes[1], view.strides_bytes[2]};
  }
  void fill(const Tile& to, int64_t rows, int64_t columns, T value) const {
    alignas(T) std::byte stored[sizeof(T)];
    move_tile(mover_, {stored, to.dtype, 0, 0}, dense(&value), 1, 1);
    move_tile(mover_, to, {stored, to.dtype, 0, 0}, rows, columns);
  }

  // All paths are at one blank.
  void start(T* row, int64_t blank) const {
    std::fill_n(row, 2 * pitch_, 1);
    std::fill_n(row + 2 * pitch_, 2 * pitch_, -kInfinity);
    row[2 * pitch_ + blank] = 0;
  }

  // The labels' columns are scattered, so only a prefetch of a later frame hides their misses.
  template <size_t kBytes>
  void gather(const ConstTile& row, int64_t ahead_bytes) const {
    std::byte* to = scratch_ + arrays_.gathered;
    for (int64_t i = 0; i <= length_; ++i) {
      const std::byte* from = row.at(0, i == 0 ? problem_.blank : labels_[i - 1]).data;
      __builtin_prefetch(from + ahead_bytes);
      std::memcpy(to + i * kBytes, from, kBytes);
    }
  }

  CtcFrame<T> frame_at(int64_t t, int64_t direction) const {
    const ConstTile row = frames_of(problem_.log_probs).at(t, 0);
    const int64_t ahead = std::clamp<int64_t>(t + 3 * direction, 0, frames_ - 1) - t;
    const int64_t size = size_of(row.dtype);
    if (size == 2) gather<2>(row, ahead * row.row_stride_bytes);
    if (size == 4) gather<4>(row, ahead * row.row_stride_bytes);
    if (size == 8) gather<8>(row, ahead * row.row_stride_bytes);
    T* values = array(arrays_.log_probs);
    move_tile(mover_, dense(values), dense_tile(scratch_ + arrays_.gathered, row.dtype, 0), 1,
              length_ + 1);
    return {pitch_, std::exchange(values[0], -kInfinity), values + 1, array(arrays_.repeats)};
  }

  // Returns the likelihood.
  Probability sweep_forward(bool keeps) const {
    // No alignment exists, and there may be no room to keep so many states.
    if (length_ > frames_ && !problem_.log_alpha) return {1, -kInfinity};
    const auto alpha = [&](int64_t row) { return states(arrays_.alphas, keeps ? row : row % 2); };
    start(alpha(0), 0);
    for (int64_t t = 0; t < frames_; ++t) {
      kernels_.forward(frame_at(t, 1), alpha(t), alpha(t + 1));
      if (problem_.log_alpha) write_log_alpha(t, alpha(t + 1));
    }
    // A further frame that is surely blank joins the last two states.
    T* last = states(arrays_.betas, 0);
    kernels_.forward({pitch_, 0, array(arrays_.log_probs) + 1, array(arrays_.repeats)},
                     alpha(frames_), last);
    return {last[length_], last[2 * pitch_ + length_]};
  }

  T log_of(const Probability& x) const {
    T lanes[2 * kCtcPadding];
    std::fill_n(lanes, kCtcPadding, x.mantissa);
    std::fill_n(lanes + kCtcPadding, kCtcPadding, x.exponent);
    kernels_.log(lanes, lanes, kCtcPadding);
    return lanes[0];
  }

  Probability given_likelihood() const {
    T lanes[2 * kCtcPadding] = {-read_as<T>(mover_, element(problem_.loss), problem_.loss.dtype)};
    kernels_.exp(lanes, lanes, kCtcPadding);
    return {lanes[0], lanes[kCtcPadding]};
  }

  void write_log_alpha(int64_t t, const T* alpha) const {
    T* planes = array(arrays_.logs);
    T* joined = planes + 2 * pitch_;
    kernels_.log(alpha, planes, 2 * pitch_);
    for (int64_t i = 0; i <= length_; ++i) {
      joined[2 * i] = planes[i];
      joined[2 * i + 1] = planes[pitch_ + i];
    }
    move_tile(mover_, log_alpha().at(t, 0), dense(joined), 1, 2 * length_ + 1);
  }

  const T* given_alpha(int64_t t) const {
    T* planes = array(arrays_.logs);
    T* joined = planes + 2 * pitch_;
    move_tile(mover_, dense(joined), log_alpha().at(t, 0), 1, 2 * length_ + 1);
    std::fill(joined + 2 * length_ + 1, joined + 2 * pitch_, -kInfinity);
    for (int64_t i = 0; i < pitch_; ++i) {
      planes[i] = joined[2 * i];
      planes[pitch_ + i] = joined[2 * i + 1];
    }
    kernels_.exp(planes, planes, 2 * pitch_);
    return planes;
  }

  const CtcProblem& problem_;
  const CtcKernels<T>& kernels_;
  const MoveKernels& mover_;
  const Frame& frame_;
  const Arrays& arrays_;
  std::byte* scratch_;
  int64_t index_;
  const int64_t* labels_;
  int64_t frames_;
  int64_t length_;
  int64_t pitch_;
};

template <class T>
class CtcStep final : public Step {
 public:
  CtcStep(const CtcProblem& problem, const Settings& settings)
      : problem_(problem), set_(instruction_set_of(settings)) {
    const auto reserve = [&](int64_t count) { return scratch_.reserve(count * sizeof(T)); };
    const Dims& shape = problem.log_probs.shape;
    const bool gradient = problem.task == Task::Gradient;
    const int64_t pitch = pitch_for(problem.most_labels);
    const int64_t feasible_pitch = pitch_for(std::min(problem.most_labels, shape[0]));
    const int64_t classes = gradient ? round_up(shape[2], kCtcPadding) : 0;
    arrays_ = {
        .gathered = reserve(pitch),
        .log_probs = reserve(pitch + 1),
        .repeats = reserve(pitch),
        .shares = reserve(pitch),
        .logs = reserve(4 * pitch),
        .betas = reserve(8 * pitch),
        .alphas = reserve(gradient && !problem.log_alpha ? 4 * feasible_pitch * (shape[0] + 1)
                                                         : 8 * pitch),
        .row = reserve(classes),
        .class_shares = reserve(classes)};
    const auto frames = static_cast<double>(shape[0] * shape[1]);
    threads_ = threads_for(settings, shape[1],
                           frames * static_cast<double>(100 + 4 * feasible_pitch + classes));
  }

  void run(const Frame& frame) const override {
    const int64_t samples = problem_.log_probs.shape[1];
    const int64_t* counts = integers_of(frame, problem_.label_counts);
    auto* starts = reinterpret_cast<int64_t*>(frame.scratch + threads_ * scratch_.bytes());
    std::exclusive_scan(counts, counts + samples, starts, int64_t{0});
    parallel_for(threads_, samples, Schedule::Queued, [&](int64_t begin, int64_t end, int thread) {
      for (int64_t n = begin; n < end; ++n) {
        const int64_t start = problem_.is_padded() ? n * problem_.labels.shape[1] : starts[n];
        const Sample<T> sample(problem_, set_, frame, arrays_,
                               frame.scratch + thread * scratch_.bytes(), n,
                               integers_of(frame, problem_.labels) + start);
        problem_.task == Task::Loss ? sample.write_loss() : sample.write_gradient();
      }
    });
  }

  int64_t scratch_bytes() const override {
    return threads_ * scratch_.bytes() + problem_.log_probs.shape[1] * size_of(DType::I64);
  }

  std::string explain() const override {
    return text("ctc ", problem_.task == Task::Loss ? "loss" : "gradient", " in ", problem_.compute,
                ", of up to ", problem_.most_labels, " labels",
                describe_work(set_, problem_.log_probs.shape[1], threads_));
  }

 private:
  CtcProblem problem_;
  InstructionSet set_;
  ScratchLayout scratch_;
  Arrays arrays_{};
  int threads_;
};

}  // namespace

StepPointer make_step(const CtcProblem& problem, const Settings& settings) {
  if (problem.task == Task::ClearPadding) return std::make_unique<PaddingStep>(problem);
  if (problem.compute == DType::F64) return std::make_unique<CtcStep<double>>(problem, settings);
  return std::make_unique<CtcStep<float>>(problem, settings);
}

}  // namespace stridewise::cpu
