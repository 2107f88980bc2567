// Attention's backward pass. Follows attention.h.

namespace ag {

struct Gradients {
  Stored *query, *key, *value, *mask;
};

// A task's share of the gradients of the keys, followed by that of the values.
static i64 sums_size(const Attention& p) { return round_up(p.keys, ROWS) * p.widest(); }

static void write_sums(const Task& task, const f32* sums, i64 first, i64 count, const Gradients& out) {
  const Attention& p = task.p;
  write_rows(sums + first * p.widest(), p.widest(), count, p.width, nullptr,
             p.extra[1].at(out.key, task.batch, task.key_head, first), p.extra[1].row_stride);
  write_rows(sums + sums_size(p) + first * p.widest(), p.widest(), count, p.value_width, nullptr,
             p.extra[2].at(out.value, task.batch, task.key_head, first), p.extra[2].row_stride);
}

struct Backward : Pass {
  u32 *values_as_columns, *keys_as_depth, *block_as_depth, *strips;
  f32 *weight_gradients, *own_sums;
  Stored *weights, *score_gradients;

  Backward(const Attention& p, Scratch& scratch)
      : Pass(p, scratch),
        values_as_columns(scratch.take<u32>(Panels::size(words(p.value_width), p.keys))),
        keys_as_depth(scratch.take<u32>(Panels::size(words(p.keys), p.width))),
        block_as_depth(scratch.take<u32>(Panels::size(words(p.block_queries), widest))),
        strips(scratch.take<u32>(same<Stored, f32> ? 0 : Strips::size(words(p.block_queries), p.keys))),
        weight_gradients(scratch.take<f32>(ROWS * pitch)),
        own_sums(scratch.take<f32>(p.parts > 1 ? 0 : 2 * sums_size(p))),
        weights(scratch.take<Stored>(p.block_queries * pitch)),
        score_gradients(scratch.take<Stored>(p.block_queries * pitch)) {}

  void run(const Inputs& in, const Stored* grad, const Task& task, f32* sums, const Gradients& out) const {
    const i64 used = find_spans(in, task);
    const Matrix key_matrix = p.key.matrix(used, p.width);
    const Stored *key = p.key.at(in.key, task.batch, task.key_head),
                 *value = p.value.at(in.value, task.batch, task.key_head);
    const Panels keys = as_columns(key_matrix, key, keys_as_columns),
                 deep_keys = as_depth(key_matrix, key, keys_as_depth);
    const Panels values = as_columns(p.value.matrix(used, p.value_width), value, values_as_columns);
    __builtin_memset(sums, 0, 2 * sums_size(p) * sizeof(f32));

    const bool may_skip = is_all_finite(key, p.width, used, p.key.row_stride) &&
                          is_all_finite(value, p.value_width, used, p.value.row_stride);
    const Task next = task.next();
    ahead = {{task.key_rows(p.extra[1], out.key, p.width), task.key_rows(p.extra[2], out.value, p.value_width),
              next.key_rows(p.key, in.key, p.width), next.key_rows(p.value, in.value, p.value_width),
              next.query_rows(p.query, in.query, p.width), next.query_rows(p.out, grad, p.value_width),
              next.query_rows(p.extra[0], out.query, p.width)}};
    const Span* next_span = spans;
    task.for_blocks([&](const Queries& dealt) {
      const Queries block = may_skip ? without_idle_ends(in, grad, dealt, out) : dealt;
      const Span* span = next_span + (block.first - dealt.first) / ROWS;
      next_span += pieces(dealt.count, ROWS);
      if (!block.count) return;
      Span whole = *span;
      for (i64 n = 1; n < pieces(block.count, ROWS); ++n) whole = whole.with(span[n]);
      for (i64 row = 0; row < block.count; row += ROWS, ++span) {
        const Queries queries = block.strip(row);
        compare(as_strip(p.query.matrix(queries.count, p.width), queries.in(p.query, in.query)), keys, *span,
                scores);
        compare(as_strip(p.out.matrix(queries.count, p.value_width), queries.in(p.out, grad)), values, *span,
                weight_gradients);
        through_softmax(in, queries, *span, whole, row * pitch, out.mask);
        mix(score_gradients + row * pitch, queries.count, deep_keys, *span);
        write_rows(results, widest, queries.count, p.width, nullptr, queries.in(p.extra[0], out.query),
                   p.extra[0].row_stride);
      }
      add_transposed(score_gradients, whole, p.query.matrix(block.count, p.width), block.in(p.query, in.query),
                     sums);
      add_transposed(weights, whole, p.out.matrix(block.count, p.value_width), block.in(p.out, grad),
                     sums + sums_size(p));
    });
  }

