#include "ops/operator.h"

#include <algorithm>

#include "core/error.h"

namespace stridewise {

Parameter& Parameter::optional() {
  required = false;
  return *this;
}

Parameter& Parameter::by_default(int value) {
  fallback = Number::of_integer(value);
  return optional();
}

Parameter& Parameter::by_default(double value) {
  fallback = Number::of_real(value);
  return optional();
}

Parameter& Parameter::keyword() {
  keyword_only = true;
  return *this;
}

Parameter& Parameter::overwritable() {
  in_place = true;
  return *this;
}

Parameter& Parameter::also_named(std::string other) {
  alias = std::move(other);
  return *this;
}

Parameter& Parameter::one_of(std::vector<std::string> names, bool or_flag) {
  choices = std::move(names);
  flag_choices = or_flag;
  return *this;
}

int Operator::find_slot(std::string_view parameter_name) const {
  for (int i = 0; i < std::ssize(parameters); ++i) {
    const Parameter& candidate = parameters[i];
    if (candidate.name == parameter_name) return i;
    if (!candidate.alias.empty() && candidate.alias == parameter_name) return i;
  }
  return -1;
}

int Operator::slot(std::string_view parameter_name) const {
  const int found = find_slot(parameter_name);
  if (found >= 0) return found;
  std::string names;
  for (const Parameter& known : parameters) names += text(names.empty() ? "" : ", ", known.name);
  fail(ErrorKind::Type, "expected an argument among ", names, ", got '", parameter_name, "'");
}

const std::vector<Operator>& operators() {
  // Never destroyed: other threads may still be calling while the process exits.
  static const std::vector<Operator>* const kRegistry = [] {
    auto* registry = new std::vector<Operator>;
    for (const auto declare : {declare_attention, declare_elementwise, declare_indexing,
                               declare_products, declare_reductions, declare_rows}) {
      declare(*registry);
    }
    std::sort(registry->begin(), registry->end(),
              [](const Operator& a, const Operator& b) { return a.name < b.name; });
    return registry;
  }();
  return *kRegistry;
}

const Operator& operator_named(std::string_view name) {
  const std::vector<Operator>& all = operators();
  const auto found =
      std::lower_bound(all.begin(), all.end(), name,
                       [](const Operator& op, std::string_view key) { return op.name < key; });
  if (found == all.end() || found->name != name) {
    fail(ErrorKind::Value, "there is no operator named '", name, "'");
  }
  return *found;
}

}  // namespace stridewise
