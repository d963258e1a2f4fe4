// Element types.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <ostream>
#include <string_view>
#include <type_traits>

namespace stridewise {

enum class DType : uint8_t { Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64 };

inline constexpr int kDTypeCount = 13;
inline constexpr std::array<const char*, kDTypeCount> kDTypeNames = {
    "bool",   "int8",   "int16",   "int32",    "int64",   "uint8",  "uint16",
    "uint32", "uint64", "float16", "bfloat16", "float32", "float64"};
inline constexpr std::array<uint8_t, kDTypeCount> kDTypeSizes = {1, 1, 2, 4, 8, 1, 2,
                                                                 4, 8, 2, 2, 4, 8};

constexpr const char* name_of(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }
constexpr int64_t size_of(DType dtype) { return kDTypeSizes[static_cast<int>(dtype)]; }
constexpr bool is_float(DType dtype) { return dtype >= DType::F16; }
constexpr bool is_half(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr bool is_integer(DType dtype) { return dtype != DType::Bool && !is_float(dtype); }

// The type in which values of `dtype` are computed. It holds each of them exactly.
constexpr DType compute_type(DType dtype) {
  if (dtype == DType::F64 || dtype == DType::U64) return dtype;
  if (is_float(dtype)) return DType::F32;
  return dtype == DType::I64 || dtype == DType::U32 ? DType::I64 : DType::I32;
}

// The narrowest type that gives the right bits for arithmetic that wraps.
constexpr DType wrapping_type(DType dtype) {
  if (is_float(dtype)) return compute_type(dtype);
  const int64_t size = size_of(dtype);
  return size == 1 ? DType::U8 : size == 2 ? DType::U16 : size == 4 ? DType::I32 : DType::I64;
}

// The dtype of a C++ number type.
template <class T>
inline constexpr DType kDTypeOf =
    std::is_floating_point_v<T>
        ? (sizeof(T) == 4 ? DType::F32 : DType::F64)
        : static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::I8 : DType::U8) +
                             std::countr_zero(sizeof(T)));

// Calls `body` with a zero of the C++ type of `compute`, which is no bool, half or uint32.
template <class Body>
void with_compute_type(DType compute, const Body& body) {
  const auto among = [&](auto... zeros) {
    ((compute == kDTypeOf<decltype(zeros)> ? body(zeros) : void()), ...);
  };
  among(float{}, double{}, int32_t{}, int64_t{}, uint64_t{}, int8_t{}, uint8_t{}, int16_t{},
        uint16_t{});
}

// Whether every value of `from` is also a value of `to`.
bool converts_exactly(DType from, DType to);

DType dtype_named(std::string_view name);

inline std::ostream& operator<<(std::ostream& stream, DType dtype) {
  return stream << name_of(dtype);
}

}  // namespace stridewise