  // A query whose result has a gradient of zeros, as a padded one has, gets zeros and adds nothing to any key.
  // This writes those zeros for such strips at either end of the block, and returns the rest.
  Queries without_idle_ends(const Inputs& in, const Stored* grad, Queries block, const Gradients& out) const {
    const auto skips = [&](const Queries& strip) {
      for (i64 r = 0; r < strip.count; ++r)
        if (!is_all_zeros(strip.in(p.out, grad, r), p.value_width)) return false;
      if (!is_all_finite(strip.in(p.query, in.query), p.width, strip.count, p.query.row_stride)) return false;
      for (i64 r = 0; r < strip.count; ++r)
        if (in.mask && !is_all_below_infinity(in.mask_row(p, strip, r), p.keys)) return false;
      for (i64 r = 0; r < strip.count; ++r) {
        fill<Element>(strip.in(p.extra[0], out.query, r), 0, p.width, f32x{});
        if (out.mask) fill<Element>(strip.in(p.extra[3], out.mask, r), 0, p.keys, f32x{});
      }
      return true;
    };
    i64 begin = 0, end = pieces(block.count, ROWS) * ROWS;
    while (begin < end && skips(block.strip(end - ROWS))) end -= ROWS;
    while (begin < end && skips(block.strip(begin))) begin += ROWS;
    return block.part(begin, least(end, block.count) - begin);
  }

  // Fills `whole` in rows of `weights` and `score_gradients`, from `place` on.
  void through_softmax(const Inputs& in, const Queries& queries, Span span, Span whole, i64 place,
                       Stored* for_mask) const {
    const f32 scale = p.scale, kept_scale = p.kept_scale;
    f32x largest[ROWS];
    f32 shares[ROWS], means[ROWS];
    score_rows(in, queries, span, largest);
    for (i64 r = 0; r < queries.count; ++r) {
      const Dropout dropout(p, in.kept, queries, r);
      const Span seen = span.of(p, queries.first + r);
      const f32x shift = largest[r];
      f32 *row = scores + r * pitch + seen.begin, *gradients = weight_gradients + r * pitch + seen.begin;
      f32x sum{}, moment{};
      either_way(in.kept, [&](bool drops) AG_ALWAYS {
        for_vectors(seen.size(), [&](i64 at, int lanes) AG_ALWAYS {
          const f32x weight = fast_exp(load_floats(row + at) - shift);
          f32x gradient = first_lanes(load_floats(gradients + at), lanes, f32x{});
          const Mask kept = drops ? dropout.keeps(seen.begin + at) : splat(-1);
          if (drops) gradient = select(kept, gradient * kept_scale, f32x{});
          sum += weight, moment += weight * gradient;
          store_floats(row + at, select(kept, weight, -weight));  // the sign remembers the mask
          if (drops || lanes < W) store_floats(gradients + at, gradient);
        });
      });
      const f32 total = sum_of(sum);
      shares[r] = total == 0 ? 1 : 1 / total, means[r] = sum_of(moment) * shares[r];
    }
    for (i64 r = 0; r < queries.count; ++r, place += pitch) {
      const Span seen = span.of(p, queries.first + r);
      const f32 *row = scores + r * pitch, *gradients = weight_gradients + r * pitch;
      const f32 share = shares[r], mean = means[r];
      Stored *kept = weights + place, *for_gemm = score_gradients + place;
      Stored* for_bias = for_mask ? queries.in(p.extra[3], for_mask, r) : nullptr;
      for (i64 at = seen.begin; at < seen.end; at += W) {
        const f32x weight = load_floats(row + at) * share;
        const f32x for_score = abs(weight) * (load_floats(gradients + at) - mean);
        store<Element>(kept + at, 1, W, weight < 0 ? f32x{} : weight * kept_scale);
        store<Element>(for_gemm + at, 1, W, for_score * scale);
        if (for_bias) store<Element>(for_bias + at, 1, least(W, seen.end - at), for_score);
      }
      clear(kept, whole, seen);
      clear(for_gemm, whole, seen);
      if (for_bias) fill<Element>(for_bias, 0, seen.begin, f32x{}), fill<Element>(for_bias, seen.end, p.keys, f32x{});
    }
  }

