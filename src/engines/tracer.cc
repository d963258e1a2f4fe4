#include "engines/tracer.h"

#include <algorithm>
#include <bit>
#include <map>

namespace stridewise::tracer {
namespace {

// Constants compare by their bits: 0 and -0 differ.
bool same(const Node& a, const Node& b) {
  return a.primitive == b.primitive && a.type == b.type && a.operands == b.operands &&
         a.integer == b.integer &&
         std::bit_cast<uint64_t>(a.real) == std::bit_cast<uint64_t>(b.real);
}

int append(const Term& term, std::vector<Node>& nodes, std::map<const Term*, int>& seen) {
  if (const auto found = seen.find(&term); found != seen.end()) return found->second;
  Node node = term.node;
  for (const TermPointer& operand : term.operands) {
    node.operands.push_back(append(*operand, nodes, seen));
  }
  const auto twin =
      std::find_if(nodes.begin(), nodes.end(), [&](const Node& old) { return same(old, node); });
  const int index = static_cast<int>(twin - nodes.begin());
  if (twin == nodes.end()) nodes.push_back(std::move(node));
  return seen[&term] = index;
}

}  // namespace

TermPointer make_term(Primitive primitive, DType type, std::vector<TermPointer> operands) {
  return std::make_shared<Term>(Term{{primitive, type, {}, 0, 0}, std::move(operands)});
}

TermPointer make_leaf(Primitive primitive, DType type, double real, int64_t integer) {
  return std::make_shared<Term>(Term{{primitive, type, {}, real, integer}, {}});
}

Expression linearise(const std::vector<TermPointer>& results) {
  Expression expression;
  std::map<const Term*, int> seen;
  for (const TermPointer& result : results) {
    expression.results.push_back(append(*result, expression.nodes, seen));
  }
  return expression;
}

}  // namespace stridewise::tracer
