#include "backends/gpu/row_printer.h"

#include <set>

#include "backends/gpu/printer.h"
#include "core/error.h"

namespace stridewise::gpu {
namespace {

bool is_fold(const Node& node) {
  return node.primitive == Primitive::RowSum || node.primitive == Primitive::RowMax;
}

// A node either varies along the row, and is computed in a loop over the thread's elements, or it
// does not, and is computed once.
class RowPrinter {
 public:
  RowPrinter(const Expression& expression, const std::vector<bool>& numbers)
      : expression_(expression), kept_in_(expression.nodes.size(), -1) {
    for (const Node& node : expression.nodes) {
      bool varies = node.primitive == Primitive::Input && !numbers[node.integer];
      for (const int operand : node.operands) varies = varies || varies_[operand];
      varies_.push_back(varies && !is_fold(node));
    }
  }

  void read_fold(int index, int number) {
    declare(index, text("item < p.items ? READ(fold", number, ", item * T_SIZE) : 0"));
  }

  void fold(int index) {
    const Node& node = expression_.nodes[index];
    const bool sums = node.primitive == Primitive::RowSum;
    const int term = node.operands[0];
    const std::string body = loop_body(term);
    append(source, "  T terms", index, "[TERMS];\n  UNROLL for (int i = 0; i < TERMS; ++i) terms",
           index, sums ? "[i] = 0;\n" : "[i] = -T_INFINITY;\n", "  EACH_ELEMENT {\n", body,
           "    if (IN_ROW) terms", index, "[r * RUN + i] = v", term, ";\n  }\n");
    declare(index, text("FOLD(terms", index, sums ? ", true)" : ", false)"));
    // An input is cheaper to hold in its stored dtype.
    if (!expression_.nodes[term].operands.empty()) kept_in_[term] = index;
  }

  void write() {
    const int result = expression_.results[0];
    const std::string body = loop_body(result);
    append(source, "  u32 output[ROUNDS][output_WORDS] = {{0}};\n  EACH_ELEMENT {\n", body,
           "    SET(output, output[r], i, IN_ROW ? v", result,
           " : 0);\n  }\n  STORE_LEAF(output);\n");
  }

  std::string source;

 private:
  void declare(int index, const std::string& value) {
    append(source, "  ", print_node(expression_, index, value));
    declared_.insert(index);
  }

  // Returns the statements for one element. What they need beforehand goes to `source`.
  std::string loop_body(int result) {
    std::string body;
    std::set<int> in_body;
    visit(result, body, in_body);
    return body;
  }

  void visit(int index, std::string& body, std::set<int>& in_body) {
    if (declared_.contains(index) || !in_body.insert(index).second) return;
    const Node& node = expression_.nodes[index];
    std::string value;
    if (kept_in_[index] >= 0) {
      value = text("terms", kept_in_[index], "[r * RUN + i]");
    } else if (node.primitive == Primitive::Input) {
      const std::string name = text("in", node.integer);
      value = varies_[index] ? text("VALUE(", name, ", ", name, "[r], i)") : "p." + name;
      if (varies_[index] && loaded_.insert(index).second)
        append(source, "  LOAD_LEAF(", name, ");\n");
    } else if (node.primitive == Primitive::Scalar) {
      value = text("p.scalar", node.integer);
    } else if (node.primitive == Primitive::RowLength) {
      value = "(T)length";
    } else {
      for (const int operand : node.operands) visit(operand, body, in_body);
    }
    if (!varies_[index]) return declare(index, value);
    append(body, "    ", print_node(expression_, index, value));
  }

  const Expression& expression_;
  std::vector<bool> varies_;
  std::vector<int> kept_in_;  // the fold whose terms are this node's values
  std::set<int> declared_;
  std::set<int> loaded_;
};

}  // namespace

std::vector<int> folds_of(const Expression& expression) {
  std::vector<int> folds;
  for (int index = 0; index < std::ssize(expression.nodes); ++index) {
    if (is_fold(expression.nodes[index])) folds.push_back(index);
  }
  return folds;
}

std::string print_row_formula(const Expression& expression, const std::vector<bool>& numbers,
                              std::optional<int> phase) {
  RowPrinter printer(expression, numbers);
  const std::vector<int> folds = folds_of(expression);
  for (int number = 0; number < std::ssize(folds); ++number) {
    if (phase > number) {
      printer.read_fold(folds[number], number);
      continue;
    }
    printer.fold(folds[number]);
    if (!phase) continue;
    return text(printer.source, "  if (leaf_in_block == 0 && item < p.items) {\n",
                "    WRITE(partial, (piece * p.items + item) * T_SIZE, v", folds[number],
                ");\n  }\n");
  }
  printer.write();
  return printer.source;
}

}  // namespace stridewise::gpu
