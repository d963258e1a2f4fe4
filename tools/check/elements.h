// The element types of test files, and their values as numbers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

#include "stridewise/plan.hpp"

namespace stridewise::check {

struct ElementType {
  const char* name;
  DLDataType dtype;
  int64_t gguf_code;      // negative where the container has none
  int overflow_exponent;  // of a float: 2 to this power is the first that it cannot hold

  int64_t size_bytes() const { return dtype.bits / 8; }
  bool is_float() const { return overflow_exponent != 0; }
  // A bool gives its byte, so that one other than 0 and 1 is a wrong answer.
  long double load(const std::byte* element) const;
};

// Null if there is none.
const ElementType* type_with_code(uint32_t gguf_code);
const ElementType* type_named(std::string_view name);

// Packed row-major.
struct Array {
  const ElementType* type = nullptr;
  sw::Integers shape;
  std::vector<std::byte> bytes;

  int64_t size() const { return std::ssize(bytes) / type->size_bytes(); }
  const std::byte* element(int64_t index) const { return &bytes[index * type->size_bytes()]; }
  long double operator[](int64_t index) const { return type->load(element(index)); }
};

}  // namespace stridewise::check
