// A GEMM that does no work on lines of zeros. Follows gemm.cpp, whose loops it runs on the lines that are left.
//
// In `grad @ weight`, a row of zeros gives a row of zeros. In `grad.T @ input`, it is a step in depth that adds
// nothing. Padding gives both, and so do ignored labels and a classifier that reads one token.

namespace ag {

constexpr i64 PROBES = 32, FEWEST_HITS = 2;  // a dense GEMM pays for no more than the probes
constexpr i64 WORTH_PROBING_FROM = 1 << 21;  // multiply-adds
constexpr i64 NARROWEST = 16;                // uses of each element; with fewer, to look costs as much as to multiply
constexpr i64 LINES_PER_TASK = 64;

// An operand, as the `count` lines in which it lies.
struct Lines {
  const Stored* data;
  i64 count, stride, run;

  Lines(const Matrix& matrix, const Stored* data)
      : data(data + matrix.start), count(matrix.lines()), stride(matrix.strides[3]), run(matrix.run) {}

  bool is_zero(i64 line) const { return is_all_zeros(data + line * stride, run); }
  bool is_finite(i64 line) const { return is_all_finite(data + line * stride, run); }

  // The probes step by the golden ratio, so that they keep time with no length of a sequence.
  bool seem_sparse() const {
    i64 hits = 0;
    for (u64 probe = 1; probe <= PROBES; ++probe) hits += is_zero(u32(probe * 0x9e3779b9) * u64(count) >> 32);
    return hits >= FEWEST_HITS;
  }
};

// Lists in `live` the lines that `is_dead` denies, in order, and returns their number.
template <class Test>
static i64 list_live(i64 lines, i64 workers, i64* live, Test is_dead) {
  share_out(pieces(lines, LINES_PER_TASK), workers, [&](i64 task, i64) {
    for (i64 line = task * LINES_PER_TASK; line < least(lines, (task + 1) * LINES_PER_TASK); ++line)
      live[line] = !is_dead(line);
  });
  i64 count = 0;
  for (i64 line = 0; line < lines; ++line)
    if (live[line]) live[count++] = line;
  return count;
}

static bool are_finite(const Lines& lines, i64 workers) {
  bool are_all = true;
  share_out(pieces(lines.count, LINES_PER_TASK), workers, [&](i64 task, i64) {
    const i64 first = task * LINES_PER_TASK, count = least(LINES_PER_TASK, lines.count - first);
    if (!is_all_finite(lines.data + first * lines.stride, lines.run, count, lines.stride))
      __atomic_store_n(&are_all, false, __ATOMIC_RELAXED);
  });
  return are_all;
}

// Both of the following keep the number of tasks and shrink each, so the scratch memory suffices.

// Writes the result's rows for the rows of zeros, and returns the GEMM of the others.
static Gemm without_zero_rows(Gemm p, const Operands& data, i64* live) {
  const Lines left(p.left, data.left);
  if (!left.seem_sparse() || !are_finite(Lines(p.right, data.right), p.workers)) return p;
  const i64 count = list_live(p.rows, p.workers, live, [&](i64 row) {
    if (!left.is_zero(row)) return false;
    for_vectors(p.columns, [&, to = data.out + row * p.out.strides[3]](i64 at, int lanes) AG_ALWAYS {
      store<Element>(to + at, 1, lanes, data.bias ? load<Element>(data.bias + at, 1, lanes) : f32x{});
    });
    return true;
  });
  p.task_rows = share_of(count, p.row_parts(), MicroKernel::MR);
  p.rows = count;
  p.left.pick(live, count), p.out.pick(live, count);
  return p;
}

static Gemm without_zero_steps(Gemm p, const Operands& data, i64* live) {
  const Lines left(p.left, data.left), right(p.right, data.right);
  if (!left.seem_sparse() && !right.seem_sparse()) return p;
  const i64 count = list_live(p.depth, p.workers, live, [&](i64 step) {
    return left.is_zero(step) ? right.is_finite(step) : right.is_zero(step) && left.is_finite(step);
  });
  p.task_depth = share_of(count, p.depth_parts(), DEPTH_UNIT);
  p.block_depth = share_of(p.task_depth, parts_of(p.task_depth, p.block_depth), DEPTH_UNIT);
  p.depth = count;
  p.left.pick(live, count), p.right.pick(live, count);
  return p;
}

static i64 list_bytes(const Gemm& p) { return round_up((p.left.lines() + 1) * sizeof(i64), 64); }

extern "C" i64 sparse_gemm_prepare(Gemm& p) { return gemm_prepare(p) + list_bytes(p); }

// The operands are plain matrices, and there is one batch.
extern "C" void sparse_gemm(const Gemm& p, char* memory, const Stored* left, const Stored* right, const Stored* bias,
                            Stored* out) {
  const Operands data{left, right, bias, out};
  i64* const live = reinterpret_cast<i64*>(memory);
  const auto run = [&](const Gemm& rest) { gemm(rest, memory + list_bytes(p), left, right, bias, out); };
  if (p.rows * p.columns * p.depth < WORTH_PROBING_FROM || p.columns < NARROWEST) return run(p);
  if (!p.left_across) return run(without_zero_rows(p, data, live));
  run(p.right_across && p.rows >= NARROWEST ? without_zero_steps(p, data, live) : p);
}

AG_EXPORT(sparse_gemm)

}  // namespace ag
