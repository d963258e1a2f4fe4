// The 16-bit floats, converted from their definitions and sharing no code with the library.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace stand_in {

inline float widen_half(uint16_t bits, bool bfloat16) {
  if (bfloat16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const uint32_t magnitude = bits & 0x7fffU;
  // Moved into a float, the bits give the value over 2^(127 - 15), subnormal or not.
  const float value = magnitude >= 0x7c00 ? std::bit_cast<float>(magnitude << 13 | 0x7f800000)
                                          : std::bit_cast<float>(magnitude << 13) * 0x1p112F;
  return bits >> 15 != 0 ? -value : value;
}

// Rounds once, to nearest even.
inline uint16_t narrow_to_half(double value, bool bfloat16) {
  const int fraction_bits = bfloat16 ? 7 : 10;
  const int least_exponent = bfloat16 ? -126 : -14;
  const int infinity = 0x7fff >> fraction_bits << fraction_bits;
  if (std::isnan(value)) return 0x7fff;
  const int sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isinf(value)) return sign | infinity;
  const int exponent = std::max(std::ilogb(value), least_exponent);
  const auto units =
      static_cast<int>(std::nearbyint(std::scalbn(std::fabs(value), fraction_bits - exponent)));
  // The leading bit in `units`, and any carry out of it, add to the exponent.
  return sign | std::min(((exponent - least_exponent) << fraction_bits) + units, infinity);
}

}  // namespace stand_in
