// How the gemm engine finds weights that are stored as small integers and their scales.
#pragma once

#include <array>
#include <cstdint>

#include "core/bindings.h"

namespace stridewise {

// A weight is its code times its scale, in f32.
enum class WeightFormat : uint8_t {
  // Signed bytes. The scales lie elsewhere, one for each row of weights.
  Int8,
  // GGUF's Q8_0. A block is a float16 scale, and a signed byte for each weight.
  Q8,
  // GGUF's Q4_0. After the scale, byte i holds code i in its low half and code i + 16 in its high
  // half, both plus 8.
  Q4,
};

inline constexpr int64_t kBlockWeights = 32;

constexpr const char* name_of(WeightFormat format) {
  return std::array{"int8", "q8_0", "q4_0"}[static_cast<int>(format)];
}
constexpr int64_t scale_bytes(WeightFormat format) { return format == WeightFormat::Int8 ? 0 : 2; }
constexpr int64_t block_bytes(WeightFormat format) {
  return scale_bytes(format) + (format == WeightFormat::Q4 ? kBlockWeights / 2 : kBlockWeights);
}

struct Quantization {
  WeightFormat format;
  View scales;  // for Int8: float32, with one axis
};

}  // namespace stridewise
