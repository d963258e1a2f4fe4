// Prints what follows from the operator registry: the typed C++ functions, the Python stubs or the
// reference page.

#include <cctype>
#include <fstream>
#include <iostream>

#include "api/signature.h"
#include "core/error.h"
#include "reference_page.h"
#include "wrapping.h"

namespace stridewise {
namespace {

std::string camel_case(const std::string& name) {
  std::string result;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name[i] == '_') continue;
    result += i == 0 || name[i - 1] == '_' ? static_cast<char>(std::toupper(name[i])) : name[i];
  }
  return result;
}

const char* cpp_type(const Parameter& parameter) {
  if (parameter.role == Role::Integers && !parameter.choices.empty()) return "IntegersOrName";
  // In the order of Role.
  constexpr const char* kTypes[] = {"TensorView",  "Operand",    "TensorView", "Number",
                                    "int64_t",     "int64_t",    "Integers",   "bool",
                                    "std::string", "std::string"};
  return kTypes[static_cast<int>(parameter.role)];
}

void write_cpp(std::ostream& stream) {
  stream
      << "// A typed function for each operator, generated from the registry. Outputs come first,\n"
         "// and optional arguments are members of the operator's options.\n"
         "#pragma once\n\n#include \"stridewise/plan.hpp\"\n\nnamespace sw {\n";
  for (const Operator& op : operators()) {
    const std::string options = camel_case(op.name) + "Options";
    std::string outputs;
    std::string inputs;
    std::string arguments;
    stream << "\nstruct " << options << " {\n";
    for (const Parameter& parameter : op.parameters) {
      const std::string& name = parameter.name;
      const bool is_option = !parameter.required && parameter.role != Role::Output;
      arguments += text("        {\"", name, "\", ", is_option ? "options." : "", name, "},\n");
      if (is_option) {
        stream << "  std::optional<" << cpp_type(parameter) << "> " << name << " = {};\n";
      } else {
        (parameter.role == Role::Output ? outputs : inputs) +=
            std::string("const ") + cpp_type(parameter) + "& " + name + ", ";
      }
    }
    stream << "  std::optional<bool> batch_invariant = {};\n  void* stream = nullptr;\n};\n\n"
           << wrapped(op.doc, "// ") << "inline void " << op.name << "(" << outputs << inputs
           << "const " << options << "& options = {}) {\n  call(\"" << op.name << "\",\n       {\n"
           << arguments << "        {\"batch_invariant\", options.batch_invariant},\n"
           << "       },\n       options.stream);\n}\n";
  }
  stream << "\n}  // namespace sw\n";
}

void write_stubs(std::ostream& stream) {
  stream << "# Generated from the operator registry.\n"
            "from collections.abc import Sequence\nfrom typing import Any, Literal\n\n"
            "from stridewise._types import DTypeLike, TensorLike\n\n__all__ = [\n";
  for (const Operator& op : operators()) {
    if (op.python_signature.empty()) stream << "    \"" << op.name << "\",\n";
  }
  stream << "]\n";
  for (const Operator& op : operators()) {
    stream << "\ndef " << op.name << "(" << python_parameters(op, true) << ") -> Any:\n    \"\"\"\n"
           << wrapped(op.doc, "    ") << "    \"\"\"\n";
  }
}

}  // namespace
}  // namespace stridewise

int main(int count, char** arguments) {
  const std::string form = count == 3 ? arguments[1] : "";
  const auto write = form == "cpp"         ? stridewise::write_cpp
                     : form == "stubs"     ? stridewise::write_stubs
                     : form == "reference" ? stridewise::write_reference
                                           : nullptr;
  if (write == nullptr) {
    std::cerr << "usage: write_interfaces cpp|stubs|reference FILE\n";
    return 2;
  }
  std::ofstream file(arguments[2]);
  try {
    write(file);
  } catch (const std::exception& error) {
    std::cerr << "write_interfaces: " << error.what() << "\n";
    return 1;
  }
  if (file.flush()) return 0;
  std::cerr << "write_interfaces: could not write " << arguments[2] << "\n";
  return 1;
}
