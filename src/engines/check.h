// The check engine: refuses a run for the values in a tensor, before anything is written.
#pragma once

#include <optional>

#include "core/bindings.h"
#include "core/error.h"
#include "engines/nest.h"

namespace stridewise {

struct CheckProblem {
  enum class Rule {
    Range,         // integers from `least` up to, but not, `limit`; or `exempt`
    NonZero,       // integers
    UnitInterval,  // floats in [0, 1)
  };

  View values;  // a tensor, a temporary or a number
  // The error reads "name: expected ..., got VALUE". In `expected`, "{}" stands for the limit.
  // Devices remember each distinct text, so these two are literals.
  const char* name = nullptr;
  const char* expected = nullptr;
  int64_t limit = 0;
  int64_t least = 0;
  std::optional<int64_t> exempt = std::nullopt;
  ErrorKind error = ErrorKind::Index;
  Rule rule = Rule::Range;

  // A uint64 over 2^63 arrives as a negative number; see `for_unsigned`.
  bool accepts(int64_t value) const {
    return rule == Rule::NonZero ? value != 0
                                 : (value >= least && value < limit) || value == exempt;
  }
  static bool accepts(double value) { return value >= 0 && value < 1; }
};

inline CheckProblem indices_below(const View& indices, const char* name, int64_t rows) {
  return {indices, name, "indices into a table of {} rows", rows};
}
inline CheckProblem integer_divisors(const View& divisors, const char* name) {
  return {divisors,
          name,
          "no zero in an integer division",
          0,
          0,
          {},
          ErrorKind::Value,
          CheckProblem::Rule::NonZero};
}
inline CheckProblem unit_interval(const View& numbers, const char* name) {
  return {numbers, name, "numbers in [0, 1)", 0,
          0,       {},   ErrorKind::Value,    CheckProblem::Rule::UnitInterval};
}

// The same problem, accepting no negative number if the values are unsigned.
CheckProblem for_unsigned(CheckProblem problem);

// Visits each distinct value once.
Nest plan_loop(const CheckProblem& problem);

// All that an error says, apart from the limit and the value.
struct Complaint {
  explicit Complaint(const CheckProblem& problem)
      : name(problem.name),
        expected(problem.expected),
        error(problem.error),
        dtype(problem.values.dtype) {}

  // `bits` are those of the value as an int64 or a float64.
  Error about(uint64_t bits, int64_t limit) const;
  bool operator==(const Complaint&) const = default;

  std::string name;
  std::string expected;
  ErrorKind error;
  DType dtype;
};

}  // namespace stridewise
