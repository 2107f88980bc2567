// Batched GEMM with an optional bias: the loops around the micro-kernel of tiles.h, and the epilogue.
// A dense convolution is an implicit GEMM, on a matrix with taps.

namespace ag {

struct Gemm {
  Matrix left, right, out;
  i64 left_across, right_across;  // whether the operand's lines are steps in depth
  i64 batches, rows, columns, depth;
  i64 bias_batch_stride, workers, l1_bytes, l2_bytes;
  i64 task_rows, task_columns, task_depth, block_depth;  // `gemm_prepare` chooses these

  i64 row_parts() const { return pieces(rows, task_rows); }
  i64 column_parts() const { return pieces(columns, task_columns); }
  i64 depth_parts() const { return most(pieces(depth, task_depth), 1); }
  i64 tiles() const { return batches * row_parts() * column_parts(); }
  i64 sums_pitch() const { return round_up(task_columns, W) + W; }
  i64 sums_size() const { return round_up(task_rows, ROWS) * sums_pitch(); }
};

constexpr i64 DEPTH_UNIT = 32;
constexpr i64 MOST_COLUMNS = 512, MOST_ROWS = 1536;  // in a task; the rows are limited only if their sums are kept
// In multiply-adds: to pack one element, to pass one partial sum through memory, and to hand out a task.
constexpr i64 PACKING_COST = 32, PARTIAL_COST = 48, TASK_COST = 100'000;
constexpr i64 MOST_TASKS_EACH = 8;  // for a worker

// A block of the right operand takes 9/16 of L2, and a strip of the left one as much of L1.
AG_COLD i64 deepest_block(const Gemm& p, i64 width) {
  const i64 step_bytes = p.left_across ? 64 : 4 * ROW_UNIT;
  const i64 fitting = least(p.l2_bytes * 9 / 16 / 4 / width, p.l1_bytes * 9 / 16 / step_bytes);
  return most(fitting * 4 / sizeof(Stored) / DEPTH_UNIT, 1) * DEPTH_UNIT;
}

AG_COLD void consider_cuts(const Gemm& p, i64 width, i64 depth_parts, Fastest<4>& fastest) {
  const i64 deep = share_of(p.depth, depth_parts, DEPTH_UNIT);
  const i64 block = share_of(deep, parts_of(deep, deepest_block(p, width)), DEPTH_UNIT);
  const i64 shared = parts_of(p.depth, deep), used = least(width, most(p.columns, 1));
  const i64 bands = most(p.batches, 1) * parts_of(p.columns, width) * shared;
  for (i64 tasks_each = 1; tasks_each <= MOST_TASKS_EACH; tasks_each *= 2) {
    const i64 row_parts = most(tasks_each * p.workers / bands, 1) * (block < p.depth ? parts_of(p.rows, MOST_ROWS) : 1);
    const i64 height = share_of(p.rows, row_parts, ROW_UNIT), down = parts_of(p.rows, height);
    // With all of the depth in one block, a worker packs its columns once for all of its rows.
    const f64 reuses = block >= p.depth && down > p.workers ? f64(down) / p.workers : 1;
    const f64 work = rounded_product<f64>(deep, height * used + PACKING_COST * (height + used / reuses));
    const f64 cost = work + TASK_COST + PARTIAL_COST * height * used * (shared > 1);
    fastest.consider(cost, bands * down, p.workers, {height, used, deep, block});
  }
}

// Chooses a task's rows, columns and depth, and its blocks' depth.
AG_COLD void cut(Gemm& p) {
  Fastest<4> fastest{{&p.task_rows, &p.task_columns, &p.task_depth, &p.block_depth}};
  for (i64 across = 1; across <= p.workers; across += across < 4 ? 1 : across) {  // 1, 2, 3, 4, 8, 16, ...
    const i64 width = share_of(p.columns, parts_of(p.columns, MOST_COLUMNS) * across, COLUMN_UNIT);
    // The depth is shared out among a power of two of the workers, or else among all, several times over.
    for (i64 parts = 1; parts < p.workers; parts *= 2) consider_cuts(p, width, parts, fastest);
    for (i64 each = 1; each <= MOST_TASKS_EACH; each *= 2) consider_cuts(p, width, each * p.workers, fastest);
  }
}

constexpr i64 PACKED_ROWS = 16 * ROWS;  // at a time, of a left operand that lies across
constexpr i64 HIDING_DEPTH = 64;        // words; a shallower tile ends before it has fetched much

// Which block of the right operand a worker has packed. Its next task often needs the same one.
struct Packed {
  i64 batch, column, start;
  Panels panels;
};

struct Workspace {
  Packed* packed;
  u32 *left, *right;
  f32* sums;
  Stored* spare;

