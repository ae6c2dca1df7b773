// Elementary functions on vectors. Included once for each instruction set, by kernels.h.
//
// Each reduces its argument and sums a Taylor series. Lanes outside the range of the reduction (huge,
// infinite, NaN) are redone one by one with the scalar library, so no lane's result depends on its
// neighbours.

template <class T>
struct Math {
  static constexpr bool kDouble = sizeof(T) == 8;
  static constexpr int kLanes = kVectorBytes / sizeof(T);
  static constexpr int kMantissa = kDouble ? 52 : 23, kBias = kDouble ? 1023 : 127;
  using Integer = std::conditional_t<kDouble, int64_t, int32_t>;
  typedef T V __attribute__((vector_size(kVectorBytes), may_alias));
  typedef Integer I __attribute__((vector_size(kVectorBytes)));
  typedef std::make_unsigned_t<Integer> U __attribute__((vector_size(kVectorBytes)));

  // Adding this rounds to an integer, which the low bits of the sum then hold.
  static constexpr T kRounder = T(Integer(3) << (kMantissa - 1));
  // ln 2 as a short head, whose multiples are exact, and a tail.
  static constexpr T kLn2Head = kDouble ? 0x1.62e42feep-1 : 0x1.62ep-1;
  static constexpr T kLn2Tail = kDouble ? 0x1.a39ef35793c76p-33 : 0x1.0bfbe8e7bcd5ep-15;
  static constexpr T kExpLimit = kDouble ? 708 : 87;

  static V all(T x) { return x - V{}; }
  static I sign_bit(V x) { return (I)x & (I)all(T(-0.0)); }
  static V abs(V x) { return (V)((I)x ^ sign_bit(x)); }
  static V copysign(V x, V sign) { return (V)((I)abs(x) | sign_bit(sign)); }

