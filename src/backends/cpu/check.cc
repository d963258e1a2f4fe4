// The check engine on the CPU.

#include "engines/check.h"

#include <algorithm>
#include <bit>

#include "backends/cpu/steps.h"
#include "backends/cpu/values.h"

namespace stridewise::cpu {
namespace {

template <class T>
class CheckStep final : public Step {
 public:
  CheckStep(const CheckProblem& problem, const Settings& settings)
      : problem_(problem),
        kernels_(move_kernels(instruction_set_of(settings))),
        outer_(plan_loop(problem)),
        inner_(outer_.take_last()) {}

  void run(const Frame& frame) const override {
    constexpr int64_t kPiece = 256;
    T spare[kPiece];
    Cursor cursor(outer_, 0);
    for (int64_t left = outer_.count(); left > 0; --left, cursor.advance()) {
      const ConstTile row{frame.read(problem_.values.place) + cursor.offset_bytes(0),
                          problem_.values.dtype, 0, inner_.strides_bytes[0]};
      for (int64_t i = 0; i < inner_.extent; i += kPiece) {
        const int64_t count = std::min(kPiece, inner_.extent - i);
        const T* values = row_as(kernels_, row.at(0, i), count, spare);
        if (all_in_range(values, count)) continue;
        const T* bad =
            std::find_if(values, values + count, [&](T value) { return !problem_.accepts(value); });
        if (bad == values + count) continue;
        throw Complaint(problem_).about(std::bit_cast<uint64_t>(*bad), problem_.limit);
      }
    }
  }

  std::string explain() const override { return text("check of ", problem_.name); }

 private:
  // The usual case, in a loop without branches that the compiler vectorises.
  bool all_in_range(const T* values, int64_t count) const {
    if constexpr (std::is_integral_v<T>) {
      if (problem_.rule != CheckProblem::Rule::Range || problem_.least >= problem_.limit)
        return false;
      const auto first = static_cast<uint64_t>(problem_.least);
      const auto last = static_cast<uint64_t>(problem_.limit - 1);
      uint64_t signs = 0;
      for (int64_t i = 0; i < count; ++i) signs |= (values[i] - first) | (last - values[i]);
      return signs >> 63 == 0;
    }
    return false;
  }

  CheckProblem problem_;
  const MoveKernels& kernels_;
  Nest outer_;
  Axis inner_;
};

}  // namespace

StepPointer make_step(const CheckProblem& problem, const Settings& settings) {
  if (is_float(problem.values.dtype)) return std::make_unique<CheckStep<double>>(problem, settings);
  return std::make_unique<CheckStep<int64_t>>(problem, settings);
}

}  // namespace stridewise::cpu
