// A formula as data: a typed graph over the vocabulary, for code generators and fusion.
#pragma once

#include <cstdint>
#include <ostream>
#include <vector>

#include "core/dtype.h"

namespace stridewise {

// The closed vocabulary. docs/adding-an-operator.md gives the meaning of each.
enum class Primitive : uint8_t {
  Input,
  Scalar,
  RowLength,
  Constant,
  Add,
  Subtract,
  Multiply,
  Divide,
  Negate,
  Fma,
  Abs,
  Sqrt,
  Trunc,
  Floor,
  Round,
  CopySign,
  ExponentOf,
  SignificandOf,
  Max,
  AtLeast,
  AtMost,
  PowerOfTwo,
  Scale,
  Less,
  Equal,
  And,
  Or,
  Not,
  Select,
  SelectLazily,
  RowSum,
  RowMax,
};

struct Node {
  Primitive primitive = Primitive::Constant;
  DType type = DType::F32;    // a compute type, or Bool for a condition
  std::vector<int> operands;  // earlier nodes
  double real = 0;            // a floating-point constant
  int64_t integer = 0;        // an integer constant, or the number of an input or scalar
};

struct Expression {
  std::vector<Node> nodes;
  std::vector<int> results;
};

// One assignment after another, as "v2 = add(v0, v1); return v2".
std::ostream& operator<<(std::ostream& stream, const Expression& expression);

}  // namespace stridewise
