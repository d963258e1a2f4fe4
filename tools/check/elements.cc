#include "check/elements.h"

#include <bit>
#include <cmath>
#include <cstring>

namespace stridewise::check {
namespace {

// InfiniCore's files use code 15 for bool; in other GGUF files it is a quantised format.
constexpr ElementType kTypes[] = {
    {"float32", sw::kDTypeOf<float>, 0, 128},    {"float16", sw::kFloat16, 1, 16},
    {"float64", sw::kDTypeOf<double>, 28, 1024}, {"bfloat16", sw::kBFloat16, 30, 128},
    {"int8", sw::kDTypeOf<int8_t>, 24, 0},       {"int16", sw::kDTypeOf<int16_t>, 25, 0},
    {"int32", sw::kDTypeOf<int32_t>, 26, 0},     {"int64", sw::kDTypeOf<int64_t>, 27, 0},
    {"uint8", sw::kDTypeOf<uint8_t>, -1, 0},     {"uint16", sw::kDTypeOf<uint16_t>, -1, 0},
    {"uint32", sw::kDTypeOf<uint32_t>, -1, 0},   {"uint64", sw::kDTypeOf<uint64_t>, -1, 0},
    {"bool", sw::kDTypeOf<bool>, 15, 0}};

// Not the library's conversion: a fault there must not hide itself.
double from_float16(uint64_t bits) {
  const int exponent = static_cast<int>(bits >> 10 & 31);
  const double fraction = static_cast<double>(bits & 1023);
  const double size = exponent == 0   ? std::ldexp(fraction, -24)
                      : exponent < 31 ? std::ldexp(1024 + fraction, exponent - 25)
                      : fraction == 0 ? INFINITY
                                      : NAN;
  return bits >> 15 != 0 ? -size : size;
}

}  // namespace

long double ElementType::load(const std::byte* element) const {
  static_assert(std::endian::native == std::endian::little);
  uint64_t bits = 0;
  std::memcpy(&bits, element, size_bytes());
  const int spare = 64 - dtype.bits;
  if (dtype.code == kDLInt) return static_cast<int64_t>(bits << spare) >> spare;
  if (!is_float()) return bits;
  if (dtype.bits == 64) return std::bit_cast<double>(bits);
  if (dtype.code == kDLFloat && dtype.bits == 16) return from_float16(bits);
  return std::bit_cast<float>(static_cast<uint32_t>(bits << (32 - dtype.bits)));
}

const ElementType* type_with_code(uint32_t gguf_code) {
  for (const ElementType& type : kTypes) {
    if (type.gguf_code == gguf_code) return &type;
  }
  return nullptr;
}

const ElementType* type_named(std::string_view name) {
  for (const ElementType& type : kTypes) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

}  // namespace stridewise::check