  Workspace(const Gemm& p, Scratch& scratch)
      : packed(scratch.take<Packed>(1)),
        left(scratch.take<u32>(p.left_across ? Strips::size(words(p.block_depth), PACKED_ROWS)
                                             : strip_size(p.block_depth))),
        right(scratch.take<u32>(Panels::size(words(p.block_depth), p.task_columns))),
        sums(scratch.take<f32>(p.depth > p.block_depth ? p.sums_size() : ROWS * p.sums_pitch())),
        spare(scratch.take<Stored>(2 * (most(most(p.block_depth, p.task_columns), PACKED_ROWS) + 2 * W))) {}
};

// The part of the result that one task computes, alone or with others that share out the depth.
//
// Neighbouring tasks go to one worker. They have the same band of rows, which it has just made or will soon
// read, and within that the same columns, which it then packs once.
struct Region {
  i64 batch, row, rows, column, columns;

  Region(const Gemm& p, i64 tile) {
    const i64 down = p.row_parts(), across = p.column_parts(), band = pieces(down, p.workers);
    batch = tile / (down * across), tile %= down * across;
    const i64 first = tile / (band * across) * band, height = least(band, down - first);
    tile -= first * across;
    row = (first + tile % height) * p.task_rows, rows = least(p.task_rows, p.rows - row);
    column = tile / height * p.task_columns, columns = least(p.task_columns, p.columns - column);
  }
};

struct Operands {
  const Stored *left, *right, *bias;
  Stored* out;

  Operands of(const Gemm& p, const Region& region) const {
    return {left + region.batch * p.left.batch_stride, right + region.batch * p.right.batch_stride,
            bias ? bias + region.batch * p.bias_batch_stride + region.column : nullptr,
            out + region.batch * p.out.batch_stride + region.column};
  }
};

// Adds the bias to a row of finished sums, and rounds them into the result.
AG_INLINE void epilogue(const f32* sums, const Stored* bias, i64 columns, Stored* to) {
  for_vectors(columns, [&](i64 at, int count) AG_ALWAYS {
    const f32x sum = load_floats(sums + at);
    store<Element>(to + at, 1, count, bias ? sum + load<Element>(bias + at, 1, count) : sum);
  });
}

static Panels right_block(const Gemm& p, const Region& region, const Stored* data, i64 start, i64 depth,
                          Workspace space) {
  Packed& packed = *space.packed;
  if (packed.batch != region.batch || packed.column != region.column || packed.start != start) {
    packed = {region.batch, region.column, start};
    packed.panels = p.right_across ? pack_across(Reader(p.right, data, start, region.column, region.columns),
                                                 depth, space.right, space.spare)
                                   : pack_transposed(Reader(p.right, data, region.column, start, depth),
                                                     region.columns, space.right);
  }
  return packed.panels;
}

// The part of an operand that has `count` rows or columns from `first` on, and `depth` steps from `start` on.
static Lookahead part_of(const Matrix& matrix, bool across, const Stored* data, i64 first, i64 count, i64 start,
                         i64 depth) {
  if (!matrix.is_plain() || count <= 0 || depth <= 0) return {};
  const i64 stride = matrix.strides[3];
  data += matrix.start + matrix.place_of(across ? start : first) * stride;
  return across ? Lookahead::of(data + first, depth, stride, count) : Lookahead::of(data + start, count, stride, depth);
}

// Sums over [begin, end) of the depth. With `partial`, they stay there, and else they go to the result.
static void compute(const Gemm& p, const Region& region, Operands data, i64 begin, i64 end,
                    Workspace space, f32* partial) {
  const i64 pitch = p.sums_pitch(), rows_at_once = p.left_across ? PACKED_ROWS : ROWS;
  const bool in_one_block = !partial && p.depth <= p.block_depth;
  for (i64 start = begin; start < end || start == begin; start += p.block_depth) {
    const i64 depth = least(p.block_depth, end - start), next_depth = least(p.block_depth, end - start - depth);
    const bool finishes = !partial && start + depth == end;
    const Panels right = right_block(p, region, data.right, start, depth, space);
    const bool hides = right.depth >= HIDING_DEPTH && region.columns > PANEL;
    Reader lines(p.left, data.left, p.left_across ? 0 : region.row, start, p.left_across ? 0 : depth);
    lines.fetches = !(hides && p.left.is_plain());
    Cursor out(p.out, region.row);
    Strips strips;
    Lookahead results{}, next_left;
    Lookahead next_right =
        part_of(p.right, p.right_across, data.right, region.column, region.columns, start + depth, next_depth);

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
      f32* sums = (partial ? partial : space.sums) + (in_one_block ? 0 : row * pitch);
      Stored* to[ROWS];
      for (int r = 0; finishes && r < rows; ++r, out.advance()) to[r] = data.out + out.offset;
      if (finishes && hides) results = Lookahead::of(to[0], rows, p.out.strides[3], region.columns);

      for (i64 column = 0; column < region.columns; column += PANEL) {
        for (int r = 0; finishes && !hides && r < rows; ++r)
          fetch(to[r] + column, least(PANEL, region.columns - column));
        Lookahead* soonest = !results.is_done() ? &results : !next_left.is_done() ? &next_left : &next_right;
        multiply_panel(left, right, right.depth, column, region.columns, sums, pitch, start > begin, soonest);
      }
      for (int r = 0; finishes && r < rows; ++r) epilogue(sums + r * pitch, data.bias, region.columns, to[r]);
    }
  }
}