  static V narrow(V x) {
    typedef float Floats __attribute__((vector_size(kLanes * sizeof(float))));
    // Without `volatile`, GCC 12 turns a conversion to float and back into nothing.
    const volatile Floats rounded = __builtin_convertvector(x, Floats);
    return __builtin_convertvector(Floats(rounded), V);
  }

#if SOLVER_VECTOR_BYTES == 16
  static V fma(V a, V b, V c) { return a * b + c; }
  static V sqrt(V x) {
    for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
    return x;
  }
  static bool any(I mask) {
    Integer set = 0;
    for (int i = 0; i < kLanes; ++i) set |= mask[i];
    return set;
  }
#else
#if SOLVER_VECTOR_BYTES == 32
#define SOLVER_INTRINSIC(name) _mm256_##name
  static bool any(I mask) { return !_mm256_testz_si256((__m256i)mask, (__m256i)mask); }
  static V sqrt(V x) {
    if constexpr (kDouble) return _mm256_sqrt_pd(x);
    if constexpr (!kDouble) return _mm256_sqrt_ps(x);
  }
#else
#define SOLVER_INTRINSIC(name) _mm512_##name
  static bool any(I mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
  static V sqrt(V x) {
    if constexpr (kDouble) return _mm512_maskz_sqrt_pd(0xff, x);
    if constexpr (!kDouble) return _mm512_maskz_sqrt_ps(0xffff, x);
  }
#endif
  static V fma(V a, V b, V c) {
    if constexpr (kDouble) return SOLVER_INTRINSIC(fmadd_pd)(a, b, c);
    if constexpr (!kDouble) return SOLVER_INTRINSIC(fmadd_ps)(a, b, c);
  }
#undef SOLVER_INTRINSIC
#endif

  // Lanes that are not `fine` take the opcode's scalar meaning.
  static V patch(V result, I fine, Op op, V a, V b = V{}) {
    return __builtin_expect(any(~fine), 0) ? redo(result, fine, op, a, b) : result;
  }
  __attribute__((noinline)) static V redo(V result, I fine, Op op, V a, V b) {
    for (int i = 0; i < kLanes; ++i)
      if (!fine[i]) result[i] = evaluate<T>(op, a[i], b[i], 0);
    return result;
  }

  // The sum of z^k / (kFirst + k kStride)!, or without the factorial, for k below kTerms.
  template <int kTerms, int kFirst, int kStride, bool kFactorial>
  static V series(V z) {
    constexpr T coefficient = kFactorial ? 1 / factorial(kFirst) : 1.0 / kFirst;
    if constexpr (kTerms == 1)
      return all(coefficient);
    else
      return fma(series<kTerms - 1, kFirst + kStride, kStride, kFactorial>(z), z, all(coefficient));
  }

  static V round(V x) {
    const V limit = all(T(Integer(1) << kMantissa));
    return abs(x) < limit ? copysign((abs(x) + limit) - limit, x) : x;
  }
  static V floor(V x) { return round(x) > x ? round(x) - 1 : round(x); }

  // exp(x) = scale (1 + the result).
  static V reduced_expm1(V x, V& scale) {
    const V shifted = fma(x, all(M_LOG2E), all(kRounder)), n = shifted - kRounder;
    const V r = fma(n, all(-kLn2Tail), fma(n, all(-kLn2Head), x));
    scale = (V)(((U)shifted + kBias) << kMantissa);
    return fma(r * r, series<kDouble ? 12 : 6, 2, 1, true>(r), r);
  }

  static V exp(V x) {
    V scale;
    const V fraction = reduced_expm1(x, scale);
    const I vanishes = x < -kExpLimit - 40;  // Common in the tails of a Gaussian, so kept off the slow path.
    return patch(vanishes ? V{} : (fraction + 1) * scale, (abs(x) < kExpLimit) | vanishes, Op::kExp, x);
  }

  static V expm1(V x) {
    V scale;
    const V fraction = reduced_expm1(x < -50 ? all(-50) : x, scale);
    return patch(fma(fraction, scale, scale - 1), x < kExpLimit, Op::kExpm1, x);
  }

  static V tanh(V x) {
    const V e = expm1(abs(x) > 20 ? all(40) : 2 * abs(x));
    return copysign(e / (e + 2), x);
  }

  // log(x) + correction, from x = 2^n (1 + f) and log(1 + f) = 2 atanh(f / (2 + f)).
  static V corrected_log(V x, V correction) {
    const I exponent = (I)((U)x - (U)all(M_SQRT1_2)) >> kMantissa;
    const V n = (V)((I)all(kRounder) + exponent) - kRounder;
    const V f = (V)((U)x - ((U)exponent << kMantissa)) - 1, s = f / (f + 2), z = s * s;
    const V rest =
        fma(s, fma(2 * z, series<kDouble ? 10 : 4, 3, 2, false>(z), -f), fma(n, all(kLn2Tail), correction));
    return fma(n, all(kLn2Head), f + rest);
  }
  static I is_normal(V x) {
    return (x >= std::numeric_limits<T>::min()) & (x <= std::numeric_limits<T>::max() / 4);
  }
  static V log(V x) { return patch(corrected_log(x, V{}), is_normal(x), Op::kLog, x); }
  static V log1p(V x) {
    const V sum = x + 1;
    return patch(corrected_log(sum, (x - (sum - 1)) / sum), is_normal(sum), Op::kLog1p, x);
  }

  template <Op kOp>
  static V trigonometric(V x) {
    // pi / 2 in pieces so short that their multiples are exact.
    constexpr T kPieces[2][4] = {
        {0x1.92p0, 0x1.fb4p-12, 0x1.444p-24, 0x1.68c234p-39},
        {T(0x1.921fb544p0), T(0x1.0b4611a6p-34), T(0x1.3198a2ep-69), T(0x1.b839a252049c1p-104)}};
    const V shifted = fma(x, all(M_2_PI), all(kRounder)), n = shifted - kRounder;
    V r = x;
    for (T piece : kPieces[kDouble]) r = fma(n, all(-piece), r);
    const V z = -r * r;
    const V sine = fma(r * z, series<kDouble ? 8 : 4, 3, 2, true>(z), r);
    const V cosine = series<kDouble ? 9 : 6, 0, 2, true>(z);
    const I quadrant = (I)((U)shifted + (kOp == Op::kCos)), odd = (quadrant & 1) != 0;
    V result = odd ? cosine : sine;
    if constexpr (kOp == Op::kTan)
      result /= odd ? -sine : cosine;
    else
      result = (quadrant & 2) != 0 ? -result : result;
    return patch(result, abs(x) < (kDouble ? 1000000 : 6000), kOp, x);
  }

  // atan(t) = atan(c) + atan((t - c) / (1 + t c)), with c the nearest of 0, 1/2 and 1.
  static V atan2(V y, V x) {
    const I steep = abs(y) > abs(x);
    const V low = steep ? abs(x) : abs(y), high = steep ? abs(y) : abs(x);
    const I middle = low > T(0.3) * high, top = low > T(0.72) * high;
    const V c = top ? all(1) : middle ? all(0.5) : V{};
    const V u = fma(-c, high, low) / fma(c, low, high), z = -u * u;
    V angle = fma(u * z, series<kDouble ? 14 : 6, 3, 2, false>(z), u);
    angle += top ? all(M_PI_4) : middle ? all(0.46364760900080611621) : V{};
    angle = steep ? T(M_PI_2) + (x < 0 ? angle : -angle) : x < 0 ? T(M_PI) - angle : angle;
    return patch(copysign(angle, y), is_normal(high) & (low == low), Op::kAtan2, y, x);
  }
  static V asin(V x) { return atan2(x, sqrt((1 - x) * (1 + x))); }
  static V acos(V x) { return atan2(sqrt((1 - x) * (1 + x)), x); }

  // Not inlined, so that blocks of every width run the very same machine code and round alike.
  __attribute__((noinline)) static void apply(Op op, V* target, const V* a, const V* b, int vectors) {
#define SOLVER_CASE(name, value)                         \
  case Op::k##name:                                      \
    for (int u = 0; u < vectors; ++u) target[u] = value; \
    return
    switch (op) {
      SOLVER_CASE(Floor, floor(a[u]));
      SOLVER_CASE(Round, round(a[u]));
      SOLVER_CASE(CopySign, copysign(a[u], b[u]));
      SOLVER_CASE(Exp, exp(a[u]));
      SOLVER_CASE(Expm1, expm1(a[u]));
      SOLVER_CASE(Tanh, tanh(a[u]));
      SOLVER_CASE(Log, log(a[u]));
      SOLVER_CASE(Log1p, log1p(a[u]));
      SOLVER_CASE(Sin, trigonometric<Op::kSin>(a[u]));
      SOLVER_CASE(Cos, trigonometric<Op::kCos>(a[u]));
      SOLVER_CASE(Tan, trigonometric<Op::kTan>(a[u]));
      SOLVER_CASE(Atan2, atan2(a[u], b[u]));
      SOLVER_CASE(Asin, asin(a[u]));
      SOLVER_CASE(Acos, acos(a[u]));
      SOLVER_CASE(Narrow, narrow(a[u]));
      default:
        for (int u = 0; u < vectors; ++u) target[u] = redo(V{}, I{}, op, a[u], b[u]);
    }
#undef SOLVER_CASE
  }
};
