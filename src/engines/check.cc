#include "engines/check.h"

#include <bit>

namespace stridewise {

CheckProblem for_unsigned(CheckProblem problem) {
  if (problem.values.dtype != DType::U64) return problem;
  problem.least = std::max<int64_t>(problem.least, 0);
  if (problem.exempt < 0) problem.exempt.reset();
  return problem;
}

Nest plan_loop(const CheckProblem& problem) {
  Nest nest = nest_of({&problem.values}, problem.values.rank());
  std::erase_if(nest.axes, [](const Axis& axis) { return axis.strides_bytes[0] == 0; });
  nest.simplify();
  return nest;
}

Error Complaint::about(uint64_t bits, int64_t limit) const {
  std::string wanted = expected;
  if (const size_t place = wanted.find("{}"); place != std::string::npos) {
    wanted.replace(place, 2, text(limit));
  }
  const std::string value = is_float(dtype)       ? text(std::bit_cast<double>(bits))
                            : dtype == DType::U64 ? text(bits)
                                                  : text(static_cast<int64_t>(bits));
  return {error, text(name, ": expected ", wanted, ", got ", value)};
}

}  // namespace stridewise
