#include "ops/operator.h"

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

Parameter& Parameter::updated() {
  written = true;
  return *this;
}

Parameter& Parameter::paired_as(std::string name_of_both) {
  pair = std::move(name_of_both);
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
    // The first letters spare most calls of memcmp.
    if (parameter_name.starts_with(candidate.name[0]) && candidate.name == parameter_name) return i;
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

}  // namespace stridewise
