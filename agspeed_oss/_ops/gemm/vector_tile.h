// The micro-kernel of tiles.h on vector units, which hold its sums in registers.

namespace ag {

struct TilesInUse {};

AG_INLINE f32x multiply_add(f32x sum, u32x a, u32x b) {
  if constexpr (PER_WORD == 1) return multiply_add(sum, (f32x)a, (f32x)b);
#if defined(__AVX512BF16__) && !defined(AG_LANES)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  return sum;
}

#define AG_EACH_SUM \
  _Pragma("GCC unroll 8") for (int r = 0; r < ROWS; ++r) _Pragma("GCC unroll 4") for (int v = 0; v < V; ++v)

template <int V, class Ahead>
__attribute__((noinline)) static void micro_kernel(const Strip left, const u32* right, i64 right_pitch, i64 depth,
                                                   f32* out, i64 out_pitch, bool accumulate, Ahead* lookahead) {
  f32x sums[ROWS][V];
  AG_EACH_SUM sums[r][v] = f32x{};
  const u32* row = left.words;
  const auto step = [&]() AG_ALWAYS {
    AG_EACH_SUM {
      u32 word;  // a pair may start at an odd element
      __builtin_memcpy(&word, row + r * left.row_step, sizeof word);
      sums[r][v] = multiply_add(sums[r][v], splat(word), read(right + v * W, 1, W));
    }
    row += left.depth_step, right += right_pitch;
  };
  Ahead ahead = lookahead ? *lookahead : Ahead{};
  constexpr int ROUND = 8 / VECTORS;  // steps between two fetches: 48 multiply-adds
  for (i64 odd = depth % ROUND; odd--;) step();
  for (i64 rounds = depth / ROUND; rounds--;) {
    _Pragma("GCC unroll 4") for (int n = 0; n < ROUND; ++n) step();
    ahead.advance();
  }
  if (lookahead) *lookahead = ahead;
  if (accumulate) AG_EACH_SUM sums[r][v] += load_floats(out + r * out_pitch + v * W);
  AG_EACH_SUM store_floats(out + r * out_pitch + v * W, sums[r][v]);
}

}  // namespace ag
