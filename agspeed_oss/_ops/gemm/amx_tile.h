// The micro-kernel of multiply.h on AMX, for bf16. Follows amx.h.
//
// It takes the strips and panels that the one for vectors takes, so a routine that is written on those, as
// attention is, needs no other change. A large GEMM has amx_kernel.h, which packs for the tiles.

namespace ag {

static_assert(W == amx::SIDE && ROWS == amx::SIDE && PER_WORD == 2);

struct TilesInUse {
  TilesInUse() { amx::configure(); }
  ~TilesInUse() { amx::release(); }
};

// Loads tile 4 with the strip's next steps, which are fewer than a tile's at the end.
AG_INLINE void load_left_tile(const Strip& left, const u32* from, int steps) {
  if (left.depth_step == 1 && steps == amx::SIDE) return amx::load<4>(from, left.row_step);
  u32x square[W];
  if (left.depth_step == 1) {
    for (int row = 0; row < W; ++row) square[row] = read(from + row * left.row_step, 1, steps);
  } else {
    for (int step = 0; step < W; ++step) square[step] = step < steps ? read(from + step * left.depth_step, 1, W) : u32x{};
    transpose(square);
  }
  amx::load<4>(square, W);
}

// Tiles 0 to 3 hold the sums, and the right operand takes turns in 5 to 7.
template <int N>
AG_INLINE void multiply_tile(const u32* right, i64 pitch, int steps) {
  constexpr int RIGHT = 5 + N % 3;
  if (steps == amx::SIDE) {
    amx::load<RIGHT>(right + N * W, pitch);
  } else {  // What follows the panel may be a NaN, which the left tile's zeros would not cancel.
    u32x square[W];
    for (int step = 0; step < W; ++step) square[step] = step < steps ? read(right + step * pitch + N * W, 1, W) : u32x{};
    amx::load<RIGHT>(square, W);
  }
  amx::multiply_add<N, 4, RIGHT>();
}

template <int... N>
AG_INLINE void multiply_tiles(const Strip& left, const u32* right, i64 right_pitch, i64 depth, const Sums& sums) {
  ((sums.addend ? amx::load<N>(sums.addend + N * W, sums.addend_pitch) : amx::zero<N>()), ...);
  for (i64 done = 0; done < depth; done += amx::SIDE) {
    const int steps = least(amx::SIDE, depth - done);
    load_left_tile(left, left.words + done * left.depth_step, steps);
    (multiply_tile<N>(right + done * right_pitch, right_pitch, steps), ...);
  }
  (amx::store<N>(sums.to + N * W, sums.pitch), ...);
}

template <int V>
static void micro_kernel(const Strip& left, const PanelRun& panels, const Sums& sums, Lookaheads*) {
  for (i64 panel = 0; panel < panels.count; ++panel) {
    const u32* right = panels.words + panel * panels.stride;
    const Sums here = sums.at(panel * PANEL);
    if constexpr (V == 1) multiply_tiles<0>(left, right, panels.pitch, panels.depth, here);
    if constexpr (V == 2) multiply_tiles<0, 1>(left, right, panels.pitch, panels.depth, here);
    if constexpr (V == 3) multiply_tiles<0, 1, 2>(left, right, panels.pitch, panels.depth, here);
    if constexpr (V == 4) multiply_tiles<0, 1, 2, 3>(left, right, panels.pitch, panels.depth, here);
  }
}

}  // namespace ag
