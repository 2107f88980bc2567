// The micro-kernel for AMX, in bf16 and in fp32. Follows fma_kernel.h and amx_packing.h.
//
// In fp32 it sums the six largest of the nine products of two numbers' parts, which miss less than one rounding.
// AMX takes subnormals for zero, and an infinity cannot be split. So a task in which a part or a product could
// meet either is computed again by `Fma`.

namespace ag {

struct Amx {
  static constexpr i64 MR = Bands::WIDTH, NR = Bands::WIDTH;
  static constexpr i64 LEAD = PARTS == 1 ? 16 : 3;  // over `Fma`, by the units' nominal rates
  static constexpr i64 PACKING_COST = Fma::PACKING_COST * LEAD * PARTS / 2, PARTIAL_COST = Fma::PARTIAL_COST * LEAD,
                       TASK_COST = Fma::TASK_COST * LEAD;
  static constexpr i64 PACKED_ROWS = 4 * MR;  // at a time, of a left operand that lies across
  // Of a number, and of a product of two. What is flushed from a larger one is less than its rounding.
  static constexpr i32 LOWEST_EXPONENT = -100;

  // A block of the right operand takes 9/16 of L2, and a band of the left one 2/3 of L1.
  AG_COLD i64 deepest_block(const Gemm& p, i64 width) {
    return least(p.l2_bytes * 9 / 16 / width, p.l1_bytes * 2 / 3 / MR) / (2 * PARTS);
  }

  struct RightBlock : Packed {
    i32 lowest_exponent;
  };

  struct Workspace {
    RightBlock* packed;
    u32 *left, *right;
    f32* sums;
    Stored* spare;
    char* for_fma;

    Workspace(const Gemm& p, Scratch& scratch)
        : packed(scratch.take<RightBlock>(1)),
          left(scratch.take<u32>(Bands::size(p.block_depth, PACKED_ROWS))),
          right(scratch.take<u32>(Bands::size(p.block_depth, p.task_columns))),
          sums(scratch.take<f32>(p.depth > p.block_depth ? p.sums_size() : MR * p.sums_pitch())),
          spare(scratch.take<Stored>(2 * (most(most(p.block_depth, p.task_columns), PACKED_ROWS) + 2 * W))),
          for_fma(scratch.take<char>(PARTS > 1 ? bytes_for<Fma::Workspace>(p) : 0)) {}

    void reset() const { packed->batch = -1; }
  };

  static void compute(const Gemm& p, const GemmTask& task, Workspace space) {
    amx::configure();
    const bool is_done = try_to_compute(p, task, space);
    amx::release();
    if constexpr (PARTS > 1) {
      if (is_done) return;
      Scratch scratch{space.for_fma};
      const Fma::Workspace other(p, scratch);
      other.reset();
      Fma::compute(p, task, other);
    }
  }

 private:
  // Tiles 0 to 3 hold 32 by 32 sums, 4 and 5 a part of the left band, and 6 and 7 one of the right band.
  AG_INLINE void load_left(const u32* step, int part) {
    amx::load<4>(step + part * Bands::PART_WORDS, amx::SIDE);
    amx::load<5>(step + part * Bands::PART_WORDS + amx::TILE_WORDS, amx::SIDE);
  }

  AG_INLINE void load_right(const u32* step, int part) {
    amx::load<6>(step + part * Bands::PART_WORDS, amx::SIDE);
    amx::load<7>(step + part * Bands::PART_WORDS + amx::TILE_WORDS, amx::SIDE);
  }

  AG_INLINE void multiply_add() {
    amx::multiply_add<0, 4, 6>(), amx::multiply_add<1, 4, 7>();
    amx::multiply_add<2, 5, 6>(), amx::multiply_add<3, 5, 7>();
  }

  __attribute__((noinline)) static void micro_kernel(const u32* left, const u32* right, i64 steps, f32* out,
                                                     i64 pitch, bool accumulate) {
    f32 *const beside = out + amx::SIDE, *const below = out + amx::SIDE * pitch, *const last = below + amx::SIDE;
    if (accumulate) {
      amx::load<0>(out, pitch), amx::load<1>(beside, pitch), amx::load<2>(below, pitch), amx::load<3>(last, pitch);
    } else {
      amx::zero<0>(), amx::zero<1>(), amx::zero<2>(), amx::zero<3>();
    }
    for (; steps--; left += Bands::STEP_WORDS, right += Bands::STEP_WORDS) {
      load_left(left, 0), load_right(right, PARTS - 1), multiply_add();
      if constexpr (PARTS > 1) {  // In this order, each product loads one part, and the right ones pass once.
        load_right(right, 1), multiply_add();
        load_left(left, 1), multiply_add();
        load_right(right, 0), multiply_add();
        load_left(left, 2), multiply_add();
        load_left(left, 0), multiply_add();
      }
    }
    amx::store<0>(out, pitch), amx::store<1>(beside, pitch), amx::store<2>(below, pitch), amx::store<3>(last, pitch);
  }

  static bool try_to_compute(const Gemm& p, const GemmTask& task, Workspace space) {
    const auto& [region, data, begin, end, partial] = task;
    const i64 pitch = p.sums_pitch(), rows_at_once = p.left_across ? PACKED_ROWS : MR;
    const bool in_one_block = !partial && p.depth <= p.block_depth;
    for (i64 start = begin; start < end || start == begin; start += p.block_depth) {
      const i64 depth = least(p.block_depth, end - start);
      const Bands left(space.left, depth), right(space.right, depth);
      if (space.packed->change_to(region, start))
        space.packed->lowest_exponent = pack_bands(p.right, p.right_across, true, data.right, region.column,
                                                   region.columns, start, depth, right.words, space.spare);
      Cursor out(p.out, region.row);
      for (i64 row = 0; row < region.rows; row += MR) {
        if (row % rows_at_once == 0) {
          const i32 one = pack_bands(p.left, p.left_across, false, data.left, region.row + row,
                                     least(rows_at_once, region.rows - row), start, depth, left.words, space.spare);
          const i32 other = space.packed->lowest_exponent;
          if (least(least(one, other), one + other) < LOWEST_EXPONENT) return false;
        }
        f32* const sums = (partial ? partial : space.sums) + (in_one_block ? 0 : row * pitch);
        for (i64 column = 0; column < region.columns; column += NR)
          micro_kernel(left.tile(row % rows_at_once), right.tile(column), left.steps, sums + column, pitch,
                       start > begin);
        if (partial || start + depth < end) continue;
        for (i64 r = 0; r < least(MR, region.rows - row); ++r, out.advance())
          epilogue(sums + r * pitch, data.bias, region.columns, data.out + out.offset);
      }
    }
    return true;
  }
};

}  // namespace ag
