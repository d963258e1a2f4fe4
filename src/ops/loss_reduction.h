// The parameters by which a loss is summed, averaged or left as it is.
#pragma once

#include "ops/lowering.h"

namespace stridewise {

enum class LossReduction { None, Mean, Sum, BatchMean };

// PyTorch's older way to choose. If either is given, `reduction` does not count.
inline Parameter size_average_parameter() {
  return parameter("size_average", Role::Flag).optional();
}
inline Parameter reduce_parameter() { return parameter("reduce", Role::Flag).optional(); }

inline Parameter reduction_parameter(bool with_batchmean = false) {
  std::vector<std::string> names = {"none", "mean", "sum", "elementwise_mean"};
  if (with_batchmean) names.emplace_back("batchmean");
  return parameter("reduction", Role::Choice).one_of(std::move(names)).by_default(1);
}

// For an operator that has `reduction` alone.
inline LossReduction named_reduction(const Lowering& lowering) {
  using enum LossReduction;
  return std::array{None, Mean, Sum, Mean, BatchMean}[lowering.integer("reduction")];
}

// For an operator that has all three parameters.
inline LossReduction loss_reduction(const Lowering& lowering) {
  if (!lowering.has("size_average") && !lowering.has("reduce")) return named_reduction(lowering);
  const auto is_off = [&](const char* name) {
    return lowering.has(name) && lowering.integer(name) == 0;
  };
  if (is_off("reduce")) return LossReduction::None;
  return is_off("size_average") ? LossReduction::Sum : LossReduction::Mean;
}

}  // namespace stridewise
