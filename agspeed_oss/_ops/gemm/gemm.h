// What a GEMM's driver, in gemm.cpp, shares with its micro-kernels. Follows tiles.h.
//
// A micro-kernel is a type with these members. `Fma` and `Amx` are the two that we have.
//
//   MR, NR                        a task's rows and columns are multiples of these
//   PACKING_COST, PARTIAL_COST    in multiply-adds: to pack one element, and to pass one partial sum through memory
//   TASK_COST                     likewise, to hand out a task
//   deepest_block(p, width)       the depth for which the packed operands of so many columns stay in cache
//   Workspace(p, scratch)         one worker's memory; `reset()` precedes each GEMM
//   compute(p, task, workspace)   packs the operands, multiplies them, and writes the result with its bias

namespace ag {

constexpr i64 DEPTH_UNIT = 32;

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
  i64 sums_pitch() const { return round_up(task_columns, 32) + W; }
  i64 sums_size() const { return round_up(task_rows, ROWS) * sums_pitch(); }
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

// Sums over [begin, end) of the depth. With `partial`, they stay there, and else they go to the result.
struct GemmTask {
  const Region& region;
  Operands data;
  i64 begin, end;
  f32* partial;
};

// Which block of the right operand a worker has packed. Its next task often needs the same one.
struct Packed {
  i64 batch, column, start;

  // Returns whether the block must be packed.
  bool change_to(const Region& region, i64 depth_start) {
    if (batch == region.batch && column == region.column && start == depth_start) return false;
    *this = {region.batch, region.column, depth_start};
    return true;
  }
};

}  // namespace ag
