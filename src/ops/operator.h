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
  std::string alias = {};
  std::vector<std::string> choices = {};
  bool flag_choices = false;  // false and true stand for the first two choices

  Parameter& optional();
  // For a choice, the value is its index.
  Parameter& by_default(int value);
  Parameter& by_default(double value);
  Parameter& keyword();
  Parameter& overwritable();
  Parameter& also_named(std::string other);
  Parameter& one_of(std::vector<std::string> names, bool or_flag = false);
};

inline Parameter parameter(std::string name, Role role = Role::Tensor) {
  return {std::move(name), role};
}
inline Parameter flag(std::string name) {
  return parameter(std::move(name), Role::Flag).by_default(0);
}
inline Parameter out() { return parameter("out", Role::Output).optional().keyword(); }

struct Operator {
  std::string name;
  std::string doc;
  // In the order of the Python signature; outputs come last.
  std::vector<Parameter> parameters;
  // Checks dtypes and shapes, describes the outputs, and emits engine problems.
  std::function<void(Lowering&)> lower;
  bool inplace_keyword = false;  // Python also takes `inplace=True`, meaning out=input

  // -1 if there is no such parameter.
  int find_slot(std::string_view parameter_name) const;
  // As find_slot, but an unknown name is an error.
  int slot(std::string_view parameter_name) const;
};

// Sorted by name.
const std::vector<Operator>& operators();
const Operator& operator_named(std::string_view name);

// One function for each family.
void declare_attention(std::vector<Operator>& registry);
void declare_elementwise(std::vector<Operator>& registry);
void declare_indexing(std::vector<Operator>& registry);
void declare_products(std::vector<Operator>& registry);
void declare_reductions(std::vector<Operator>& registry);
void declare_rows(std::vector<Operator>& registry);

}  // namespace stridewise
