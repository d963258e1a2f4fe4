// The CTC engine: sums over all alignments of a sequence of labels with a sequence of frames.
#pragma once

#include <optional>

#include "core/bindings.h"

namespace stridewise {

// A sample with L labels has 2 L + 1 states: its labels, with a blank before, between and after
// them. Alpha is the probability of all paths that are in a state at a frame, and beta that of all
// ways on from there.
struct CtcProblem {
  enum class Task {
    ClearPadding,  // zeroes padded labels beyond their length, so that all can be checked
    Loss,          // the output is [N]: minus the logarithm of the likelihood
    Gradient,      // the output is [T, N, C]: of the loss, through a log_softmax
  };

  Task task = Task::Loss;
  DType compute = DType::F32;
  View output;
  View log_probs;  // [T, N, C]
  // These three are dense int64 temporaries, and their values have been checked.
  View labels;  // [N, S], or one sample after another
  View frame_counts;
  View label_counts;
  int64_t most_labels = 0;  // of one sample
  int64_t blank = 0;
  bool zero_infinity = false;  // an infinite loss becomes 0, and so does its gradient
  bool averages = false;       // a loss and its gradient are divided by N max(L, 1)
  // [N, T, 2 most_labels + 1 or more]. The loss writes it, with -inf beyond a sample's lengths. The
  // gradient reads it and `loss`, and without them computes its own.
  std::optional<View> log_alpha;
  View loss = {};
  View grad = {};  // [N]

  bool is_padded() const { return labels.rank() == 2; }
};

}  // namespace stridewise
