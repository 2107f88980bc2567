// Attention with a bias, causality, dropout and grouped keys. Scores exist only for a few queries at a time.
//
// Those are whole rows, so backward can repeat the softmax and needs nothing that forward computed.

namespace ag {

struct Heads {
  i64 batch_stride, head_stride, row_stride;

  template <class T>
  T* at(T* data, i64 batch, i64 head, i64 row = 0) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
  Matrix matrix(i64 rows, i64 run) const { return Matrix::plain(rows, row_stride, run); }
};

struct Attention {
  Heads query, key, value, mask, out;  // in backward, `out` is the result's gradient
  Heads extra[4];                      // the logarithms of the sums; or the gradients
  i64 mask_sizes[3];
  i64 batches, heads, key_heads, queries, keys, width, value_width;
  i64 causal, scales_by_width, workers;
  f64 scale, kept_scale;
  i64 parts, block_queries;  // see `Task`; `complete` chooses them

  i64 group() const { return heads / key_heads; }
  i64 tasks() const { return batches * key_heads * parts; }
  i64 widest() const { return round_up(most(width, value_width), W); }
  i64 pitch() const { return round_up(keys, 2 * W) + 3 * W; }  // odd in vectors, to spread over cache sets
};

constexpr i64 BLOCK_QUERIES = 96;  // at most; their share of the keys' gradients is added at once
constexpr i64 TASK_COST = 20;      // in queries: each task packs the keys and values anew, and has sums of its own

AG_COLD void complete(Attention& p) {
  if (p.scales_by_width) p.scale = __builtin_pow(p.width, -0.5);
  if (p.mask_sizes[0] == 1) p.mask.batch_stride = 0;
  if (p.mask_sizes[1] == 1) p.mask.head_stride = 0;
  if (p.mask_sizes[2] == 1) p.mask.row_stride = 0;

  const bool rows_differ = p.causal || p.mask.row_stride;
  const i64 key_heads = most(p.batches * p.key_heads, 1), group = most(p.heads / most(p.key_heads, 1), 1);
  const i64 most_parts = least(parts_of(4 * p.workers, key_heads), parts_of(group * p.queries, 2 * ROWS));
  Fastest<2> fastest{{&p.parts, &p.block_queries}};
  for (i64 parts = 1; parts <= most_parts; ++parts) {
    const i64 dealt_at_once = rows_differ && parts > 1 ? 2 * parts : parts;  // there and back evens them out
    const i64 wanted = share_of(group * parts_of(p.queries, BLOCK_QUERIES), 1, dealt_at_once);
    const i64 block = share_of(p.queries, parts_of(wanted, group), ROWS);
    const i64 queries = least(parts_of(group * parts_of(p.queries, block), parts) * block, group * p.queries);
    fastest.consider(queries + TASK_COST, key_heads * parts, p.workers, {parts, block});
  }
}

constexpr f32 INFINITE = __builtin_inff();

// Neighbouring queries of one head.
struct Queries {
  i64 batch, head, first, count;

  template <class T>
  T* in(const Heads& heads, T* data, i64 row = 0) const {
    return heads.at(data, batch, head, first + row);
  }
  Queries part(i64 row, i64 rows) const { return {batch, head, first + row, rows}; }
  Queries strip(i64 row) const { return part(row, least(ROWS, count - row)); }
};

// The queries that attend to one head of keys come in blocks, which are dealt out to `parts` tasks. The deal
// goes back and forth, so that the tasks are even under a causal mask too.
struct Task {
  const Attention& p;
  const i64 number, part = number % p.parts, key_head = number / p.parts % p.key_heads,
                    batch = number / p.parts / p.key_heads;

  template <class Body>
  void for_blocks(Body body) const {
    for (i64 round = 0;; ++round) {
      const i64 block = round * p.parts + (round % 2 ? p.parts - 1 - part : part);
      const i64 first = block / p.group() * p.block_queries, head = key_head * p.group() + block % p.group();
      if (first >= p.queries) return;
      body(Queries{batch, head, first, least(p.block_queries, p.queries - first)});
    }
  }
};

// The keys that some queries may see lie in here. It begins with a panel.
struct Span {
  i64 begin, end;

  Span with(Span other) const { return {least(begin, other.begin), most(end, other.end)}; }
  // For one of those queries.
  Span of(const Attention& p, i64 query) const {
    return {begin, p.causal ? most(begin, least(end, query + 1)) : end};
  }
};

// One query's row of dropout's mask, which is contiguous and has an element for each score.
struct Dropout {
  const u8* row;
  i64 keys;

  Dropout(const Attention& p, const u8* kept, i64 batch, i64 head, i64 query)
      : row(kept ? kept + ((batch * p.heads + head) * p.queries + query) * p.keys : nullptr), keys(p.keys) {}

