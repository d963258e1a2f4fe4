#include "backends/cpu/gemm_quantized.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace stridewise::cpu {
namespace {

const std::byte* every_float16(InstructionSet set) {
  static const std::vector<float> kValues = [set] {
    std::vector<uint16_t> bits(1 << 16);
    std::iota(bits.begin(), bits.end(), 0);
    std::vector<float> values(bits.size());
    move_tile(move_kernels(set), dense_tile(values.data(), DType::F32, 0),
              dense_tile(bits.data(), DType::F16, 0), 1, std::ssize(bits));
    return values;
  }();
  return reinterpret_cast<const std::byte*>(kValues.data());
}

}  // namespace

void QuantizedRows::multiply(const ConstTile& left, const Tile& sums, int64_t rows, int64_t columns,
                             int64_t depth, bool accumulate) const {
  // With several groups of rows, the weights are reused while they are in the cache.
  const int64_t step = rows <= kDecodingRows ? columns : 32;
  for (int64_t column = 0; column < columns; column += step) {
    const QuantizedRows weights = at(column, 0);
    for (int64_t row = 0; row < rows; row += kDecodingRows) {
      kernels->dot[std::min<int64_t>(kDecodingRows, rows - row) - 1](
          {left.at(row, 0).data, left.row_stride_bytes, weights.data, stride_bytes,
           sums.at(row, column).data, sums.row_stride_bytes, std::min(step, columns - column),
           depth, accumulate},
          weights.scales);
    }
  }
}

QuantizedOperand::QuantizedOperand(const View& weights, const Quantization& quantization,
                                   InstructionSet set)
    : rows_{&quantized_kernels(set, quantization.format), quantization.format, nullptr,
            weights.strides_bytes[-1]},
      weights_(weights.place),
      scales_(quantization.scales.place) {
  rows_.scales = format() == WeightFormat::Int8
                     ? Scales{nullptr, quantization.scales.strides_bytes[0]}
                     : Scales{every_float16(set), 0};
}

QuantizedRows QuantizedOperand::rows(const Frame& frame) const {
  QuantizedRows rows = rows_;
  rows.data = frame.read(weights_);
  if (format() == WeightFormat::Int8) rows.scales.data = frame.read(scales_);
  return rows;
}

}  // namespace stridewise::cpu
