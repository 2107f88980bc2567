// The micro-kernel of multiply.h on vector units, which hold its sums in registers.

namespace ag {

struct TilesInUse {};

AG_INLINE f32x multiply_add(f32x sum, u32x a, u32x b) {
  if constexpr (PER_WORD == 1) return multiply_add(sum, (f32x)a, (f32x)b);
#if defined(__AVX512BF16__) && !defined(AG_LANES)
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#endif
  return sum;
}

// Hides how a number came about. Otherwise g++ derives an offset for each row of each step, and spills them.
template <class T>
AG_INLINE T opaque(T value) {
  asm("" : "+r"(value));
  return value;
}

#define AG_EACH_SUM \
  _Pragma("GCC unroll 8") for (int r = 0; r < ROWS; ++r) _Pragma("GCC unroll 4") for (int v = 0; v < V; ++v)

// A shallow tile is short, so all that can be is done once for the run of panels.
template <int V>
static void micro_kernel(const Strip& left, const PanelRun& panels, const Sums& sums, Lookaheads* lookaheads) {
  constexpr int ROUND = 8 / VECTORS;  // steps between two fetches: 48 multiply-adds
  const i64 depth_step = left.depth_step, pitch = V == VECTORS ? PANEL : panels.pitch;
  i64 below[ROWS]{};
  _Pragma("GCC unroll 8") for (int r = 1; r < ROWS; ++r) below[r] = opaque(r * left.row_step);
  Lookahead none{}, *current = lookaheads ? &lookaheads->soonest() : &none;
  for (i64 panel = 0; panel < panels.count; ++panel) {
    Lookahead ahead = *current;
    const u32 *row = left.words, *right = panels.words + panel * panels.stride;
    f32x tile[ROWS][V];
    AG_EACH_SUM tile[r][v] = f32x{};
    const auto step = [&]() AG_ALWAYS {
      AG_EACH_SUM {
        u32 word;  // a pair may start at an odd element
        __builtin_memcpy(&word, row + below[r], sizeof word);
        tile[r][v] = multiply_add(tile[r][v], splat(word), read(right + v * W, 1, W));
      }
      row = opaque(row + depth_step), right += pitch;
    };
    for (u64 rounds = u64(panels.depth) / ROUND; rounds; --rounds) {
      _Pragma("GCC unroll 4") for (int n = 0; n < ROUND; ++n) step();
      ahead.advance();
    }
    for (u64 odd = u64(panels.depth) % ROUND; odd; --odd) step();
    if (!current->is_done()) {
      current->next = ahead.next, current->line_end = ahead.line_end;
      if (ahead.is_done()) current = &lookaheads->soonest();
    }
    const Sums here = sums.at(panel * PANEL);
    if (here.addend) AG_EACH_SUM tile[r][v] += load_floats(here.addend + r * here.addend_pitch + v * W);
    AG_EACH_SUM store_floats(here.to + r * here.pitch + v * W, tile[r][v]);
  }
}

}  // namespace ag
