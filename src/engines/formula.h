// How engines refer to a formula. The formulas themselves are in src/ops/formulas.
#pragma once

#include <array>
#include <type_traits>
#include <vector>

#include "core/dtype.h"
#include "engines/expression.h"

namespace stridewise {

// The compute types that a formula is compiled for.
enum class Domain {
  Floats,
  Integers,  // in 32 or 64 bits
  All,       // both of those
  Wrapping,  // all dtypes, for arithmetic in which only an integer's width matters
  Ordering,  // all dtypes, for a formula that only picks among values: narrow ones stay narrow
};

// The type in which a formula of this domain computes values of `dtype`.
constexpr DType compute_type(Domain domain, DType dtype) {
  if (domain == Domain::Wrapping) return wrapping_type(dtype);
  if (domain != Domain::Ordering || is_float(dtype) || size_of(dtype) > 2)
    return compute_type(dtype);
  return dtype == DType::Bool ? DType::U8 : dtype;
}

struct FormulaInfo {
  const char* name;
  Domain domain = Domain::Floats;
  // A map formula that names its operands, separated by spaces, is an operator as it stands.
  const char* operands = nullptr;
  const char* doc = nullptr;
  bool inplace_keyword = false;  // PyTorch's function has `inplace=`
  bool positional = false;       // a reduction that uses its elements' positions
  // Of a map formula: a bit for each operand, outputs first, whose dtype is always bool.
  unsigned bools = 0;
  // Of a map formula: about how many operations it has. It decides from what size threads pay.
  int operations = 1;
};

struct Formula {
  FormulaInfo info;
  int planes = 1;  // of a reduction: how many values its state has
  // A map or row formula has one expression. A reduction has lift, merge, finish and identity.
  std::vector<Expression> (*trace)(DType compute) = nullptr;
};

// Formulas, or further lists.
template <class... Items>
struct FormulaList {};

// Calls `visit` with a value of each formula's type.
template <class F, class Visit>
void for_each_formula(F formula, const Visit& visit) {
  visit(formula);
}
template <class... Items, class Visit>
void for_each_formula(FormulaList<Items...> /*list*/, const Visit& visit) {
  (for_each_formula(Items{}, visit), ...);
}

template <class V, int kCount>
using Values = std::array<V, kCount>;

template <class F, class T>
inline constexpr bool kCompiledFor =
    compute_type(F::kInfo.domain, kDTypeOf<T>) == kDTypeOf<T>&& F::kInfo.domain !=
    (std::is_floating_point_v<T> ? Domain::Integers : Domain::Floats);

// The numbers of inputs and outputs of a map formula, from the type of its `apply<V>`.
template <class Function>
struct Arity;

template <class Result, class V, class... Rest>
struct Arity<Result (*)(V, Rest...)> {
  static constexpr int kInputs = 1 + sizeof...(Rest);
  static constexpr int kOutputs = sizeof(Result) / sizeof(V);
};

}  // namespace stridewise
