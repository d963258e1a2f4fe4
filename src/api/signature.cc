#include "api/signature.h"

#include <cmath>

#include "api/call.h"

namespace stridewise {
namespace {

std::string annotation(const Parameter& parameter) {
  // In the order of Role.
  constexpr const char* kTypes[] = {
      "TensorLike", "TensorLike | float",  "TensorLike", "float", "int",
      "int",        "int | Sequence[int]", "bool",       "",      "DTypeLike"};
  std::string type = kTypes[static_cast<int>(parameter.role)];
  if (!parameter.choices.empty()) {
    std::string names;
    for (const std::string& choice : parameter.choices) {
      names += text(names.empty() ? "\"" : ", \"", choice, "\"");
    }
    if (parameter.flag_choices) type = "bool";
    type += text(type.empty() ? "" : " | ", "Literal[", names, "]");
  }
  return parameter.required || parameter.fallback ? type : type + " | None";
}

std::string default_value(const Parameter& parameter) {
  if (!parameter.fallback) return "None";
  const Number& value = *parameter.fallback;
  if (parameter.role == Role::Flag || parameter.flag_choices) {
    return value.integer != 0 ? "True" : "False";
  }
  if (parameter.role == Role::Choice) return text('"', parameter.choices[value.integer], '"');
  const bool whole_real = value.kind == Number::Kind::Real && value.real == std::floor(value.real);
  return text(value.real, whole_real ? ".0" : "");
}

}  // namespace

std::string python_parameters(const Operator& op, bool annotated) {
  std::string list;
  const auto add = [&](const std::string& name, const std::string& type, const std::string& value) {
    list += (list.empty() ? "" : ", ") + name + (annotated && !type.empty() ? ": " + type : "");
    if (!value.empty()) list += (annotated ? " = " : "=") + value;
  };
  bool keywords = false;
  const auto start_keywords = [&] {
    if (keywords) return;
    if (op.inplace_keyword) add("inplace", "bool", "False");
    add("*", "", "");
    keywords = true;
  };
  bool has_out = false;
  bool aliased = false;
  for (size_t slot = 0; slot < op.parameters.size(); ++slot) {
    const Parameter& parameter = op.parameters[slot];
    if (parameter.role == Role::Output) {
      has_out = parameter.name == "out" && slot + 1 == op.parameters.size();
      if (!has_out) break;
    }
    if (parameter.keyword_only) start_keywords();
    if (!parameter.pair.empty()) {
      add(parameter.pair, "tuple[float, float]",
          text("(", default_value(parameter), ", ", default_value(op.parameters[++slot]), ")"));
      continue;
    }
    // A stub lets either of two names be left out, and Python then wants defaults on the rest.
    aliased |= annotated && !parameter.alias.empty();
    const bool needed = parameter.required && !aliased;
    add(parameter.name, annotation(parameter),
        needed               ? ""
        : parameter.required ? "..."
                             : default_value(parameter));
  }
  if (!has_out) {
    start_keywords();
    add("out", "TensorLike | tuple[TensorLike, ...] | None", "None");
  }
  if (!annotated) return list;
  start_keywords();
  for (const Parameter& parameter : op.parameters) {
    if (!parameter.alias.empty()) add(parameter.alias, annotation(parameter), "...");
  }
  add(std::string(kBatchInvariant), "bool | None", "None");
  return list;
}

}  // namespace stridewise