static i64 gemm_scratch(const Gemm& p) {
  return p.workers * bytes_for<Workspace>(p) +
         (p.depth_parts() > 1 ? p.tiles() * p.depth_parts() * p.sums_size() * sizeof(f32) : 0);
}

extern "C" i64 gemm_prepare(Gemm& p) {
  // A cursor divides by these, and a dynamic size may be 0.
  Matrix* const matrices[] = {&p.left, &p.right, &p.out};
  for (Matrix* matrix : matrices)
    for (i64& extent : matrix->extents) extent = most(extent, 1);
  cut(p);
  return gemm_scratch(p);
}

extern "C" void gemm(const Gemm& p, char* memory, const Stored* left, const Stored* right, const Stored* bias,
                     Stored* out) {
  const Operands data{left, right, bias, out};
  const i64 parts = p.depth_parts(), bytes = bytes_for<Workspace>(p);
  f32* partials = reinterpret_cast<f32*>(memory + p.workers * bytes);
  const auto workspace = [&](i64 worker) {
    Scratch scratch{memory + worker * bytes};
    return Workspace(p, scratch);
  };
  for (i64 worker = 0; worker < p.workers; ++worker) workspace(worker).packed->batch = -1;
  share_out(p.tiles() * parts, p.workers, [&](i64 task, i64 worker) {
    const i64 tile = task % p.tiles(), part = task / p.tiles(), begin = part * p.task_depth;
    const Region region(p, tile);
    compute(p, region, data.of(p, region), begin, least(begin + p.task_depth, p.depth), workspace(worker),
            parts > 1 ? partials + (tile * parts + part) * p.sums_size() : nullptr);
  });
  if (parts == 1 || !p.tiles()) return;

  const i64 shares = least(pieces(4 * p.workers, p.tiles()), p.task_rows);
  share_out(p.tiles() * shares, p.workers, [&](i64 task, i64) {
    const i64 tile = task / shares, share = task % shares;
    const Region region(p, tile);
    const Operands here = data.of(p, region);
    for (i64 row = region.rows * share / shares; row < region.rows * (share + 1) / shares; ++row) {
      f32* sums = partials + tile * parts * p.sums_size() + row * p.sums_pitch();
      for (i64 part = 1; part < parts; ++part)
        for (i64 at = 0; at < region.columns; at += W)
          store_floats(sums + at, load_floats(sums + at) + load_floats(sums + part * p.sums_size() + at));
      epilogue(sums, here.bias, region.columns, here.out + Cursor(p.out, region.row + row).offset);
    }
  });
}

AG_EXPORT(gemm)

}  // namespace ag