  AG_ALWAYS Mask keeps(i64 key) const {
    return key + W <= keys ? load<Bool>(row + key, 1, W) : load<Bool>(row + key, 1, keys - key);
  }
};

// Turns a row of dot products into scores, with -inf after the span, and returns the largest.
static f32x score(const Attention& p, f32* row, const Stored* mask, Span span) {
  f32x largest = splat(-INFINITE);
  const f32x scale = splat<f32>(p.scale);
  for_vectors(span.end - span.begin, [&](i64 at, int lanes) AG_ALWAYS {
    f32x scores = rounded_product(load_floats(row + span.begin + at), scale);
    if (mask) scores += load<Element>(mask + span.begin + at, 1, lanes);
    scores = first_lanes(scores, lanes, splat(-INFINITE));
    store_floats(row + span.begin + at, scores);
    largest = scores > largest ? scores : largest;  // a NaN reaches the result through its own exp
  });
  largest = Reduction<f32x, maximum>{largest}.across_lanes();
  return largest == -INFINITE ? f32x{} : largest;  // a row that may see nothing gives zeros
}

// `exp` of a score's distance from the largest. Below e^-64 it is 0, which keeps subnormals out of the GEMMs.
AG_INLINE f32x weight_of(f32x distance) {
  const Mask vanishes = distance < -64.0f;
  return vanishes ? f32x{} : detail::exp_in_range(vanishes ? f32x{} : distance);
}

AG_INLINE bool is_all_below_infinity(const Stored* mask, i64 keys) {
  Mask found{};
  for_vectors(keys, [&](i64 at, int lanes) AG_ALWAYS { found |= ~(load<Element>(mask + at, 1, lanes) < INFINITE); });
  return is_zero(found);
}

AG_INLINE f32 sum_of(f32x lanes) { return Reduction<f32x, add>{f32x{}, lanes}.across_lanes()[0]; }

// Zeros in the vectors of `whole` that `filled` does not touch, and after them to complete a pair.
AG_INLINE void clear(Stored* row, Span whole, Span filled) {
  for (i64 at = whole.begin; at < filled.begin; at += W) store<Element>(row + at, 1, W, f32x{});
  for (i64 at = round_up(filled.end, W); at <= whole.end; at += W) store<Element>(row + at, 1, W, f32x{});
}

static void write_rows(const f32* sums, i64 pitch, i64 rows, i64 width, const f32* factors, Stored* to,
                       i64 stride) {
  for (i64 row = 0; row < rows; ++row)
    for_vectors(width, [&](i64 at, int count) AG_ALWAYS {
      const f32x sum = load_floats(sums + row * pitch + at);
      store<Element>(to + row * stride + at, 1, count, factors ? sum * factors[row] : sum);
    });
}

struct Inputs {
  const Stored *query, *key, *value, *mask;
  const u8* kept;

  const Stored* mask_row(const Attention& p, const Queries& queries, i64 row) const {
    return mask ? queries.in(p.mask, mask, row) : nullptr;
  }

  // Without the first and the last keys, where all of the queries are kept from them, as by a window or padding.
  Span span_of(const Attention& p, const Queries& queries) const {
    const i64 limit = p.causal ? least(p.keys, queries.first + queries.count) : p.keys;
    if (!mask) return {0, limit};
    Span span{limit, 0};
    for (i64 r = p.mask.row_stride ? queries.count : 1; r--;) {
      const auto hides = [&, row = mask_row(p, queries, r)](i64 at) AG_ALWAYS {
        const int lanes = least(W, limit - at);
        return is_zero(first_lanes<Mask>(load<Element>(row + at, 1, lanes) != -INFINITE, lanes, Mask{}));
      };
      i64 begin = 0, end = round_up(limit, W);
      while (end > span.end && hides(end - W)) end -= W;
      while (begin < span.begin && hides(begin)) begin += W;
      span = span.with({begin, end});
    }
    return span.begin < span.end ? Span{span.begin / PANEL * PANEL, least(span.end, limit)} : Span{0, 1};
  }
};

// What both passes need. Each is constructed once for each task.
struct Pass {
  const Attention& p;
  const i64 pitch = p.pitch(), widest = p.widest(), longest = most(pitch, widest);
  Span* spans;  // of each strip of the task, in order
  u32 *keys_as_columns, *strip;
  f32 *scores, *results;
  Stored* spare;

  Pass(const Attention& p, Scratch& scratch)
      : p(p),
        spans(scratch.take<Span>(pieces(p.group() * pieces(p.queries, p.block_queries), p.parts) *
                                 pieces(p.block_queries, ROWS))),
        keys_as_columns(scratch.take<u32>(Panels::size(words(p.width), p.keys))),
        strip(scratch.take<u32>(strip_size(longest))),
        scores(scratch.take<f32>(ROWS * pitch)),
        results(scratch.take<f32>(ROWS * widest)),
        spare(scratch.take<Stored>(2 * (longest + 2 * W))) {}

