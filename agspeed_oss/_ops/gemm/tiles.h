// Packs a GEMM's operands into 32-bit words, as strips and panels that suit the micro-kernel's tile.
//
// A word is one fp32 number, or two bf16 numbers where the processor multiplies those in pairs. Either way,
// sums are fp32.

namespace ag {

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

// The micro-kernel's tile of sums has so many rows, of so many vectors.
struct TileShape {
  int rows, vectors;
};

#if defined(AG_AMX_TILE)
constexpr TileShape TILE{16, 4};  // four of the eight tiles
#elif defined(__AVX512F__) || defined(__aarch64__)
constexpr TileShape TILE{6, 4};  // 24 of 32 registers
#else
constexpr TileShape TILE{6, 2};  // 12 of 16
#endif

#if defined(AG_AMX_TILE) || (defined(__AVX512BF16__) && !defined(AG_LANES))
constexpr int PER_WORD = same<Element, BFloat16> ? 2 : 1;
#else
constexpr int PER_WORD = 1;
#endif
constexpr bool STORED_AS_WORDS = sizeof(Stored) * PER_WORD == sizeof(u32);

constexpr int ROWS = TILE.rows, VECTORS = TILE.vectors;
constexpr i64 PANEL = VECTORS * W;  // columns of the right operand that are packed together

constexpr i64 words(i64 elements) { return pieces(elements, PER_WORD); }

// In assembly on x86. Left to itself, g++ loads an operand anew for each use, and the loads set the pace.
AG_INLINE f32x multiply_add(f32x sum, f32x a, f32x b) {
#if defined(__FMA__) && !defined(AG_LANES)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

AG_INLINE f32x load_floats(const f32* from) { return read(from, 1, W); }
AG_INLINE void store_floats(f32* to, f32x value) { __builtin_memcpy(to, &value, sizeof value); }
AG_INLINE void store_words(u32* to, u32x value) { __builtin_memcpy(to, &value, sizeof value); }

// W words of a line that has `left` elements to go, with zeros past its end.
AG_INLINE u32x words_along(const Stored* from, i64 left) {
  if constexpr (PER_WORD == 2) {
    return (u32x)read<Stored, sizeof(u32x) / sizeof(Stored)>(from, 1, least(left, 2 * W));
  } else {
    return (u32x)load<Element>(from, 1, least(left, W));
  }
}

// ROWS rows of the left operand.
struct Strip {
  const u32* words;
  i64 row_step, depth_step;
};

// Columns in groups of PANEL. Within a group, each step in depth has its words side by side.
struct Panels {
  u32* words;
  i64 depth, columns;

  static i64 size(i64 depth, i64 columns) { return depth * round_up(columns, W) + W; }
  u32* at(i64 first_column) const { return words + first_column * depth; }
  i64 pitch(i64 first_column) const { return least(PANEL, round_up(columns - first_column, W)); }
};

// Strips one after another. Within a strip, each step in depth has its words side by side.
struct Strips {
  u32* words;
  i64 pitch;

  static constexpr i64 pitch_for(i64 depth) { return (pieces(depth * ROWS + 2, 16) | 1) * 16; }  // odd in lines
  static i64 size(i64 depth, i64 rows) { return pieces(rows, ROWS) * pitch_for(depth); }
  Strip strip(i64 row) const { return {words + row / ROWS * pitch, 1, ROWS}; }
};

// One step in depth: a line, or the two whose elements pair up.
struct DepthStep {
  const Stored *first, *second;

  AG_ALWAYS DepthStep(Reader& reader, i64 lines_left, Stored* spare)
      : first(reader.next(spare)),
        second(PER_WORD == 2 && lines_left > 1 ? reader.next(spare + reader.count + 2 * W) : nullptr) {}

  AG_ALWAYS u32x words(i64 at, int count) const {
    const u32x packed = (u32x)load<Element>(first + at, 1, count);
    if constexpr (PER_WORD == 1) return packed;
    return (packed >> 16) | (second ? (u32x)load<Element>(second + at, 1, count) : u32x{});
  }
};

// Packs `lines` lines as steps in depth. `spare` holds two lines.
__attribute__((noinline)) static Panels pack_across(Reader&& reader, i64 lines, u32* to, Stored* spare) {
  const Panels panels{to, words(lines), reader.count};
  const i64 whole = panels.columns / PANEL * PANEL, stride = PANEL * panels.depth;
  for (i64 depth = 0; depth < panels.depth; ++depth) {
    const DepthStep step(reader, lines - depth * PER_WORD, spare);
    u32* into = to + depth * PANEL;
    for (i64 column = 0; column < whole; column += PANEL, into += stride) {
      _Pragma("GCC unroll 4") for (int at = 0; at < PANEL; at += W) store_words(into + at, step.words(column + at, W));
    }
    into = panels.at(whole) + depth * panels.pitch(whole);
    for_vectors(panels.columns - whole,
                [&](i64 at, int count) AG_ALWAYS { store_words(into + at, step.words(whole + at, count)); });
  }
  return panels;
}

// Likewise for a left operand. Each step spills two words, which the next one overwrites.
__attribute__((noinline)) static Strips pack_strips(Reader&& reader, i64 lines, u32* to, Stored* spare) {
  constexpr int LANES = least(W, ROWS + 2);
  const i64 rows = reader.count, pitch = Strips::pitch_for(words(lines));
  for (i64 depth = 0; depth < words(lines); ++depth) {
    const DepthStep step(reader, lines - depth * PER_WORD, spare);
    const auto copy = [&](i64 row, i64 left, u32* into) AG_ALWAYS {
      for (int at = 0; at < least(ROWS, left); at += LANES) {
        const u32x packed = step.words(row + at, least(LANES, left - at));
        __builtin_memcpy(into + at, &packed, LANES * sizeof(u32));
      }
    };
    u32* into = to + depth * ROWS;
    i64 row = 0;
    for (; row + ROWS + 2 <= rows; row += ROWS, into += pitch) copy(row, ROWS + 2, into);
    for (; row < rows; row += ROWS, into += pitch) copy(row, rows - row, into);
  }
  return {to, pitch};
}

// Takes runs of RUN words from `a` and `b` in turn, from one half of each GROUP of lanes.
template <int HALF, int RUN, int GROUP>
AG_INLINE u32x interleaved(u32x a, u32x b) {
  const u32x lanes = lane_numbers<u32>(), within = lanes % GROUP;
  const u32x from = lanes - within + HALF * GROUP / 2 + within / (2 * RUN) * RUN + within % RUN + within / RUN % 2 * W;
#if defined(__clang__)
  u32x result;
  AG_EACH_LANE result[lane] = (from[lane] < W ? a : b)[from[lane] % W];
  return result;
#else
  return __builtin_shuffle(a, b, from);
#endif
}

// Transposes squares of GROUP / RUN lines, which are RUN apart, and as many runs.
template <int RUN, int GROUP>
AG_INLINE void transpose_runs(u32x (&square)[W]) {
  _Pragma("GCC unroll 4") for (int round = RUN; round < GROUP; round *= 2) {
    u32x next[W];
    AG_EACH_LANE {
      const int within = lane % GROUP, first = lane - within + within / (2 * RUN) * RUN + within % RUN;
      const u32x a = square[first], b = square[first + GROUP / 2];
      next[lane] = within / RUN % 2 ? interleaved<1, RUN, GROUP>(a, b) : interleaved<0, RUN, GROUP>(a, b);
    }
    AG_EACH_LANE square[lane] = next[lane];
  }
}

// First within 128 bits, where shuffles are cheapest, and then those as wholes.
AG_INLINE void transpose(u32x (&square)[W]) { transpose_runs<1, 4>(square), transpose_runs<4, W>(square); }

// Packs `lines` lines, which have no taps, as columns.
__attribute__((noinline)) static Panels pack_transposed(Reader&& reader, i64 lines, u32* to) {
  const Panels panels{to, words(reader.count), lines};
  for (i64 column = 0; column < lines; column += W) {
    const Stored* from[W];
    for (int lane = 0; lane < W; ++lane) from[lane] = column + lane < lines ? reader.next(nullptr) : from[0];
    const i64 pitch = panels.pitch(column / PANEL * PANEL);
    u32* into = panels.at(column / PANEL * PANEL) + column % PANEL;
    for_vectors<W * PER_WORD>(reader.count, [&](i64 done, int count) AG_ALWAYS {
      u32x square[W];
      AG_EACH_LANE square[lane] = words_along(from[lane] + done, count);
      transpose(square);
      AG_EACH_LANE if (lane < words(count)) store_words(into + (done / PER_WORD + lane) * pitch, square[lane]);
    });
  }
  return panels;
}

constexpr i64 strip_size(i64 elements) { return ROWS * (round_up(words(elements), W) + W); }

// The next lines as rows. They are used where they lie if they can be. `spare` holds one line.
__attribute__((noinline)) static Strip next_strip(Reader& reader, const Matrix& matrix, i64 rows, u32* to,
                                                  Stored* spare) {
  const bool whole_words =
      STORED_AS_WORDS && reader.count % PER_WORD == 0 && matrix.strides[3] % PER_WORD == 0;
  if (whole_words && rows == ROWS && matrix.is_plain() && reader.has_neighbours(ROWS)) {
    const Stored* first = reader.next(nullptr);
    for (int row = 1; row < ROWS; ++row) reader.next(nullptr);
    return {reinterpret_cast<const u32*>(first), matrix.strides[3] / PER_WORD, 1};
  }
  const i64 pitch = strip_size(reader.count) / ROWS;
  for (int row = 0; row < rows; ++row) {
    u32* into = to + row * pitch;
    const Stored* line = reader.next(STORED_AS_WORDS ? reinterpret_cast<Stored*>(into) : spare);
    if (static_cast<const void*>(line) == into) {
      reinterpret_cast<Stored*>(into)[reader.count] = 0;  // completes the last pair
    } else {
      for (i64 at = 0; at < reader.count; at += W * PER_WORD)
        store_words(into + at / PER_WORD, words_along(line + at, reader.count - at));
    }
  }
  return {to, pitch, 1};
}

}  // namespace ag
