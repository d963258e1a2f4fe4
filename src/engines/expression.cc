#include "engines/expression.h"

#include <array>

namespace stridewise {
namespace {

constexpr std::array kNames = {
    "input",    "scalar",   "row_length", "constant",     "add",         "subtract",
    "multiply", "divide",   "negate",     "fma",          "abs",         "sqrt",
    "trunc",    "floor",    "round",      "copy_sign",    "exponent_of", "significand_of",
    "max",      "at_least", "at_most",    "power_of_two", "scale",       "less",
    "equal",    "and",      "or",         "not",          "select",      "select_lazily",
    "row_sum",  "row_max"};
static_assert(kNames.size() == static_cast<int>(Primitive::RowMax) + 1);

void print_list(std::ostream& stream, const Expression& expression, const std::vector<int>& list) {
  const char* separator = "";
  for (const int index : list) {
    const Node& node = expression.nodes[index];
    stream << separator;
    separator = ", ";
    if (!node.operands.empty()) {
      stream << 'v' << index;
    } else if (node.primitive == Primitive::RowLength) {
      stream << "row_length";
    } else if (node.primitive != Primitive::Constant) {
      stream << kNames[static_cast<int>(node.primitive)] << node.integer;
    } else if (is_float(node.type)) {
      stream << node.real;
    } else {
      stream << node.integer;
    }
  }
}

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Expression& expression) {
  const std::streamsize precision = stream.precision(9);
  for (size_t index = 0; index < expression.nodes.size(); ++index) {
    const Node& node = expression.nodes[index];
    if (node.operands.empty()) continue;
    stream << 'v' << index << " = " << kNames[static_cast<int>(node.primitive)] << '(';
    print_list(stream, expression, node.operands);
    stream << "); ";
  }
  stream << "return ";
  print_list(stream, expression, expression.results);
  stream.precision(precision);
  return stream;
}

}  // namespace stridewise
