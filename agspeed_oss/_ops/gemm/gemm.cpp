// Batched GEMM with an optional bias: cuts it into tasks, and has a micro-kernel compute them. Follows gemm.h.
// A dense convolution is an implicit GEMM, on a matrix with taps.

namespace ag {

using MicroKernel = AG_MICRO_KERNEL;
using Workspace = MicroKernel::Workspace;

constexpr i64 MOST_COLUMNS = 512, MOST_ROWS = 1536;  // in a task; the rows are limited only if their sums are kept
constexpr i64 MOST_TASKS_EACH = 8;                   // for a worker

AG_COLD void consider_cuts(const Gemm& p, i64 width, i64 depth_parts, Fastest<4>& fastest) {
  const i64 deepest = most(MicroKernel::deepest_block(p, width) / DEPTH_UNIT, 1) * DEPTH_UNIT;
  const i64 deep = share_of(p.depth, depth_parts, DEPTH_UNIT);
  const i64 block = share_of(deep, parts_of(deep, deepest), DEPTH_UNIT);
  const i64 shared = parts_of(p.depth, deep), used = least(width, most(p.columns, 1));
  const i64 bands = most(p.batches, 1) * parts_of(p.columns, width) * shared;
  for (i64 tasks_each = 1; tasks_each <= MOST_TASKS_EACH; tasks_each *= 2) {
    const i64 row_parts = most(tasks_each * p.workers / bands, 1) * (block < p.depth ? parts_of(p.rows, MOST_ROWS) : 1);
    const i64 height = share_of(p.rows, row_parts, MicroKernel::MR), down = parts_of(p.rows, height);
    // With all of the depth in one block, a worker packs its columns once for all of its rows.
    const f64 reuses = block >= p.depth && down > p.workers ? f64(down) / p.workers : 1;
    const f64 work = rounded_product<f64>(deep, height * used + MicroKernel::PACKING_COST * (height + used / reuses));
    const f64 cost = work + MicroKernel::TASK_COST + MicroKernel::PARTIAL_COST * height * used * (shared > 1);
    fastest.consider(cost, bands * down, p.workers, {height, used, deep, block});
  }
}

// Chooses a task's rows, columns and depth, and its blocks' depth.
AG_COLD void cut(Gemm& p) {
  Fastest<4> fastest{{&p.task_rows, &p.task_columns, &p.task_depth, &p.block_depth}};
  for (i64 across = 1; across <= p.workers; across += across < 4 ? 1 : across) {  // 1, 2, 3, 4, 8, 16, ...
    const i64 width = share_of(p.columns, parts_of(p.columns, MOST_COLUMNS) * across, MicroKernel::NR);
    // The depth is shared out among a power of two of the workers, or else among all, several times over.
    for (i64 parts = 1; parts < p.workers; parts *= 2) consider_cuts(p, width, parts, fastest);
    for (i64 each = 1; each <= MOST_TASKS_EACH; each *= 2) consider_cuts(p, width, each * p.workers, fastest);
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
  for (i64 worker = 0; worker < p.workers; ++worker) workspace(worker).reset();
  share_out(p.tiles() * parts, p.workers, [&](i64 task, i64 worker) {
    const i64 tile = task % p.tiles(), part = task / p.tiles(), begin = part * p.task_depth;
    const Region region(p, tile);
    f32* const partial = parts > 1 ? partials + (tile * parts + part) * p.sums_size() : nullptr;
    MicroKernel::compute(p, {region, data.of(p, region), begin, least(begin + p.task_depth, p.depth), partial},
                         workspace(worker));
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
