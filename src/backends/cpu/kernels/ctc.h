// The CTC engine's vector kernels. They work on whole vectors, and engines/ctc.inc has their maths.
#pragma once

#include <cstdint>

#include "backends/cpu/machine.h"

namespace stridewise::cpu {

inline constexpr int64_t kCtcPadding = 16;

// One frame of one sample. A row of states is four planes of `pitch` values: the mantissas of the
// blanks and of the labels, then the exponents of both. The pitch leaves a blank and a label to
// spare, which are zero: they are the neighbours that the first and the last state lack.
template <class T>
struct CtcFrame {
  int64_t pitch;  // a multiple of kCtcPadding
  T blank_log_prob;
  const T* label_log_probs;  // from index -1, and -inf where there is no label
  const T* repeats;          // 1 where a label equals the one before it, and else 0
};

template <class T>
struct CtcKernels {
  void (*forward)(const CtcFrame<T>& frame, const T* before, T* alpha);
  // Also gives the shares of the paths: first that of all blanks, and then each label's. `inverse`
  // is the mantissa and the exponent of 1 over the likelihood.
  void (*backward)(const CtcFrame<T>& frame, const T* after, T* beta, const T* alpha,
                   const T* inverse, T* shares);
  // Between `count` logarithms, and as many mantissas followed by their exponents. Both may work in
  // place.
  void (*exp)(const T* logs, T* states, int64_t count);
  void (*log)(const T* states, T* logs, int64_t count);
  // row = (exp(row) - shares) * factor, and the shares become 0.
  void (*gradient)(T* row, T* shares, int64_t count, T factor);
};

template <class T>
const CtcKernels<T>& ctc_kernels(InstructionSet set);

}  // namespace stridewise::cpu
