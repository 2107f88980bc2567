// Grouped GEMMs. Follows gemm.cpp: each task is a whole GEMM of that file's, on one thread.

namespace ag {

struct Grouped {
  Gemm task;                    // the largest
  i64 groups, grouped_rows;        // the rows that the groups share out
  i64 rows, columns, workers;      // of the result, or of each of its matrices

  i64 column_parts() const { return pieces(columns, task.columns); }
  i64 row_parts(i64 count) const { return pieces(count, task.rows); }
  i64 bytes_per_worker() const { return round_up(gemm_scratch(task), 64); }
};

constexpr i64 TASKS_PER_WORKER = 2;
constexpr i64 FEWEST_ROWS = 16 * ROWS;  // in a part of a group, each of which packs its other operand anew

// There are tasks for every worker, even if one group should get all the rows.
AG_COLD i64 prepare_groups(Grouped& g) {
  g.task.columns = share_of(g.columns, parts_of(g.columns, MOST_COLUMNS), COLUMN_UNIT);
  const i64 row_parts = parts_of(TASKS_PER_WORKER * g.workers, parts_of(g.columns, g.task.columns));
  g.task.rows = least(most(share_of(g.rows, row_parts, ROWS), FEWEST_ROWS), MOST_ROWS);
  g.task.workers = 1;
  gemm_prepare(g.task);
  return g.workers * g.bytes_per_worker();
}

static Range part_of(Range whole, i64 number, i64 parts) {
  const i64 each = round_up(pieces(whole.size(), parts), ROWS);
  return {least(whole.begin + number * each, whole.end), least(whole.begin + (number + 1) * each, whole.end)};
}

// The rows behind the last group count as one more. As in a slice, an end may lie past the last row.
static Range rows_of(const Grouped& g, const i32* ends, i64 group) {
  const auto end_of = [&](i64 n) { return n < 0 ? 0 : n < g.groups ? least(ends[n], g.grouped_rows) : g.grouped_rows; };
  return {end_of(group - 1), end_of(group)};
}

static void multiply_part(const Grouped& g, char* memory, Range rows, i64 column_part, i64 depth,
                          const Stored* left, const Stored* right, Stored* out) {
  const i64 column = column_part * g.task.columns;
  Gemm p = g.task;
  p.rows = rows.size(), p.columns = least(p.columns, g.columns - column), p.depth = depth;
  out += rows.begin * g.columns + column;
  if (!depth) {
    for (i64 row = 0; row < p.rows; ++row) __builtin_memset(out + row * g.columns, 0, p.columns * sizeof *out);
  } else if (p.rows) {
    p.block_depth = least(p.block_depth, round_up(pieces(depth, pieces(depth, p.block_depth)), 32));
    left += rows.begin * (p.left_across ? 1 : p.left.strides[3]);
    right += column * (p.right_across ? 1 : p.right.strides[3]);
    gemm(p, memory, left, right, nullptr, out);
  }
}

extern "C" i64 grouped_gemm_prepare(Grouped& g) { return prepare_groups(g); }

extern "C" void grouped_gemm(const Grouped& g, char* memory, const Stored* rows, const Stored* matrices,
                                const i32* ends, Stored* out) {
  const auto row_parts = [&](i64 group) { return g.row_parts(rows_of(g, ends, group).size()); };
  i64 parts = 0;
  for (i64 group = 0; group <= g.groups; ++group) parts += row_parts(group);
  share_out(parts * g.column_parts(), g.workers, [&](i64 task, i64 worker) {
    i64 group = 0, part = task / g.column_parts();
    while (part >= row_parts(group)) part -= row_parts(group++);
    multiply_part(g, memory + worker * g.bytes_per_worker(),
                  part_of(rows_of(g, ends, group), part, row_parts(group)), task % g.column_parts(),
                  group < g.groups ? g.task.depth : 0, rows, matrices + group * g.task.right.batch_stride, out);
  });
}

AG_EXPORT(grouped_gemm)

extern "C" i64 grouped_outer_gemm_prepare(Grouped& g) { return prepare_groups(g); }

extern "C" void grouped_outer_gemm(const Grouped& g, char* memory, const Stored* left, const Stored* right,
                                      const i32* ends, Stored* out) {
  const i64 row_parts = g.row_parts(g.rows), tiles = row_parts * g.column_parts();
  share_out(g.groups * tiles, g.workers, [&](i64 task, i64 worker) {
    const i64 group = task / tiles, tile = task % tiles;
    const Range depth = rows_of(g, ends, group);
    multiply_part(g, memory + worker * g.bytes_per_worker(),
                  part_of({0, g.rows}, tile / g.column_parts(), row_parts), tile % g.column_parts(),
                  depth.size(), left + depth.begin * g.task.left.strides[3],
                  right + depth.begin * g.task.right.strides[3], out + group * g.rows * g.columns);
  });
}

AG_EXPORT(grouped_outer_gemm)

// It runs before either pass, which then trust the ends with their addresses.
extern "C" i64 check_ends_prepare(Grouped&) { return 0; }

extern "C" Failure check_ends_entry(void* const* pointers, const Grouped& g, void*) {
  const i32* ends = static_cast<const i32*>(*pointers);
  for (i64 group = 0; group < g.groups; ++group)
    if (ends[group] < (group ? ends[group - 1] : 0)) return {true, group};
  return {};
}

}  // namespace ag
