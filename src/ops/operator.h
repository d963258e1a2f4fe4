// An operator's declaration, and the registry of them.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/bindings.h"

namespace stridewise {

class Lowering;

enum class Role {
  Tensor,
  Operand,  // a tensor, or a number in its place
  Output,
  // These two are arguments of a run: their values do not key the plan.
  Real,
  Count,
  // The rest are structure.
  Integer,
  Integers,  // a list, or one integer
  Flag,
  Choice,
  DataType,
};

struct Parameter {
  std::string name;
  Role role = Role::Tensor;
  bool required = true;
  // Of a parameter that is not required. Without one, it is absent unless given.
  std::optional<Number> fallback = std::nullopt;
  bool keyword_only = false;
  bool in_place = false;  // an output may be exactly this tensor
  bool written = false;   // an input that is updated in place
  std::string alias = {};
  std::string pair = {};  // in Python, this number and the next are one tuple of this name
  // Of a choice; or names that may stand for integers, for which see Lowering::choice.
  std::vector<std::string> choices = {};
  bool flag_choices = false;  // false and true stand for the first two choices

  Parameter& optional();
  // For a choice, the value is its index.
  Parameter& by_default(int value);
  Parameter& by_default(double value);
  Parameter& keyword();
  Parameter& overwritable();
  Parameter& updated();
  Parameter& paired_as(std::string name_of_both);
  Parameter& also_named(std::string other);
  Parameter& one_of(std::vector<std::string> names, bool or_flag = false);

  bool is_written() const { return written || role == Role::Output; }
};

inline Parameter parameter(std::string name, Role role = Role::Tensor) {
  return {std::move(name), role};
}
inline Parameter flag(std::string name) {
  return parameter(std::move(name), Role::Flag).by_default(0);
}
// One of several results.
inline Parameter result(std::string name) {
  return parameter(std::move(name), Role::Output).optional().keyword();
}
inline Parameter out() { return result("out"); }

struct Operator {
  std::string name;
  std::string doc;
  // In the order of the Python signature; outputs come last.
  std::vector<Parameter> parameters;
  // Checks dtypes and shapes, describes the outputs, and emits engine problems.
  std::function<void(Lowering&)> lower;
  // A small valid call, as "input=T[2,3] target=int64[2] lengths=int32{0,2} dim=(0,1) eps=0.1". T
  // is each dtype in turn, which is how the reference page finds those that the operator takes.
  std::string example;
  bool inplace_keyword = false;  // Python also takes `inplace=True`, meaning out=input
  // If set, python/stridewise/_adapters has the Python function, with these parameters.
  std::string python_signature = {};

  // -1 if there is no such parameter.
  int find_slot(std::string_view parameter_name) const;
  // As find_slot, but an unknown name is an error.
  int slot(std::string_view parameter_name) const;
};

using Registry = std::vector<Operator>;

// Sorted by name.
const Registry& operators();
const Operator& operator_named(std::string_view name);

}  // namespace stridewise