  // sums[key] += the sum over the block's queries of factors[query][key] * rows[query]
  void add_transposed(const Stored* factors, Span span, const Matrix& rows, const Stored* data,
                      f32* sums) const {
    const i64 count = span.size();
    factors += span.begin, sums += span.begin * widest;
    constexpr bool in_place = same<Stored, f32>;
    const Matrix matrix = Matrix::plain(rows.lines(), pitch, count);
    const Strips left =
        in_place ? Strips{} : pack_strips(Reader(matrix, factors, 0, 0, count), rows.lines(), strips, spare);
    const Panels right = as_depth(rows, data, block_as_depth);
    for (i64 key = 0; key < count; key += ROWS) {
      // The last strip runs past the span, and those rows must not change.
      const i64 valid = least(ROWS, count - key);
      multiply(in_place ? Strip{reinterpret_cast<const u32*>(factors + key), 1, pitch} : left.strip(key), right,
               {0, right.depth}, {0, right.columns},
               valid == ROWS ? Sums{sums + key * widest, widest}.accumulating() : Sums{results, widest}, &ahead);
      for (i64 r = 0; valid < ROWS && r < valid; ++r)
        for (i64 at = 0; at < right.columns; at += W) {
          f32* sum = sums + (key + r) * widest + at;
          store_floats(sum, load_floats(sum) + load_floats(results + r * widest + at));
        }
    }
  }
};

extern "C" i64 attention_backward_prepare(Attention& p) {
  complete(p);
  return p.workers * bytes_for<Backward>(p) + (p.parts > 1 ? p.tasks() * 2 * sums_size(p) * sizeof(f32) : 0);
}

// `for_mask` may be null. It has an element for each score.
extern "C" void attention_backward(const Attention& p, char* memory, const Stored* query, const Stored* key,
                                   const Stored* value, const Stored* mask, const u8* kept,
                                   const Stored* grad, Stored* for_query, Stored* for_key, Stored* for_value,
                                   Stored* for_mask) {
  const i64 bytes = bytes_for<Backward>(p), size = sums_size(p);
  const Gradients out{for_query, for_key, for_value, for_mask};
  f32* partials = reinterpret_cast<f32*>(memory + p.workers * bytes);
  share_out(p.tasks(), p.workers, [&](i64 number, i64 worker) {
    const TilesInUse tiles;
    Scratch scratch{memory + worker * bytes};
    const Backward pass(p, scratch);
    const Task task{p, number};
    f32* sums = p.parts > 1 ? partials + number * 2 * size : pass.own_sums;
    pass.run({query, key, value, mask, kept}, grad, task, sums, out);
    if (p.parts == 1) write_sums(task, sums, 0, p.keys, out);
  });
  if (p.parts == 1) return;

  // Each task adds up some of the keys, always in the same order.
  share_out(p.tasks(), p.workers, [&](i64 number, i64) {
    const Task task{p, number};
    const i64 first = p.keys * task.part / p.parts, end = p.keys * (task.part + 1) / p.parts;
    f32* totals = partials + (number - task.part) * 2 * size;
    for (f32* sums = totals; sums < totals + 2 * size; sums += size)
      for (i64 part = 1; part < p.parts; ++part)
        for (i64 at = first * p.widest(); at < end * p.widest(); at += W)
          store_floats(sums + at, load_floats(sums + at) + load_floats(sums + part * 2 * size + at));
    write_sums(task, totals, first, end - first, out);
  });
}

AG_EXPORT(attention_backward)

}  // namespace ag