  // Returns how many keys the task needs.
  i64 find_spans(const Inputs& in, const Task& task) const {
    i64 used = 1;
    Span* span = spans;
    task.for_blocks([&](const Queries& block) {
      for (i64 row = 0; row < block.count; row += ROWS, ++span)
        *span = in.span_of(p, block.strip(row)), used = most(used, span->end);
    });
    return used;
  }

  static Panels as_columns(const Matrix& matrix, const Stored* data, u32* to) {
    return pack_transposed(Reader(matrix, data, 0, 0, matrix.run), matrix.lines(), to);
  }

  Panels as_depth(const Matrix& matrix, const Stored* data, u32* to) const {
    return pack_across(Reader(matrix, data, 0, 0, matrix.run), matrix.lines(), to, spare);
  }

  Strip as_strip(const Matrix& matrix, const Stored* data) const {
    Reader reader(matrix, data, 0, 0, matrix.run);
    return next_strip(reader, matrix, matrix.lines(), strip, spare);
  }

  // Fills the span of each row with the dot products of a query, or its gradient, and the keys, or the values.
  void compare(Strip left, const Panels& right, Span span, f32* rows) const {
    for (i64 column = span.begin; column < span.end; column += PANEL)
      multiply_panel(left, right, right.depth, column, span.end, rows, pitch, false);
  }

  // results[row] = the sum over the span of factors[row][key] * right[key]
  void mix(const Stored* factors, i64 rows, const Panels& right, Span span) const {
    const i64 depth = words(span.end - span.begin);
    const Strip left = as_strip(Matrix::plain(rows, pitch, depth * PER_WORD), factors + span.begin);
    for (i64 column = 0; column < right.columns; column += PANEL) {
      const Panels panel{right.words + right.offset(span.begin / PER_WORD, column), depth,
                         right.columns - column};
      multiply_panel(left, panel, depth, 0, panel.columns, results + column, widest, false);
    }
  }
};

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
    const Span* span = spans;
    task.for_blocks([&](const Queries& block) {
      for (i64 row = 0; row < block.count; row += ROWS, ++span) {
        const Queries queries = block.strip(row);
        f32 factors[ROWS];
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
    for (i64 r = 0; r < queries.count; ++r)
      largest[r] = score(p, scores + r * pitch, in.mask_row(p, queries, r), span.of(p, queries.first + r));
    for (i64 r = 0; r < queries.count; ++r) {
      const Dropout dropout(p, in.kept, queries.batch, queries.head, queries.first + r);
      const Span seen = span.of(p, queries.first + r);
      const f32x shift = largest[r];
      const f32* from = scores + r * pitch;
      Stored* to = weights + r * pitch;
      f32x sum{};
      either_way(in.kept, [&](bool drops) AG_ALWAYS {
        for (i64 at = seen.begin; at < seen.end; at += W) {
          const f32x weight = weight_of(load_floats(from + at) - shift);
          sum += weight;
          store<Element>(to + at, 1, W, drops ? select(dropout.keeps(at), weight, f32x{}) : weight);
        }
      });
      clear(to, span, seen);
      const f32 found = sum_of(sum), total = found == 0 ? 1 : found;
      factors[r] = f32(p.kept_scale) / total;
      if (logarithms) *queries.in(p.extra[0], logarithms, r) = shift[0] + __builtin_logf(total);
    }
  }
};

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
    for (i64 r = 0; r < queries.count; ++r)
      largest[r] = score(p, scores + r * pitch, in.mask_row(p, queries, r), span.of(p, queries.first + r));
    for (i64 r = 0; r < queries.count; ++r) {
      const Dropout dropout(p, in.kept, queries.batch, queries.head, queries.first + r);
      const Span seen = span.of(p, queries.first + r);
      const f32x shift = largest[r];
      f32 *row = scores + r * pitch + seen.begin, *gradients = weight_gradients + r * pitch + seen.begin;
      f32x sum{}, moment{};
      either_way(in.kept, [&](bool drops) AG_ALWAYS {
        for_vectors(seen.end - seen.begin, [&](i64 at, int lanes) AG_ALWAYS {
          const f32x weight = weight_of(load_floats(row + at) - shift);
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
    const i64 count = span.end - span.begin;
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
               right.depth, right.columns, valid == ROWS ? sums + key * widest : results, widest, valid == ROWS);
      for (i64 r = 0; valid < ROWS && r < valid; ++r)
        for (i64 at = 0; at < right.columns; at += W) {
          f32* sum = sums + (key + r) * widest + at;
          store_floats(sum, load_floats(sum) + load_floats(results + r * widest + at));
        }
    }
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

AG_EXPORT(attention)
AG_EXPORT(attention_backward)

}  // namespace ag
