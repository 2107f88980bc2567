// Transcendental functions on float32 vectors. This text follows vector.h, and includes nothing
// because every kernel pays for it in compile time.
//
// Each function reduces its argument to a short interval and evaluates a polynomial there. Lanes
// that need different formulas compute both and select. NaN, infinities, signed zeros and
// subnormals give what C's functions give. Do not build with -ffast-math: the reductions rely on
// the order of their additions.
//
// The polynomials are minimax fits for the error of the final result: Lawson's reweighted least
// squares on 400 Chebyshev nodes, against 40-digit values from mpmath. Coefficients were rounded to
// float32 one at a time, lowest degree first, refitting the rest after each.
//
// The bounds in ulp are the worst errors measured against libm's float64 functions, rounded up:
// some 60 million arguments from the whole range, at 4, 8 and 16 lanes, with and without FMA.

namespace ag {
namespace detail {

constexpr u32 SIGN_BIT = 0x80000000u;
constexpr f32 INF = __builtin_inff();

// ln 2 in two parts. The first is short, so its product with any float32 exponent is exact.
constexpr f32 LN2_HIGH = 0x1.62e4p-1f;
constexpr f32 LN2_LOW = 1.4286068e-06f;

AG_INLINE f32x splat(f32 value) { return value - f32x{}; }
AG_INLINE f32x magnitude(f32x x) { return (f32x)((u32x)x & ~SIGN_BIT); }
AG_INLINE f32x flip_sign(f32x x, u32x by) { return (f32x)((u32x)x ^ (by & SIGN_BIT)); }

// Both let NaN through.
AG_INLINE f32x at_most(f32x x, f32 limit) { return splat(limit) < x ? splat(limit) : x; }
AG_INLINE f32x at_least(f32x x, f32 limit) { return splat(limit) > x ? splat(limit) : x; }

// c0 + c1 x + c2 x^2 + ..., by Horner's rule.
AG_INLINE f32x polynomial(f32x x, f32 c0, f32 c1) { return c0 + x * c1; }
template <typename... Rest>
AG_INLINE f32x polynomial(f32x x, f32 c0, f32 c1, f32 c2, Rest... rest) {
  return c0 + x * polynomial(x, c1, c2, rest...);
}

// 2^(biased - 127). Only the low nine bits of `biased` are read.
AG_INLINE f32x power_of_two(u32x biased) { return (f32x)(biased << 23); }

// x = n ln 2 + r, with |r| <= ln 2 / 2. The low bits of `biased` hold n + bias.
struct ExpReduction {
  f32x r;
  u32x biased;
};

AG_INLINE ExpReduction reduce_exp(f32x x, int bias) {
  // Near 1.5 * 2^23 floats are one apart, so the sum rounds to an integer held in its low bits.
  const f32 rounder = 0x1.8p23f + bias;
  const f32x shifted = x * 1.44269504f + rounder;
  const f32x n = shifted - rounder;
  return {x - n * LN2_HIGH - n * LN2_LOW, (u32x)shifted};
}

// SCALE e^r, for a reduced r and a power of two.
template <int SCALE = 1>
AG_INLINE f32x exp_near_zero(f32x r) {
  return polynomial(r, SCALE, SCALE, SCALE * 0.49999994f, SCALE * 0.16666521f, SCALE * 0.041668262f,
                    SCALE * 0.008368672f, SCALE * 0.0013820967f);
}

// e^x for |x| < 87, where the result is a normal number.
AG_INLINE f32x exp_in_range(f32x x) {
  const ExpReduction e = reduce_exp(x, 127);
  return exp_near_zero(e.r) * power_of_two(e.biased);
}

// 2^(x * factor), where that is a normal number. Its error grows with the exponent, as does that of rounding x.
AG_INLINE f32x exp2_in_range(f32x x, f32x factor) {
  const f32 rounder = 0x1.8p23f + 127;
  const f32x shifted = x * factor + rounder, r = x * factor - (shifted - rounder);
  return polynomial(r, 1.0f, 0.693147f, 0.24022247f, 0.055507112f, 0.009671294f, 0.0013269407f) *
         power_of_two((u32x)shifted);
}

// log(x * 2^exponent) + tail, for a positive normal x and a tail of rounding-error size.
AG_INLINE f32x log_of_normal(f32x x, i32x exponent, f32x tail) {
  // x = 2^k (1 + f), with 1 + f in [sqrt(1/2), sqrt(2)).
  constexpr u32 SQRT_HALF = 0x3f3504f3u;
  const u32x offset = (u32x)x - SQRT_HALF;
  const f32x f = (f32x)((offset & 0x007fffffu) + SQRT_HALF) - 1.0f;
  const f32x k = __builtin_convertvector(((i32x)offset >> 23) + exponent, f32x);
  const f32x p = polynomial(f, -0.49999988f, 0.33333325f, -0.2500161f, 0.20002013f, -0.1660843f,
                            0.14180596f, -0.132475f, 0.12914729f, -0.0762317f);
  return k * LN2_HIGH + (f + (f * f * p + (k * LN2_LOW + tail)));
}

// `result` where x is positive and finite, and log(x) elsewhere.
AG_INLINE f32x with_log_edges(f32x x, f32x result) {
  result = x < INF ? result : x;
  result = x < 0.0f ? splat(__builtin_nanf("")) : result;
  return x == 0.0f ? splat(-INF) : result;
}

// `result`, or x itself where it is so small that a function x + O(x^2) rounds to it.
// This keeps subnormals and the sign of zero.
AG_INLINE f32x unless_tiny(f32x x, f32x result) { return magnitude(x) < 0x1p-25f ? x : result; }

// sine_of_quadrant's reduction is accurate up to here.
constexpr f32 LARGEST_ANGLE = 0x1p20f;

// sin(x + quadrants * pi / 2), for 0 <= x <= LARGEST_ANGLE.
AG_INLINE f32x sine_of_quadrant(f32x x, u32 quadrants) {
  // x = n pi / 2 + r. Near a root nearly all bits cancel, so this is done in float64, with
  // pi / 2 in two parts of which the first multiplies exactly.
  const f64x wide = __builtin_convertvector(x, f64x);
  const i32x n = __builtin_convertvector(wide * 0.6366197723675814 + 0.5, i32x);
  const f64x turns = __builtin_convertvector(n, f64x);
  const f64x rest = wide - turns * 0x1.921fb544p+0 - turns * 0x1.0b4611a626331p-34;
  const f32x r = __builtin_convertvector(rest, f32x);

  const f32x s = r * r;
  const f32x sine = r + r * s * polynomial(s, -0.16666655f, 0.008332189f, -0.00019518285f);
  const f32x cosine = polynomial(s, 1.0f, -0.5f, 0.041666646f, -0.001388731f, 2.4432327e-05f);
  const u32x quadrant = (u32x)n + quadrants;
  return flip_sign((quadrant & 1u) == 0u ? sine : cosine, quadrant << 30);
}

// Redoes with libm the lanes whose angle is too large. The others keep their result, so that no
// value depends on its neighbours.
AG_INLINE f32x with_huge_angles(f32x x, f32x result, bool cosine) {
  const i32x huge = magnitude(x) > LARGEST_ANGLE;
  i32 any = 0;
  for (int lane = 0; lane < W; ++lane) any |= huge[lane];
  if (__builtin_expect(any, 0)) {
    for (int lane = 0; lane < W; ++lane) {
      if (huge[lane]) result[lane] = cosine ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
    }
  }
  return result;
}

}  // namespace detail

// Within 1.2 ulp.
AG_INLINE f32x exp(f32x x) {
  // Lanes that round to zero compute e^0 instead. Masked attention has many, and arithmetic that
  // underflows takes a microcode assist on x86.
  const i32x vanishes = x < -103.972077f;
  x = detail::at_most(vanishes ? f32x{} : x, 89.0f);

  // 2^n is applied in two halves, so that only the last product overflows or rounds to a subnormal.
  const detail::ExpReduction e = detail::reduce_exp(x, 2 * 127);
  const u32x half = e.biased >> 1;
  const f32x scaled = detail::exp_near_zero(e.r) * detail::power_of_two(half);
  return vanishes ? f32x{} : scaled * detail::power_of_two(e.biased - half);
}

// The bits of 1 + exp(x), in two thirds of the instructions, since no small result of exp matters.
AG_INLINE f32x one_plus_exp(f32x x) {
  const detail::ExpReduction e = detail::reduce_exp(detail::at_most(detail::at_least(x, -20.0f), 89.0f), 127 - 1);
  return 1.0f + detail::exp_near_zero<2>(e.r) * detail::power_of_two(e.biased);
}

// For x <= 0, within 1.4e-7 of exp. Below e^-64 it is 0, which keeps subnormals out of the GEMMs that follow.
AG_INLINE f32x fast_exp(f32x x) {
  return x < -64.0f ? f32x{} : detail::exp2_in_range(x, detail::splat(1.44269504f));
}

// Within 1.3 ulp.
AG_INLINE f32x expm1(f32x x) {
  const f32x clamped = detail::at_most(detail::at_least(x, -18.0f), 89.0f);
  const detail::ExpReduction e = detail::reduce_exp(clamped, 127 - 1);
  const f32x p = detail::polynomial(e.r, 0.5f, 0.16666666f, 0.041666493f, 0.008333545f,
                                    0.0013932327f, 0.00019762487f);
  // 2^n (1 + r + r^2 p) - 1, computed at half size because n may be 128.
  const f32x scale = detail::power_of_two(e.biased);
  const f32x half = (scale - 0.5f) + scale * e.r + scale * (e.r * e.r * p);
  return detail::unless_tiny(x, half + half);
}

// Within 1 ulp.
AG_INLINE f32x log(f32x x) {
  // A subnormal is its bit pattern, read as an integer, times 2^-149.
  const i32x subnormal = x < 0x1p-126f;
  const f32x normal = subnormal ? __builtin_convertvector((i32x)x, f32x) : x;
  return detail::with_log_edges(x, detail::log_of_normal(normal, subnormal & -149, f32x{}));
}

// Within 1.1 ulp.
AG_INLINE f32x log1p(f32x x) {
  // log(sum + lost) = log(sum) + lost / sum, where `lost` is what rounding 1 + x dropped.
  const f32x sum = 1.0f + x;
  const f32x lost = x - (sum - 1.0f);
  const f32x result = detail::log_of_normal(sum, i32x{}, lost / sum);
  return detail::unless_tiny(x, detail::with_log_edges(sum, result));
}

// Within 1.4 ulp.
AG_INLINE f32x tanh(f32x x) {
  const f32x a = detail::at_most(detail::magnitude(x), 10.0f);  // tanh(10) rounds to 1
  const f32x s = a * a;
  const f32x p = detail::polynomial(s, -0.3333328f, 0.13331406f, -0.053736515f, 0.020628167f,
                                    -0.005692296f);
  const f32x near = a + a * s * p;
  const f32x far = 1.0f - 2.0f / (detail::exp_in_range(a + a) + 1.0f);
  return detail::flip_sign(a < 0.625f ? near : far, (u32x)x);
}

// Within 1.3 ulp.
AG_INLINE f32x erf(f32x x) {
  const f32x a = detail::at_most(detail::magnitude(x), 4.0f);  // erf(4) rounds to 1
  const f32x p = detail::polynomial(a * a, 0.12837917f, -0.37612626f, 0.11283579f, -0.026853347f,
                                    0.005187162f, -0.0007997853f, 7.806903e-05f);
  const f32x log_erfc = detail::polynomial(a - 1.0f, -1.8496056f, -2.63896f, -0.8432181f,
                                           -0.04104715f, 0.009046319f, -0.0011569681f);
  return detail::flip_sign(a < 1.0f ? a + a * p : 1.0f - detail::exp_in_range(log_erfc), (u32x)x);
}

// Within 1.5e-7 of erf, which is coarse near 0 unless 1 is then added. The polynomial is log2(erfc(a)) / a.
AG_INLINE f32x fast_erf(f32x x) {
  const f32x a = detail::at_most(detail::magnitude(x), 4.0f);
  const f32x p = detail::polynomial(a, -1.6279086f, -0.91841644f, -0.1484815f, 0.028253648f, -0.0007748256f,
                                    -0.0014891772f, 0.00044537932f, -4.5336896e-05f);
  return detail::flip_sign(1.0f - detail::exp2_in_range(a, p), (u32x)x);
}

// Within 1.6 ulp.
AG_INLINE f32x sin(f32x x) {
  const f32x result = detail::flip_sign(detail::sine_of_quadrant(detail::magnitude(x), 0), (u32x)x);
  return detail::with_huge_angles(x, result, /*cosine=*/false);
}

// Within 1.6 ulp.
AG_INLINE f32x cos(f32x x) {
  const f32x result = detail::sine_of_quadrant(detail::magnitude(x), 1);
  return detail::with_huge_angles(x, result, /*cosine=*/true);
}

}  // namespace ag
