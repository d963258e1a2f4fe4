// Powers.

// n ln 2 + log(1 + f) as the sum of two numbers, with 10 bits beyond the precision of one: an error
// in a logarithm is a relative error in the power, times up to 745. As in log_reduced, the series
// is 2s + 2/3 s^3 + ...; here its first two terms keep their rounding errors.
template <class V>
Values<V, 2> precise_log(V n, V f) {
  const V sum = V(2) + f;
  const V inverse = V(1) / sum;
  const V s = f * inverse;
  const V s_low = fma(s, (sum - V(2)) - f, fma(-s, sum, f)) * inverse;
  const V z = s * s;
  const V cube = s * z;
  const V cube_low = fma(s, fma(s, s, -z), fma(s, z, -cube));
  const V two_thirds(2.0 / 3);
  V rest;
  if constexpr (kSingle<V>) {
    rest = polynomial(z, -1.98682149e-8, 0.400001522, 0.28547132, 0.234186098);
  } else {
    rest = polynomial(z, 3.7007434154171883e-17, 0.39999999999999978, 0.28571428571445103,
                      0.22222222217538778, 0.18181818870020463, 0.1538455689159828,
                      0.13336316610490227, 0.11674835182872378, 0.11988872460481652);
  }
  const V head = fma(cube, two_thirds, s + s);
  const V head_low = fma(cube, two_thirds, (s + s) - head);
  // The derivative of the series is 2 / (1 - z).
  const V corrections = fma(s_low, polynomial(z, 2, 2, 2), fma(cube_low, two_thirds, head_low));
  const V whole = n * V(kLn2Head);
  const V high = whole + head;
  const V low = fma(cube, rest, fma(n, V(kLn2Tail), (head - (high - whole)) + corrections));
  const V total = high + low;
  return {total, low - (total - high)};
}

// As C's pow, within 2 ulp.
template <class V>
V real_power(V x, V y) {
  const LogArgument<V> argument(x);
  const auto [high, low] = precise_log(argument.exponent, argument.fraction);
  const auto ordinary = abs(argument.exponent) < infinity<V>();
  const V t = y * select(ordinary, high, argument.exponent);
  const V t_low = select(abs(t) < exp_reach<V>(), fma(y, low, fma(y, high, -t)), V(0));
  const V magnitude = exp(t, t_low);

  const V half = y * V(0.5);
  const auto whole = equal(floor(y), y);
  const V result = select(whole & (floor(half) < half), copy_sign(magnitude, x), magnitude);
  const auto complex = ordinary & (x < V(0)) & !whole;
  const auto one =
      equal(y, V(0)) | equal(x, V(1)) | (equal(x, V(-1)) & equal(abs(y), infinity<V>()));
  return select(one, V(1), select(complex, not_a_number<V>(), result));
}

// The result of the function after the label that equals `number`, or else of the last one.
template <class V>
V by_case(const V& /*number*/, const auto& otherwise) {
  return otherwise();
}
template <class V>
V by_case(const V& number, double label, const auto& function, const auto&... rest) {
  return select_uniformly(equal(number, V(label)), function,
                          [&] { return by_case(number, rest...); });
}

// `common` is the exponent if that is a number. As in PyTorch, the usual ones then take products,
// roots and quotients. They are told apart here, so that one plan serves every number.
struct Pow {
  static constexpr FormulaInfo kInfo{.name = "pow", .operations = 80};
  // A value for `common` that takes none of those paths.
  static constexpr double kUncommon = 7;

  template <class V>
  static V apply(V x, V y, V common) {
    const auto inverse = [&] { return V(1) / x; };
    // clang-format off
    return by_case(common,
                   2, [&] { return x * x; },
                   3, [&] { return x * x * x; },
                   0.5, [&] { return sqrt(x); },
                   -0.5, [&] { return V(1) / sqrt(x); },
                   -1, inverse,
                   -2, [&] { return inverse() * inverse(); },
                   1, [&] { return x; },
                   0, [] { return V(1); },
                   [&] { return real_power(x, y); });
    // clang-format on
  }
};

// x to the power of the lowest kBits bits of y. The vocabulary has no shifts, so the bits pass
// through the highest place by doubling.
template <int kBits, class V>
V power_by_squaring(V x, V y) {
  using T = typename V::Lane;
  const auto leads_with_one = [](V bits) {
    return std::is_signed_v<T> ? bits < V(0) : V(std::numeric_limits<T>::max() / 2) < bits;
  };
  V bits = y * V(uint64_t{1} << (8 * sizeof(T) - kBits));
  V result = select(leads_with_one(bits), x, V(1));
  for (int i = 1; i < kBits; ++i) {
    bits = bits + bits;
    result = result * result * select(leads_with_one(bits), x, V(1));
  }
  return result;
}

// It wraps. A negative exponent gives the exact result rounded toward zero, and 0 for a base of 0.
struct IntegerPow {
  static constexpr FormulaInfo kInfo{
      .name = "integer_pow", .domain = Domain::Integers, .operations = 40};
  template <class V>
  static V apply(V x, V y) {
    const auto all_bits = [](auto base, auto exponent) {
      return power_by_squaring<8 * sizeof(typename V::Lane)>(base, exponent);
    };
    const auto above_three = [&] {
      return select_lazily(
          V(63) < y, [&] { return out_of_line(all_bits, x, y); }, power_by_squaring<6>(x, y));
    };
    const V power = select_lazily(V(3) < y, above_three, power_by_squaring<2>(x, y));
    return select((y < V(0)) & !equal(abs(x), V(1)), V(0), power);
  }
};

using PowersMap = FormulaList<Pow, IntegerPow>;
