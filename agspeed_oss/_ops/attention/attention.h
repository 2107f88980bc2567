// Attention with a bias, causality, dropout and grouped keys. Scores exist only for a few queries at a time.
//
// Those are whole rows, so backward can repeat the softmax and needs nothing that forward computed. This file has
// what forward.cpp and backward.cpp share.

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

  Task next() const { return {p, least(number + 1, p.tasks() - 1)}; }

  // A head's rows, which lie too far apart for the processor to foresee.
  Lookahead key_rows(const Heads& heads, const Stored* data, i64 width) const {
    return Lookahead::of(heads.at(data, batch, key_head), p.keys, heads.row_stride, width);
  }
  Lookahead query_rows(const Heads& heads, const Stored* data, i64 width) const {
    return Lookahead::of(heads.at(data, batch, key_head * p.group()), p.queries, heads.row_stride, width);
  }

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
struct Span : Range {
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

  Dropout(const Attention& p, const u8* kept, const Queries& strip, i64 r)
      : row(kept ? kept + ((strip.batch * p.heads + strip.head) * p.queries + strip.first + r) * p.keys : nullptr),
        keys(p.keys) {}

  AG_ALWAYS Mask keeps(i64 key) const {
    return key + W <= keys ? load<Bool>(row + key, 1, W) : load<Bool>(row + key, 1, keys - key);
  }
};

// Turns a row of dot products into scores, with -inf after the span, and returns the largest.
static f32x score(const Attention& p, f32* row, const Stored* mask, Span span) {
  f32x largest = splat(-INFINITE);
  const f32x scale = splat<f32>(p.scale);
  for_vectors(span.size(), [&](i64 at, int lanes) AG_ALWAYS {
    f32x scores = rounded_product(load_floats(row + span.begin + at), scale);
    if (mask) scores += load<Element>(mask + span.begin + at, 1, lanes);
    scores = first_lanes(scores, lanes, splat(-INFINITE));
    store_floats(row + span.begin + at, scores);
    largest = scores > largest ? scores : largest;  // a NaN reaches the result through its own exp
  });
  largest = Reduction<f32x, maximum>{largest}.across_lanes();
  return largest == -INFINITE ? f32x{} : largest;  // a row that may see nothing gives zeros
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
  mutable Lookaheads ahead;  // what the next task will pack or write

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
    if (same<Stored, f32> && matrix.lines() == ROWS) return {reinterpret_cast<const u32*>(data), matrix.strides[3], 1};
    Reader reader(matrix, data, 0, 0, matrix.run);
    return next_strip(reader, matrix, matrix.lines(), strip, spare);
  }

  // Fills the span of each row with the dot products of a query, or its gradient, and the keys, or the values.
  void compare(Strip left, const Panels& right, Span span, f32* rows) const {
    multiply(left, right, {0, right.depth}, span, {rows, pitch}, &ahead);
  }

  // Turns a strip's dot products into scores, and finds each row's largest.
  AG_ALWAYS void score_rows(const Inputs& in, const Queries& queries, Span span, f32x* largest) const {
    for (i64 r = 0; r < queries.count; ++r)
      largest[r] = score(p, scores + r * pitch, in.mask_row(p, queries, r), span.of(p, queries.first + r));
  }

  // results[row] = the sum over the span of factors[row][key] * right[key]
  void mix(const Stored* factors, i64 rows, const Panels& right, Span span) const {
    const i64 depth = words(span.size());
    const Strip left = as_strip(Matrix::plain(rows, pitch, depth * PER_WORD), factors + span.begin);
    const i64 first = span.begin / PER_WORD;
    multiply(left, right, {first, first + depth}, {0, right.columns}, {results, widest}, &ahead);
  }
};

}  // namespace ag
