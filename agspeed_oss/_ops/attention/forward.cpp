// Attention's forward pass. Follows attention.h.

namespace ag {

struct Forward : Pass {
  u32* values_as_depth;
  Stored* weights;

  Forward(const Attention& p, Scratch& scratch)
      : Pass(p, scratch),
        values_as_depth(scratch.take<u32>(Panels::size(words(p.keys), p.value_width))),
        weights(scratch.take<Stored>(ROWS * pitch)) {}

  void run(const Inputs& in, const Task& task, Stored* out, f32* logarithms) const {
    const i64 used = find_spans(in, task);
    const Panels keys =
        as_columns(p.key.matrix(used, p.width), p.key.at(in.key, task.batch, task.key_head), keys_as_columns);
    const Panels values = as_depth(p.value.matrix(used, p.value_width),
                                   p.value.at(in.value, task.batch, task.key_head), values_as_depth);
    const Task next = task.next();
    ahead = {{next.key_rows(p.key, in.key, p.width), next.key_rows(p.value, in.value, p.value_width),
              next.query_rows(p.query, in.query, p.width), next.query_rows(p.out, out, p.value_width)}};
    const Span* span = spans;
    task.for_blocks([&](const Queries& block) {
      for (i64 row = 0; row < block.count; row += ROWS, ++span) {
        const Queries queries = block.strip(row);
        f32 factors[round_up(ROWS, W)];
        compare(as_strip(p.query.matrix(queries.count, p.width), queries.in(p.query, in.query)), keys, *span,
                scores);
        softmax(in, queries, *span, factors, logarithms);
        mix(weights, queries.count, values, *span);
        write_rows(results, widest, queries.count, p.value_width, factors, queries.in(p.out, out),
                   p.out.row_stride);
      }
    });
  }

  // Fills `weights`, which still lack each row's factor.
  void softmax(const Inputs& in, const Queries& queries, Span span, f32* factors, f32* logarithms) const {
    f32x largest[ROWS];
    f32 totals[round_up(ROWS, W)]{}, shifts[round_up(ROWS, W)]{};
    score_rows(in, queries, span, largest);
    for (i64 r = 0; r < queries.count; ++r) {
      const Dropout dropout(p, in.kept, queries, r);
      const Span seen = span.of(p, queries.first + r);
      const f32x shift = largest[r];
      const f32* from = scores + r * pitch;
      Stored* to = weights + r * pitch;
      f32x sum{};
      either_way(in.kept, [&](bool drops) AG_ALWAYS {
        for (i64 at = seen.begin; at < seen.end; at += W) {
          const f32x weight = fast_exp(load_floats(from + at) - shift);
          sum += weight;
          store<Element>(to + at, 1, W, drops ? select(dropout.keeps(at), weight, f32x{}) : weight);
        }
      });
      clear(to, span, seen);
      totals[r] = sum_of(sum), shifts[r] = shift[0];
    }
    for_vectors(queries.count, [&](i64 r, int count) AG_ALWAYS {
      const f32x found = load_floats(totals + r), total = found == 0 ? splat(1.0f) : found;
      store_floats(factors + r, f32(p.kept_scale) / total);
      if (logarithms)
        store<Number<f32>>(queries.in(p.extra[0], logarithms, r), p.extra[0].row_stride, count,
                           load_floats(shifts + r) + log(total));
    });
  }
};

extern "C" i64 attention_prepare(Attention& p) {
  complete(p);
  return p.workers * bytes_for<Forward>(p);
}

extern "C" void attention(const Attention& p, char* memory, const Stored* query, const Stored* key,
                          const Stored* value, const Stored* mask, const u8* kept, Stored* out,
                          f32* logarithms) {
  const i64 bytes = bytes_for<Forward>(p);
  share_out(p.tasks(), p.workers, [&](i64 task, i64 worker) {
    const TilesInUse tiles;
    Scratch scratch{memory + worker * bytes};
    Forward(p, scratch).run({query, key, value, mask, kept}, Task{p, task}, out, logarithms);
  });
}

AG_EXPORT(attention)

}  // namespace ag
