// Sine and cosine of any finite number.

// sin(r + quadrant pi / 2), for a whole `quadrant` and |r| <= pi / 4.
template <class V>
V sine_in_quadrant(V quadrant, V r) {
  const V z = r * r;
  V odd;
  V even;
  if constexpr (kSingle<V>) {
    odd = polynomial(z, -0.166666542, 0.00833213144, -0.000195108331);
    even = polynomial(z, 1, -0.5, 0.0416666457, -0.00138873059, 2.44311942e-5);
  } else {
    odd = polynomial(z, -0.16666666666666628, 0.0083333333333212842, -0.00019841269828869306,
                     2.7557313355769718e-6, -2.5050704005816749e-8, 1.5893582154671456e-10);
    even =
        polynomial(z, 1, -0.5, 0.041666666666666591, -0.0013888888888872596, 2.480158728849035e-5,
                   -2.755731405612061e-7, 2.087568182275933e-9, -1.1357445942497679e-11);
  }
  // The last place of the shifter is 4, so this is from -2 to 2.
  const V shifter = by_precision<V>(0x1.8p25, 0x1.8p54);
  const V turn = quadrant - ((quadrant + shifter) - shifter);
  const V y = select(equal(abs(turn), V(1)), even, fma(r * z, odd, r));
  return select(V(1) < abs(turn - V(0.5)), -y, y);
}

// The three parts of pi / 2.
template <class V>
Values<V, 3> quarter_turn() {
  return {V(1.5707963267948966), by_precision<V>(-4.371138828673793e-8, 6.123233995736766e-17),
          by_precision<V>(-1.7151245100058819e-15, -1.4973849048591698e-33)};
}

// The digits of 2 / pi after the point, in base 2^24 for f32 and 2^53 for f64.
template <class V>
constexpr auto digits_of_two_over_pi() {
  if constexpr (kSingle<V>) {
    return std::array<int64_t, 9>{0xA2F983, 0x6E4E44, 0x1529FC, 0x2757D1, 0xF534DD,
                                  0xC0DB62, 0x95993C, 0x439041, 0xFE5163};
  } else {
    return std::array<int64_t, 23>{
        0x145F306DC9C882, 0x14A7F09D5F47D4, 0x1A6EE06DB14ACC, 0x13C439041FE516, 0x757BD778AC36E,
        0x91B8E909374B8,  0x324977504E8C,   0x121CFE1DEB1CB1, 0x534E7DD1046BE,  0x14BAED1213A671,
        0x18135A2FBF209C, 0x191D639835339F, 0x93908BF177BF2,  0xA0EC7FE25FFF7,  0x102CC07F79788C,
        0xB5A0A6D1F6D36,  0xFD9E4F96136E9,  0x1D18FD9A797FA8, 0x16BA93DD63F5F2, 0x1F17B3D0739F78,
        0x14A525D4D7F6BF, 0xC47E357421580,  0x198237E3DB5D5F};
  }
}

// An angle in quarter turns, modulo 4: a whole number, and a fraction in two parts.
template <class V>
struct QuarterTurns {
  void add(V term) {
    const V part = fma(round(term * V(0.25)), V(-4), term);
    const V sum = high + part;
    const V taken = sum - high;
    const V lost = ((high - (sum - taken)) + (part - taken)) + low;
    const V fraction = sum - round(sum);
    whole = whole + round(sum);
    high = fraction + lost;
    low = lost - (high - fraction);
  }

  V whole;
  V high = V(0);
  V low = V(0);
};

// sin(x + quadrant pi / 2), by Payne and Hanek's reduction. The leading digits of 2 / pi add only
// whole turns to its product with a large x. The next five leave enough bits even for the numbers
// nearest to a multiple of pi / 2, which are 2^-30 away in f32 and 2^-62 in f64.
template <class V>
V sine_of_large(V x, V quadrant) {
  static constexpr auto kDigits = digits_of_two_over_pi<V>();
  constexpr double kBase = kSingle<V> ? 0x1p24 : 0x1p53;
  constexpr size_t kUsed = 5;
  V factor = x * V(1 / kBase);
  Values<V, kUsed> digits;
  for (size_t i = 0; i < kUsed; ++i) digits[i] = V(kDigits[i]);
  for (size_t first = 1; first + kUsed <= kDigits.size(); ++first) {
    // From here on, the last place of `factor` is at least 4.
    const auto skips = !(abs(factor) < V(2 * kBase));
    factor = select(skips, factor * V(1 / kBase), factor);
    for (size_t i = 0; i < kUsed; ++i) digits[i] = select(skips, V(kDigits[first + i]), digits[i]);
  }
  QuarterTurns<V> angle{quadrant};
  for (const V& digit : digits) {
    const V product = factor * digit;
    angle.add(product);
    angle.add(fma(factor, digit, -product));
    factor = factor * V(1 / kBase);
  }
  const Values<V, 3> unit = quarter_turn<V>();
  return sine_in_quadrant(angle.whole,
                          fma(angle.high, unit[0], fma(angle.low, unit[0], angle.high * unit[1])));
}

// sin(x + kQuadrant pi / 2), within 2 ulp.
template <int kQuadrant, class V>
V shifted_sine(V x) {
  const V shifter = by_precision<V>(0x1.8p23, 0x1.8p52);
  const V shifted = fma(x, V(0.6366197723675814), shifter);
  const V n = shifted - shifter;
  const Values<V, 3> unit = quarter_turn<V>();
  const V r = fma(n, -unit[2], fma(n, -unit[1], fma(n, -unit[0], x)));
  const V near = sine_in_quadrant(kQuadrant == 0 ? n : n + V(kQuadrant), r);
  // Up to here, rounding 2 / pi leaves r within the range of the polynomials.
  const auto large = by_precision<V>(0x1p17, 0x1p36) < abs(x);
  const auto reduce = [](auto angle, auto quadrant) { return sine_of_large(angle, quadrant); };
  return select_lazily(
      large, [&] { return out_of_line(reduce, x, V(kQuadrant)); }, near);
}

struct Sin {
  static constexpr FormulaInfo kInfo{.name = "sin", .operations = 30};
  template <class V>
  static V apply(V x) {
    // The reduction loses the sign of a zero.
    return select(equal(x, V(0)), x, shifted_sine<0>(x));
  }
};

struct Cos {
  static constexpr FormulaInfo kInfo{.name = "cos", .operations = 30};
  template <class V>
  static V apply(V x) {
    return shifted_sine<1>(x);
  }
};

using TrigonometryMap = FormulaList<Sin, Cos>;
