// The select engine on the CPU. No row is ever sorted whole: vector passes narrow it down to a few
// candidates first.

#include "engines/select.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <span>

#include "backends/cpu/parallel.h"
#include "backends/cpu/steps.h"
#include "backends/cpu/tile.h"

namespace stridewise::cpu {
namespace {

struct Candidate {
  double logit;
  double weight;
  int64_t index;

  bool operator<(const Candidate& other) const {
    return logit != other.logit ? logit > other.logit : index < other.index;
  }
};

struct Pick {
  int64_t index;
  double running_weight;
};

// The first of the sorted candidates at which the running weight, from `start`, reaches `goal`.
Pick walk(std::span<const Candidate> candidates, double start, double goal) {
  Pick pick{candidates.front().index, start};
  for (const Candidate& candidate : candidates) {
    if (candidate.weight == 0) break;
    pick = {candidate.index, pick.running_weight + candidate.weight};
    if (pick.running_weight >= goal) break;
  }
  return pick;
}

template <class T>
struct Sampler {
  static constexpr T kInfinity = std::numeric_limits<T>::infinity();

  const SelectKernels<T>& kernels;
  const T* logits;  // padded with -inf
  T* weights;
  Candidate* candidates;
  int64_t count;  // with the padding
  double temperature;
  double top_p;
  bool caps;  // the rule is Cap

  int64_t first_of(T peak) const {
    if (!std::isnan(peak)) return kernels.find(logits, 0, count, peak, kInfinity);
    return std::find_if(logits, logits + count, [](T x) { return std::isnan(x); }) - logits;
  }

  // The k largest finite logits. Whenever the candidates fill up, the k-th becomes the bar.
  std::span<Candidate> largest(int64_t k) const {
    T bar = std::numeric_limits<T>::lowest();
    int64_t held = 0;
    for (int64_t i = 0; (i = kernels.find(logits, i, count, bar, kInfinity)) < count; ++i) {
      candidates[held++] = {logits[i], 0, i};
      if (held < 2 * k + 32) continue;
      std::nth_element(candidates, candidates + k - 1, candidates + held);
      bar = std::nextafter(static_cast<T>(candidates[k - 1].logit), kInfinity);
      held = k;
    }
    std::sort(candidates, candidates + held);
    return {candidates, static_cast<size_t>(std::min(held, k))};
  }

  // Fills `weights`.
  Mass weigh_all(T peak) const {
    using Limits = std::numeric_limits<T>;
    const double factor = std::clamp<double>(1 / temperature, Limits::min(), Limits::max());
    kernels.weigh(logits, count, peak, static_cast<T>(factor), weights);
    return kernels.mass(weights, count, Limits::min());
  }

  int64_t draw_from_largest(int64_t k, T peak, double uniform) const {
    const std::span<Candidate> kept = largest(k);
    double total = 0;
    for (Candidate& candidate : kept) {
      total += candidate.weight = std::exp((candidate.logit - peak) / temperature);
    }
    if (!caps) {
      total = walk(kept, 0, top_p * total).running_weight;
    } else if (top_p < 1) {
      total = std::min(total, top_p * weigh_all(peak).weight);
    }
    return walk(kept, 0, uniform * total).index;
  }

  // Bisects the weights' bit patterns until few lie around the place where `goal` is reached.
  Pick pick_from_all(const Mass& all, double goal) const {
    using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;
    Bits low = std::bit_cast<Bits>(std::numeric_limits<T>::min());
    Bits high = std::bit_cast<Bits>(T{1}) + 1;
    Mass from_low = all;
    Mass from_high{0, 0};
    while (from_low.count - from_high.count > 128 && high - low > 1) {
      const Bits middle = low + (high - low) / 2;
      const Mass mass = kernels.mass(weights, count, std::bit_cast<T>(middle));
      const bool enough = mass.weight >= goal;
      (enough ? low : high) = middle;
      (enough ? from_low : from_high) = mass;
    }
    const auto least = std::bit_cast<T>(low);
    const auto most = std::bit_cast<T>(high - 1);
    size_t held = 0;
    for (int64_t i = 0; (i = kernels.find(weights, i, count, least, most)) < count; ++i) {
      candidates[held++] = {logits[i], weights[i], i};
    }
    std::sort(candidates, candidates + held);
    return walk({candidates, held}, from_high.weight, goal);
  }

