// Multiplies a strip by panels, and fetches other operands meanwhile. Follows tiles.h.

namespace ag {

// Lines of a matrix that will be needed soon. The micro-kernel fetches them little by little, behind its arithmetic.
// All at once, they would take every slot for a cache miss, and it would wait for its own operands.
struct Lookahead {
  const char *next, *line_end, *end;
  i64 stride, bytes;

  static Lookahead of(const Stored* first, i64 lines, i64 stride, i64 count) {
    const char* begin = reinterpret_cast<const char*>(first);
    const i64 bytes = count * sizeof(Stored), pitch = most(stride, count) * sizeof(Stored);
    return {begin, begin + bytes, begin + (lines - 1) * pitch + bytes, pitch, bytes};
  }

  bool is_done() const { return next >= end; }
  AG_ALWAYS void advance() {
    if (is_done()) return;
    __builtin_prefetch(next, 0, 2);
    next = reinterpret_cast<const char*>((u64(next) | 63) + 1);
    if (next >= line_end) line_end += stride, next = line_end - bytes;
  }
};

// Several of those, the most urgent first.
struct Lookaheads {
  Lookahead each[8]{};

  Lookahead& soonest() {
    for (Lookahead& one : each)
      if (!one.is_done()) return one;
    return each[0];
  }
};

// Where a strip's sums go. There is room for ROWS rows of whole vectors.
struct Sums {
  f32* to;
  i64 pitch;
  const f32* addend = nullptr;  // earlier sums, or a bias, whose pitch is 0
  i64 addend_pitch = 0;

  Sums accumulating(bool does = true) const { return {to, pitch, does ? to : nullptr, pitch}; }
  Sums at(i64 column) const { return {to + column, pitch, addend ? addend + column : nullptr, addend_pitch}; }
};

// Some steps in depth of `count` neighbouring panels, of which each begins `stride` words after the last.
struct PanelRun {
  const u32* words;
  i64 pitch, depth, count, stride;
};

// Multiplies a strip by each panel, for a tile of ROWS by V vectors of sums. vector_tile.h or amx_tile.h defines it,
// and also `TilesInUse`, of which a thread that may run on AMX holds one meanwhile.
template <int V>
__attribute__((noinline)) static void micro_kernel(const Strip& left, const PanelRun& right, const Sums& sums,
                                                   Lookaheads* ahead);

struct Range {
  i64 begin, end;

  i64 size() const { return end - begin; }
};

// Multiplies a strip by those steps and columns. The columns begin with a panel, and the sums with column 0.
AG_INLINE void multiply(const Strip& left, const Panels& right, Range steps, Range columns, const Sums& sums,
                        Lookaheads* ahead = nullptr) {
  const auto run = [&](auto kernel, i64 column, i64 count) AG_ALWAYS {
    const i64 pitch = right.pitch(column);
    const PanelRun panels{right.at(column) + steps.begin * pitch, pitch, steps.size(), count, PANEL * right.depth};
    kernel(left, panels, sums.at(column), ahead);
  };
  const i64 vectors = pieces(columns.size(), W), whole = vectors / VECTORS, rest = columns.begin + whole * PANEL;
  if (whole) run(micro_kernel<VECTORS>, columns.begin, whole);
  if (vectors % VECTORS == 1) run(micro_kernel<1>, rest, 1);
  if constexpr (VECTORS == 4) {
    if (vectors % VECTORS == 2) run(micro_kernel<2>, rest, 1);
    if (vectors % VECTORS == 3) run(micro_kernel<3>, rest, 1);
  }
}

}  // namespace ag
