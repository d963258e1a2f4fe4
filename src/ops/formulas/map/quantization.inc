// Quantisation. Codes are whole numbers in the compute type, which an integer output takes as they
// are.

template <class V>
V saturated(V code, V least, V most) {
  return select(is_nan(code), V(0), at_most(at_least(code, least), most));
}

struct Quantize {
  static constexpr FormulaInfo kInfo{"quantize"};
  template <class V>
  static V apply(V x, V scale, V zero_point, V least, V most) {
    return saturated(round(x / scale + zero_point), least, most);
  }
};

// `mode` counts through: to nearest even, down, up, toward zero.
struct AscendQuant {
  static constexpr FormulaInfo kInfo{"ascend_quant"};
  template <class V>
  static V apply(V x, V scale, V again, V offset, V mode, V most) {
    const V y = x * (scale * again) + offset;
    const V code = select(mode < V(2), select(mode < V(1), round(y), floor(y)),
                          select(mode < V(3), -floor(-y), trunc(y)));
    return saturated(code, -most - V(1), most);
  }
};

struct Dequantize {
  static constexpr FormulaInfo kInfo{"dequantize"};
  template <class V>
  static V apply(V code, V scale, V zero_point) {
    return (code - zero_point) * scale;
  }
};

// Negative codes are in two's complement.
struct JoinNibbles {
  static constexpr FormulaInfo kInfo{"join_nibbles"};
  template <class V>
  static V apply(V low, V high) {
    const auto nibble = [](V code) { return select(code < V(0), code + V(16), code); };
    return nibble(low) + V(16) * nibble(high);
  }
};

// The low and the high half of an unsigned byte.
template <class V>
Values<V, 2> nibbles_of(V byte) {
  const V high = floor(byte * V(0.0625));
  return {byte - V(16) * high, high};
}

// A nibble above `most` stands for a negative code.
struct SplitNibbles {
  static constexpr FormulaInfo kInfo{"split_nibbles"};
  template <class V>
  static Values<V, 2> apply(V byte, V most) {
    const auto code = [&](V nibble) { return select(most < nibble, nibble - V(16), nibble); };
    const Values<V, 2> nibbles = nibbles_of(byte);
    return {code(nibbles[0]), code(nibbles[1])};
  }
};

// --- GGUF's blocks. Every rounding is part of the format: codes come from a product with the
// reciprocal of the scale, before that is narrowed. A product that is not finite gives the code 0.

// The scale that gives `peak` the code `extreme`, and its reciprocal. Only a negative extreme,
// which has no positive counterpart, follows the peak's sign.
struct BlockScale {
  static constexpr FormulaInfo kInfo{"block_scale"};
  template <class V>
  static Values<V, 2> apply(V peak, V extreme) {
    const V scale = select(extreme < V(0), peak, abs(peak)) / extreme;
    return {scale, select(equal(scale, V(0)), V(0), V(1) / scale)};
  }
};

// Ties round away from zero.
struct EncodeQ8 {
  static constexpr FormulaInfo kInfo{"encode_q8"};
  template <class V>
  static V apply(V x, V reciprocal) {
    const V y = x * reciprocal;
    const V whole = trunc(y);
    const V code = whole + trunc(V(2) * (y - whole));
    return select(is_nan(code), V(0), code);
  }
};

struct EncodeQ4 {
  static constexpr FormulaInfo kInfo{"encode_q4"};
  template <class V>
  static V apply(V low, V high, V reciprocal) {
    const auto nibble = [&](V x) {
      const V code = trunc(x * reciprocal + V(8.5));
      return select(abs(code) < V(17), at_most(code, V(15)), V(0));
    };
    return nibble(low) + V(16) * nibble(high);
  }
};

struct DecodeQ4 {
  static constexpr FormulaInfo kInfo{"decode_q4"};
  template <class V>
  static Values<V, 2> apply(V byte, V scale) {
    const Values<V, 2> nibbles = nibbles_of(byte);
    return {(nibbles[0] - V(8)) * scale, (nibbles[1] - V(8)) * scale};
  }
};

using QuantizationMap = FormulaList<Quantize, AscendQuant, Dequantize, JoinNibbles, SplitNibbles,
                                    BlockScale, EncodeQ8, EncodeQ4, DecodeQ4>;