  int64_t draw_from_all(T peak, double uniform) const {
    const Mass all = weigh_all(peak);
    double kept = top_p * all.weight;
    if (!caps && top_p < 1) kept = pick_from_all(all, kept).running_weight;
    return pick_from_all(all, uniform * std::min(kept, all.weight)).index;
  }

  // `top_k` is below 1 for no limit.
  int64_t draw(int64_t top_k, double uniform) const {
    const T peak = kernels.peak(logits, count);
    if (temperature == 0 || top_k == 1 || !std::isfinite(peak)) return first_of(peak);
    return top_k > 0 ? draw_from_largest(top_k, peak, uniform) : draw_from_all(peak, uniform);
  }
};

template <class T>
class SelectStep final : public Step {
 public:
  SelectStep(const SelectProblem& problem, const Settings& settings)
      : problem_(problem),
        set_(instruction_set_of(settings)),
        mover_(move_kernels(set_)),
        nest_(plan_loop(problem)),
        padded_(round_up(problem.logits.shape[-1], kSelectPadding)),
        threads_(threads_for(settings, nest_.count(), static_cast<double>(problem.logits.count()))),
        logits_(scratch_.reserve(padded_ * sizeof(T))),
        weights_(scratch_.reserve(padded_ * sizeof(T))),
        candidates_(scratch_.reserve(padded_ * sizeof(Candidate))) {}

  void run(const Frame& frame) const override {
    parallel_for(threads_, nest_.count(), Schedule::Queued,
                 [&](int64_t begin, int64_t end, int thread) {
                   Cursor cursor(nest_, begin);
                   for (int64_t row = begin; row < end; ++row, cursor.advance()) {
                     draw_row(frame, cursor, frame.scratch + thread * scratch_.bytes());
                   }
                 });
  }

  int64_t scratch_bytes() const override { return threads_ * scratch_.bytes(); }

  std::string explain() const override {
    return text("select from rows of ", problem_.logits.shape[-1], " in ", problem_.compute,
                "\n  merged axes ", nest_, describe_work(set_, nest_.count(), threads_));
  }

 private:
  void draw_row(const Frame& frame, const Cursor& cursor, std::byte* scratch) const {
    const View& view = problem_.logits;
    const int64_t count = view.shape[-1];
    T* logits = reinterpret_cast<T*>(scratch + logits_);
    move_tile(
        mover_, dense_tile(logits, kDTypeOf<T>, 0),
        {frame.read(view.place) + cursor.offset_bytes(1), view.dtype, 0, view.strides_bytes[-1]}, 1,
        count);
    std::fill(logits + count, logits + padded_, -Sampler<T>::kInfinity);

    const Sampler<T> sampler{select_kernels<T>(set_),
                             logits,
                             reinterpret_cast<T*>(scratch + weights_),
                             reinterpret_cast<Candidate*>(scratch + candidates_),
                             padded_,
                             frame.real(problem_.temperature),
                             frame.real(problem_.top_p),
                             problem_.rule == SelectProblem::Rule::Cap};
    const auto top_k = read_as<int64_t>(mover_, frame.read(problem_.top_k), DType::I64);
    const auto uniform =
        read_as<double>(mover_, frame.read(problem_.uniform.place) + cursor.offset_bytes(2),
                        problem_.uniform.dtype);
    const int64_t index = sampler.draw(top_k < count ? top_k : 0, uniform);
    // The index fits, and integers are little-endian.
    std::memcpy(frame.write(problem_.output.place) + cursor.offset_bytes(0), &index,
                size_of(problem_.output.dtype));
  }

  SelectProblem problem_;
  InstructionSet set_;
  const MoveKernels& mover_;
  Nest nest_;
  int64_t padded_;
  int threads_;
  ScratchLayout scratch_;
  int64_t logits_;
  int64_t weights_;
  int64_t candidates_;
};

}  // namespace

StepPointer make_step(const SelectProblem& problem, const Settings& settings) {
  if (problem.compute == DType::F64) return std::make_unique<SelectStep<double>>(problem, settings);
  return std::make_unique<SelectStep<float>>(problem, settings);
}

}  // namespace stridewise::cpu
