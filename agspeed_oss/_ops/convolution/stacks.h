// GEMMs on small fp32 matrices that a routine has packed itself. The narrower the result, the more rows its
// micro-kernel has, so that 16 filters keep the multipliers as busy as 64 do.

namespace ag {

#define AG_UNROLLED(name, count) _Pragma("GCC unroll 16") for (int name = 0; name < count; ++name)

// A matrix whose columns are cut into vectors. A stack has one of those from each line.
struct Stacks {
  f32* data;
  i64 stack;  // from one to the next

  Stacks at(i64 line, i64 column) const { return {data + u64(column) / W * stack + line * W, stack}; }
};

constexpr int MOST_STACKS = 3;

// Calls `body(first column, how many)` for as many stacks as one register tile spans.
template <class Body>
AG_INLINE void for_stacks(i64 columns, Body body) {
  for (i64 column = 0, width; column < columns; column += width) {
    const i64 left = columns - column;
    width = least(left, pieces(left, W) == 4 ? 2 * W : MOST_STACKS * W);
    body(column, width);
  }
}

constexpr int tile_rows(int stacks) { return stacks == 1 || W == 4 ? W : W / 2; }

template <bool ACROSS, int V>
__attribute__((noinline)) static void stack_tiles(const Stacks left, const Stacks right, i64 rows, i64 depth,
                                                  const Stacks out, bool accumulate) {
  constexpr int R = tile_rows(V);
  for (i64 row = 0; row < rows; row += R) {
    f32x sums[R][V];
    AG_UNROLLED(r, R) AG_UNROLLED(v, V) sums[r][v] = f32x{};
    const f32* factors = right.data;
    for (i64 done = 0; done < depth; done += ACROSS ? depth : W) {
      const f32* from = ACROSS ? left.at(0, row).data + u64(row) % W : left.at(row, done).data;
      for (i64 steps = ACROSS ? depth : least(W, depth - done); steps--; from += ACROSS ? W : 1, factors += W)
        AG_UNROLLED(r, R) AG_UNROLLED(v, V) {
          const f32x number = splat(from[ACROSS ? r : r * W]), line = load_floats(factors + v * right.stack);
          // A number that is used once is best broadcast by the multiplication itself.
          sums[r][v] = V == 1 ? sums[r][v] + number * line : multiply_add(sums[r][v], number, line);
        }
    }
    f32* to = out.data + row * W;
    if (accumulate) AG_UNROLLED(v, V) AG_UNROLLED(r, R) sums[r][v] += load_floats(to + v * out.stack + r * W);
    AG_UNROLLED(v, V) AG_UNROLLED(r, R) store_floats(to + v * out.stack + r * W, sums[r][v]);
  }
}

// The left operand's lines are rows, or if it lies `ACROSS`, steps in depth. Rows are rounded up to W at most.
template <bool ACROSS>
AG_INLINE void multiply_stacks(Stacks left, Stacks right, i64 rows, i64 columns, i64 depth, Stacks out,
                               bool accumulate) {
  static constexpr decltype(&stack_tiles<ACROSS, 1>) TILES[] = {stack_tiles<ACROSS, 1>, stack_tiles<ACROSS, 2>,
                                                               stack_tiles<ACROSS, MOST_STACKS>};
  TILES[pieces(columns, W) - 1](left, right, rows, depth, out, accumulate);
}

// The scratch memory holds what all workers share, and then each one's own.
template <class Problem, class Shared, class Own>
struct Memory {
  const Problem& p;
  Scratch scratch;
  const Shared shared{p, scratch};
  const i64 own_bytes = bytes_for<Own>(p);

  i64 bytes() const { return scratch.used + p.workers * own_bytes; }
  Own own(i64 worker) const {
    Scratch part{scratch.memory + scratch.used + worker * own_bytes};
    return Own(p, part);
  }
};

// Sums what the parts of a gradient have left one after another, always in the same order.
static void add_up(const f32* partials, i64 parts, i64 size, i64 workers, Stored* out) {
  const i64 length = round_up(pieces(size, 4 * workers), W);
  share_out(pieces(size, length), workers, [&](i64 task, i64) {
    for_vectors(least(length, size - task * length), [&](i64 at, int lanes) AG_ALWAYS {
      f32x sum{};
      for (i64 part = 0; part < parts; ++part) sum += read(partials + part * size + task * length + at, 1, lanes);
      store<Element>(out + task * length + at, 1, lanes, sum);
    });
  });
}

}  // namespace ag
