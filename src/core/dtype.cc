#include "core/dtype.h"

#include "core/error.h"

namespace stridewise {

bool converts_exactly(DType from, DType to) {
  // Significant binary digits, in the order of DType.
  constexpr std::array<int, kDTypeCount> kDigits = {1, 7, 15, 31, 63, 8, 16, 32, 64, 11, 8, 24, 53};
  const auto is_signed = [](DType dtype) {
    return is_float(dtype) || (dtype >= DType::I8 && dtype <= DType::I64);
  };
  if (from == to) return true;
  if (is_float(from)) return is_float(to) && size_of(to) > size_of(from);
  return (is_signed(to) || !is_signed(from)) &&
         kDigits[static_cast<int>(to)] >= kDigits[static_cast<int>(from)];
}

DType dtype_named(std::string_view name) {
  std::string names;
  for (int i = 0; i < kDTypeCount; ++i) {
    if (name == kDTypeNames[i]) return static_cast<DType>(i);
  }
  for (const char* known : kDTypeNames) names += text(names.empty() ? "" : ", ", known);
  fail(ErrorKind::Type, "expected a dtype (", names, "), got '", name, "'");
}

}  // namespace stridewise
