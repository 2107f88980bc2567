// Packs a GEMM's operands into the tiles of amx.h, and splits fp32 numbers on the way. Follows gemm.h.

namespace ag {

// An fp32 number is the exact sum of three bf16 parts, each at most 2^-8 of the one before it.
constexpr int PARTS = same<Stored, f32> ? 3 : 1;
static_assert(same<Stored, f32> || same<Element, BFloat16>);

// The least and the greatest magnitude, as bits, among the numbers that are not zero.
struct Magnitudes {
  u32x least_less_one = splat(~0u), greatest{};

  AG_ALWAYS void take(f32x numbers) {
    const u32x bits = (u32x)numbers & 0x7fffffff;
    least_less_one = bits - 1 < least_less_one ? bits - 1 : least_less_one;
    greatest = bits > greatest ? bits : greatest;
  }

  // The least one's exponent. It is hugely negative if some number is not finite, or too large to multiply.
  i32 lowest_exponent() const {
    i32 lowest = 127;
    AG_EACH_LANE {
      if (greatest[lane] >= u32(127 + 63) << 23) return -1000;
      lowest = least(lowest, i32(least_less_one[lane] >> 23) - 127);
    }
    return lowest;
  }
};

// Gives each part in the high half of its lane, rounded to the nearest.
AG_INLINE void split(f32x rest, u32x (&parts)[PARTS], Magnitudes& seen) {
  if constexpr (PARTS > 1) seen.take(rest);
  _Pragma("GCC unroll 2") for (int part = 0; part < PARTS - 1; ++part) {
    parts[part] = ((u32x)rest + 0x8000) & 0xffff0000;
    rest -= (f32x)parts[part];
  }
  parts[PARTS - 1] = (u32x)rest;
}

// A band is 32 rows of the left operand, or 32 columns of the right one. For each 32 steps in depth and each
// part, it has two tiles side by side, so the micro-kernel reads it from end to end.
struct Bands {
  static constexpr i64 WIDTH = 2 * amx::SIDE, PART_WORDS = 2 * amx::TILE_WORDS, STEP_WORDS = PARTS * PART_WORDS;

  u32* words;
  i64 steps;

  Bands(u32* words, i64 depth) : words(words), steps(pieces(depth, DEPTH_UNIT)) {}

  i64 pitch() const { return steps * STEP_WORDS + amx::SIDE; }  // odd in cache lines
  static i64 size(i64 depth, i64 width) { return pieces(width, WIDTH) * Bands(nullptr, depth).pitch(); }

  // The first part's tile for that row or column, at that depth.
  u32* tile(i64 position, i64 depth = 0) const {
    return words + position / WIDTH * pitch() + depth / DEPTH_UNIT * STEP_WORDS +
           position % WIDTH / amx::SIDE * amx::TILE_WORDS;
  }
};

// Each of the lines runs along the depth, and becomes a row in some tiles. Zeros complete the last step.
__attribute__((noinline)) static void pack_rows(Reader&& reader, i64 lines, Bands bands, Stored* spare,
                                                Magnitudes& magnitudes) {
  Magnitudes seen = magnitudes;
  for (i64 line = 0; line < lines; ++line) {
    const Stored* from = reader.next(spare);
    const auto pack = [&](i64 at, int count) AG_ALWAYS {
      u16* const to = (u16*)(bands.tile(line, at) + line % amx::SIDE * amx::SIDE) + at % DEPTH_UNIT;
      if constexpr (PARTS == 1) {
        const auto stored = read(from + at, 1, count);
        __builtin_memcpy(to, &stored, sizeof stored);
      } else {
        u32x parts[PARTS];
        split(load<Element>(from + at, 1, count), parts, seen);
        _Pragma("GCC unroll 3") for (int part = 0; part < PARTS; ++part) {
          const Vector<u16> narrow = convert<u16>(parts[part] >> 16);
          __builtin_memcpy(to + 2 * part * Bands::PART_WORDS, &narrow, sizeof narrow);
        }
      }
    };
    for_vectors(reader.count, pack);
    for (i64 at = round_up(reader.count, W); at % DEPTH_UNIT; at += W) pack(at, 0);
  }
  magnitudes = seen;
}

// Each of the lines is a step in depth, and two of them become a row in some tiles.
__attribute__((noinline)) static void pack_pairs(Reader&& reader, i64 lines, Bands bands, Stored* spare,
                                                 Magnitudes& magnitudes) {
  Magnitudes seen = magnitudes;
  for (i64 line = 0; line < bands.steps * DEPTH_UNIT; line += 2) {
    const Stored* first = line < lines ? reader.next(spare) : nullptr;
    const Stored* second = line + 1 < lines ? reader.next(spare + reader.count + 2 * W) : nullptr;
    for_vectors(reader.count, [&](i64 at, int count) AG_ALWAYS {
      u32x low[PARTS], high[PARTS];
      split(first ? load<Element>(first + at, 1, count) : f32x{}, low, seen);
      split(second ? load<Element>(second + at, 1, count) : f32x{}, high, seen);
      u32* const to = bands.tile(at, line) + line % DEPTH_UNIT / 2 * amx::SIDE + at % amx::SIDE;
      _Pragma("GCC unroll 3") for (int part = 0; part < PARTS; ++part)
        store_words(to + part * Bands::PART_WORDS, low[part] >> 16 | (high[part] & 0xffff0000));
    });
  }
  magnitudes = seen;
}

// A left tile has a row for each row, and a right one for each pair in depth. An operand may lie the other way.
__attribute__((noinline)) static void transpose_tiles(Bands bands, i64 width) {
  for (i64 first = 0; first < width; first += Bands::WIDTH)
    for (i64 number = 0; number < bands.steps * PARTS * 2; ++number) {
      u32* const tile = bands.tile(first) + number * amx::TILE_WORDS;
      constexpr int SQUARES = amx::SIDE / W;
      u32x squares[SQUARES * SQUARES][W];
      for (int n = 0; n < SQUARES * SQUARES; ++n)
        AG_EACH_LANE squares[n][lane] = read(tile + (n / SQUARES * W + lane) * amx::SIDE + n % SQUARES * W, 1, W);
      for (int n = 0; n < SQUARES * SQUARES; ++n) {
        transpose(squares[n]);
        AG_EACH_LANE store_words(tile + (n % SQUARES * W + lane) * amx::SIDE + n / SQUARES * W, squares[n][lane]);
      }
    }
}

// Packs `width` rows or columns from `first` on, and `depth` steps from `start` on. Returns the lowest exponent.
static i32 pack_bands(const Matrix& matrix, bool across, bool is_right, const Stored* data, i64 first, i64 width,
                      i64 start, i64 depth, u32* to, Stored* spare) {
  const Bands bands(to, depth);
  Magnitudes seen;
  across ? pack_pairs(Reader(matrix, data, start, first, width), depth, bands, spare, seen)
         : pack_rows(Reader(matrix, data, first, start, depth), width, bands, spare, seen);
  if (across != is_right) transpose_tiles(bands, width);
  return seen.lowest_exponent();
}

}  // namespace ag
