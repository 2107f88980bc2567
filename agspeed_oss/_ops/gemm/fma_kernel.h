// The micro-kernel for vector units: the loops around the one of multiply.h, and their prefetching. Follows gemm.h.

namespace ag {

struct Fma {
  static constexpr i64 MR = ROWS, NR = COLUMN_UNIT;
  static constexpr i64 PACKING_COST = 32, PARTIAL_COST = 48, TASK_COST = 100'000;
  static constexpr i64 PACKED_ROWS = 16 * ROWS;  // at a time, of a left operand that lies across
  static constexpr i64 HIDING_DEPTH = 64;        // words; a shallower tile ends before it has fetched much

  // A block of the right operand takes 9/16 of L2, and a strip of the left one as much of L1.
  AG_COLD i64 deepest_block(const Gemm& p, i64 width) {
    const i64 step_bytes = p.left_across ? 64 : 4 * MR;
    return least(p.l2_bytes * 9 / 16 / 4 / width, p.l1_bytes * 9 / 16 / step_bytes) * 4 / sizeof(Stored);
  }

  struct Workspace {
    Packed* packed;
    u32 *left, *right;
    f32 *sums, *bias;
    Stored* spare;

    Workspace(const Gemm& p, Scratch& scratch)
        : packed(scratch.take<Packed>(1)),
          left(scratch.take<u32>(p.left_across ? Strips::size(words(p.block_depth), PACKED_ROWS)
                                               : strip_size(p.block_depth))),
          right(scratch.take<u32>(Panels::size(words(p.block_depth), p.task_columns))),
          sums(scratch.take<f32>(p.depth > p.block_depth ? p.sums_size() : ROWS * p.sums_pitch())),
          bias(scratch.take<f32>(p.sums_pitch())),
          spare(scratch.take<Stored>(2 * (most(most(p.block_depth, p.task_columns), PACKED_ROWS) + 2 * W))) {}

    void reset() const { packed->batch = -1; }
  };

  static void compute(const Gemm& p, const GemmTask& task, Workspace space);
};

static Panels right_block(const Gemm& p, const Region& region, const Stored* data, i64 start, i64 depth,
                          Fma::Workspace space) {
  if (!space.packed->change_to(region, start)) return {space.right, words(depth), region.columns};
  return p.right_across ? pack_across(Reader(p.right, data, start, region.column, region.columns), depth,
                                      space.right, space.spare)
                        : pack_transposed(Reader(p.right, data, region.column, start, depth), region.columns,
                                          space.right);
}

// The part of an operand that has `count` rows or columns from `first` on, and `depth` steps from `start` on.
static Lookahead part_of(const Matrix& matrix, bool across, const Stored* data, i64 first, i64 count, i64 start,
                         i64 depth) {
  if (!matrix.is_plain() || count <= 0 || depth <= 0) return {};
  const i64 stride = matrix.strides[3];
  data += matrix.start + matrix.place_of(across ? start : first) * stride;
  return across ? Lookahead::of(data + first, depth, stride, count) : Lookahead::of(data + start, count, stride, depth);
}

// A strip's rows of the result.
struct ResultRows {
  Stored* rows[ROWS];
  i64 stride;
  bool are_a_tile;  // they are all there, and evenly spaced

  ResultRows(Cursor& cursor, Stored* out, i64 count) : stride(cursor.matrix.strides[3]), are_a_tile(count == ROWS) {
    for (int r = 0; r < count; ++r, cursor.advance())
      rows[r] = out + cursor.offset, are_a_tile &= rows[r] == rows[0] + r * stride;
  }
};

inline void Fma::compute(const Gemm& p, const GemmTask& task, Workspace space) {
  const auto& [region, data, begin, end, partial] = task;
  const i64 pitch = p.sums_pitch(), rows_at_once = p.left_across ? PACKED_ROWS : ROWS;
  const bool in_one_block = !partial && p.depth <= p.block_depth, has_bias = data.bias && !partial;
  const bool may_sum_in_place = same<Stored, f32> && !partial && region.columns % W == 0;
  if (has_bias)
    for_vectors(region.columns, [&](i64 at, int count) AG_ALWAYS {
      store_floats(space.bias + at, load<Element>(data.bias + at, 1, count));
    });

  for (i64 start = begin; start < end || start == begin; start += p.block_depth) {
    const i64 depth = least(p.block_depth, end - start), next_depth = least(p.block_depth, end - start - depth);
    const Panels right = right_block(p, region, data.right, start, depth, space);
    const bool hides = right.depth >= HIDING_DEPTH && region.columns > PANEL;
    Reader lines(p.left, data.left, p.left_across ? 0 : region.row, start, p.left_across ? 0 : depth);
    lines.fetches = !(hides && p.left.is_plain());
    Cursor out(p.out, region.row);
    Strips strips;
    Lookaheads ahead;
    Lookahead &results = ahead.each[0], &next_left = ahead.each[1], &next_right = ahead.each[2];
    next_right = part_of(p.right, p.right_across, data.right, region.column, region.columns, start + depth, next_depth);

    for (i64 row = 0; row < region.rows; row += ROWS) {
      const i64 rows = least(ROWS, region.rows - row);
      if (row % rows_at_once == 0) {
        const bool is_last = row + rows_at_once >= region.rows;
        const i64 next = is_last ? 0 : row + rows_at_once;
        next_left = part_of(p.left, p.left_across, data.left, region.row + next,
                            least(rows_at_once, region.rows - next), is_last ? start + depth : start,
                            is_last ? next_depth : depth);
        if (p.left_across) {
          const i64 count = least(PACKED_ROWS, region.rows - row);
          strips = pack_strips(Reader(p.left, data.left, start, region.row + row, count), depth, space.left,
                               space.spare);
        }
      }
      const Strip left = p.left_across ? strips.strip(row % PACKED_ROWS)
                                       : next_strip(lines, p.left, rows, space.left, space.spare);
      const ResultRows result(out, data.out, rows);
      const bool in_place = may_sum_in_place && result.are_a_tile;
      const bool copies = !in_place && !partial && start + depth == end;
      Sums sums = in_place ? Sums{reinterpret_cast<f32*>(result.rows[0]), result.stride}
                           : Sums{(partial ? partial : space.sums) + (in_one_block ? 0 : row * pitch), pitch};
      if (start > begin) sums = sums.accumulating();
      else if (has_bias) sums.addend = space.bias;
      if (copies || (in_place && !hides)) {  // a deep tile's own stores wait for their lines at no cost
        const Stored* first = result.rows[0] + (copies ? 0 : ROWS * result.stride);
        results = Lookahead::of(first, rows, result.stride, region.columns);
      }
      multiply(left, right, {0, right.depth}, {0, region.columns}, sums, &ahead);
      for (int r = 0; copies && r < rows; ++r) epilogue(sums.to + r * pitch, nullptr, region.columns, result.rows[r]);
    }
  }
}

}  // namespace ag
