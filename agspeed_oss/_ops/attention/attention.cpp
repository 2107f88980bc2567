// Attention with a mask, causality, dropout and grouped keys. Scores exist only for a few queries at a time.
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
  Heads extra[3];                      // the logarithms of the sums; or the three gradients
  i64 batches, heads, key_heads, queries, keys, width, value_width;
  i64 unmasked;  // the mask hides all later keys, as it does with padding
  i64 causal, drop_threshold, task_queries, workers;
  f64 scale, kept_scale;

  i64 visible(i64 query_end) const { return causal ? least(unmasked, query_end) : unmasked; }
  i64 pitch() const { return round_up(keys, 2 * W) + 2 * W; }
};

constexpr i64 BLOCK = 2 * BAND;  // queries whose share of the keys' gradients is added at once
constexpr f32 INFINITE = __builtin_inff();

// The same bits as `scramble` in _ops/dropout.py.
struct Dropout {
  u32 low_key, high_key, first;
  i32 threshold;

  Dropout(const Attention& p, const i64* seed, i64 batch, i64 head, i64 query) : threshold(p.drop_threshold) {
    const i64 position = ((batch * p.heads + head) * p.queries + query) * p.keys, key = seed ? *seed : 0;
    low_key = key, high_key = (key >> 32) + (position >> 32), first = position;
  }

  AG_INLINE u32x mix(u32x word) {
    word = (word ^ (word >> 16)) * 0x7feb352du;
    word = (word ^ (word >> 15)) * 0x846ca68bu;
    return word ^ (word >> 16);
  }

  AG_ALWAYS Mask keeps(i64 key) const {
    const u32x counter = lane_numbers<u32>() + u32(first + key), carry = (u32x)(counter < first);
    return (i32x)(mix(mix(counter ^ low_key) + high_key - carry) >> 1) >= threshold;
  }
};

// Turns a row of products into scores, with -inf past the first `count`, and returns the largest.
static f32x score(const Attention& p, f32* row, const Stored* mask, i64 count) {
  f32x largest = splat(-INFINITE);
  const f32x scale = splat<f32>(p.scale);
  for_vectors(count, [&](i64 at, int lanes) AG_ALWAYS {
    f32x scores = rounded_product(load_floats(row + at), scale);
    if (mask) scores += load<Element>(mask + at, 1, lanes);
    scores = first_lanes(scores, lanes, splat(-INFINITE));
    store_floats(row + at, scores);
    largest = scores > largest ? scores : largest;  // a NaN reaches the result through its own exp
  });
  largest = Reduction<f32x, maximum>{largest}.across_lanes();
  return largest == -INFINITE ? f32x{} : largest;  // a row that may see nothing gives zeros
}

AG_INLINE f32 sum_of(f32x lanes) { return Reduction<f32x, add>{f32x{}, lanes}.across_lanes()[0]; }

AG_INLINE void clear(Stored* row, i64 begin, i64 end) {
  for (i64 at = round_up(begin, W); at < end; at += W) store<Element>(row + at, 1, W, f32x{});
}

static void write_rows(const f32* sums, i64 pitch, i64 rows, i64 width, const f32* factors, Stored* to,
                       i64 stride) {
  for (i64 row = 0; row < rows; ++row)
    for_vectors(width, [&](i64 at, int count) AG_ALWAYS {
      const f32x sum = load_floats(sums + row * pitch + at);
      store<Element>(to + row * stride + at, 1, count, factors ? sum * factors[row] : sum);
    });
}

// What both passes need. Each is constructed once for each task.
struct Pass {
  const Attention& p;
  const i64 widest = round_up(most(p.width, p.value_width), W), longest = most(p.pitch(), widest);
  u32 *keys_as_columns, *strip;
  f32 *scores, *results;
  Stored* spare;

  Pass(const Attention& p, Scratch& scratch)
      : p(p),
        keys_as_columns(scratch.take<u32>(Panels::size(words(p.width), p.keys))),
        strip(scratch.take<u32>(strip_size(longest))),
        scores(scratch.take<f32>(ROWS * p.pitch())),
        results(scratch.take<f32>(ROWS * widest)),
        spare(scratch.take<Stored>(2 * (longest + 2 * W))) {}

  static Panels as_columns(const Matrix& matrix, const Stored* data, u32* to) {
    return pack_transposed(Reader(matrix, data, 0, 0, matrix.run), matrix.lines(), to);
  }

  Panels as_depth(const Matrix& matrix, const Stored* data, u32* to, i64 width = PANEL) const {
    return pack_across(Reader(matrix, data, 0, 0, matrix.run), matrix.lines(), width, to, spare);
  }

  void rows_times(const Matrix& matrix, const Stored* data, const Panels& right, i64 columns, f32* to,
                  i64 pitch) const {
    Reader reader(matrix, data, 0, 0, matrix.run);
    multiply(next_strip(reader, matrix, matrix.lines(), strip, spare), right, words(matrix.run), columns, to,
             pitch, false);
  }
};

struct Inputs {
  const Stored *query, *key, *value, *mask;
  const i64* seed;

  const Stored* mask_row(const Attention& p, i64 batch, i64 head, i64 row) const {
    return mask ? p.mask.at(mask, batch, head, row) : nullptr;
  }

  // The problem for some heads and queries, without the last keys that none of them may see.
  Attention trimmed(Attention p, i64 batch, i64 head, i64 heads, i64 query, i64 queries) const {
    if (!mask) return p;
    p.unmasked = 1;
    for (i64 h = 0; h < (p.mask.head_stride ? heads : 1); ++h)
      for (i64 q = 0; q < (p.mask.row_stride ? queries : 1); ++q) {
        const Stored* row = mask_row(p, batch, head + h, query + q);
        i64 end = p.keys;
        while (end > p.unmasked && load_one<Element>(row + end - 1)[0] == -INFINITE) --end;
        p.unmasked = end;
      }
    return p;
  }
};

struct Forward : Pass {
  u32* values_as_depth;
  Stored* weights;

  Forward(const Attention& p, Scratch& scratch)
      : Pass(p, scratch),
        values_as_depth(scratch.take<u32>(Panels::size(words(p.keys), p.value_width))),
        weights(scratch.take<Stored>(ROWS * p.pitch())) {}

  void run(const Inputs& in, i64 batch, i64 head, i64 begin, i64 end, Stored* out, f32* logarithms) const {
    const i64 key_head = head / (p.heads / p.key_heads), pitch = p.pitch(), used = p.visible(end);
    const Panels keys =
        as_columns(p.key.matrix(used, p.width), p.key.at(in.key, batch, key_head), keys_as_columns);
    const Panels values =
        as_depth(p.value.matrix(used, p.value_width), p.value.at(in.value, batch, key_head), values_as_depth);

    for (i64 first = begin; first < end; first += ROWS) {
      const i64 rows = least(ROWS, end - first), seen = p.visible(first + rows);
      rows_times(p.query.matrix(rows, p.width), p.query.at(in.query, batch, head, first), keys, seen, scores,
                 pitch);
      f32x largest[ROWS];
      f32 factors[ROWS];
      for (i64 r = 0; r < rows; ++r)
        largest[r] =
            score(p, scores + r * pitch, in.mask_row(p, batch, head, first + r), p.visible(first + r + 1));
      for (i64 r = 0; r < rows; ++r) {
        const Dropout dropout(p, in.seed, batch, head, first + r);
        const i64 count = p.visible(first + r + 1);
        f32x sum{};
        for (i64 at = 0; at < count; at += W) {
          const f32x weight = exp(load_floats(scores + r * pitch + at) - largest[r]);
          sum += weight;
          store<Element>(weights + r * pitch + at, 1, W,
                         in.seed ? select(dropout.keeps(at), weight, f32x{}) : weight);
        }
        clear(weights + r * pitch, count, seen + 1);
        const f32 found = sum_of(sum), total = found == 0 ? 1 : found;
        factors[r] = f32(p.kept_scale) / total;
        if (logarithms)
          *p.extra[0].at(logarithms, batch, head, first + r) = largest[r][0] + __builtin_logf(total);
      }
      rows_times(Matrix::plain(rows, pitch, round_up(seen, PER_WORD)), weights, values, p.value_width,
                 results, widest);
      write_rows(results, widest, rows, p.value_width, factors, p.out.at(out, batch, head, first),
                 p.out.row_stride);
    }
  }
};

struct Backward : Pass {
  u32 *values_as_columns, *keys_as_depth, *block_as_depth, *bands;
  f32 *weight_gradients, *key_sums, *value_sums;
  Stored *weights, *score_gradients;

  Backward(const Attention& p, Scratch& scratch)
      : Pass(p, scratch),
        values_as_columns(scratch.take<u32>(Panels::size(words(p.value_width), p.keys))),
        keys_as_depth(scratch.take<u32>(Panels::size(words(p.keys), p.width))),
        block_as_depth(scratch.take<u32>(Panels::size(words(BLOCK), widest))),
        bands(scratch.take<u32>(Panels::size(words(BLOCK), p.keys))),
        weight_gradients(scratch.take<f32>(ROWS * p.pitch())),
        key_sums(scratch.take<f32>(sums_size())),
        value_sums(scratch.take<f32>(sums_size())),
        weights(scratch.take<Stored>(BLOCK * p.pitch())),
        score_gradients(scratch.take<Stored>(BLOCK * p.pitch())) {}

  i64 sums_size() const { return round_up(p.keys, ROWS) * widest; }

  void run(const Inputs& in, const Stored* grad, i64 batch, i64 key_head, Stored* const (&out)[3]) const {
    const i64 pitch = p.pitch(), group = p.heads / p.key_heads;
    const Matrix key_matrix = p.key.matrix(p.unmasked, p.width);
    const Stored* key = p.key.at(in.key, batch, key_head);
    const Panels keys = as_columns(key_matrix, key, keys_as_columns),
                 deep_keys = as_depth(key_matrix, key, keys_as_depth);
    const Panels values = as_columns(p.value.matrix(p.unmasked, p.value_width),
                                     p.value.at(in.value, batch, key_head), values_as_columns);
    __builtin_memset(key_sums, 0, sums_size() * sizeof(f32));
    __builtin_memset(value_sums, 0, sums_size() * sizeof(f32));

    for (i64 head = key_head * group; head < (key_head + 1) * group; ++head) {
      for (i64 block = 0; block < p.queries; block += BLOCK) {
        const i64 end = least(block + BLOCK, p.queries), block_seen = p.visible(end);
        for (i64 first = block; first < end; first += ROWS) {
          const i64 rows = least(ROWS, end - first), seen = p.visible(first + rows),
                    place = (first - block) * pitch;
          rows_times(p.query.matrix(rows, p.width), p.query.at(in.query, batch, head, first), keys, seen,
                     scores, pitch);
          rows_times(p.out.matrix(rows, p.value_width), p.out.at(grad, batch, head, first), values, seen,
                     weight_gradients, pitch);
          through_softmax(in, batch, head, first, rows, block_seen, place);
          rows_times(Matrix::plain(rows, pitch, round_up(seen, PER_WORD)), score_gradients + place, deep_keys,
                     p.width, results, widest);
          write_rows(results, widest, rows, p.width, nullptr, p.extra[0].at(out[0], batch, head, first),
                     p.extra[0].row_stride);
        }
        add_transposed(weights, block_seen, p.out.matrix(end - block, p.value_width),
                       p.out.at(grad, batch, head, block), value_sums);
        add_transposed(score_gradients, block_seen, p.query.matrix(end - block, p.width),
                       p.query.at(in.query, batch, head, block), key_sums);
      }
    }
    write_rows(key_sums, widest, p.keys, p.width, nullptr, p.extra[1].at(out[1], batch, key_head),
               p.extra[1].row_stride);
    write_rows(value_sums, widest, p.keys, p.value_width, nullptr, p.extra[2].at(out[2], batch, key_head),
               p.extra[2].row_stride);
  }

  // Fills rows of `weights` and `score_gradients`, from `place` on, with zeros up to `seen`.
  void through_softmax(const Inputs& in, i64 batch, i64 head, i64 first, i64 rows, i64 seen,
                       i64 place) const {
    const i64 pitch = p.pitch();
    const f32 scale = p.scale, kept_scale = p.kept_scale;
    f32x largest[ROWS];
    f32 shares[ROWS], means[ROWS];
    for (i64 r = 0; r < rows; ++r)
      largest[r] =
          score(p, scores + r * pitch, in.mask_row(p, batch, head, first + r), p.visible(first + r + 1));
    for (i64 r = 0; r < rows; ++r) {
      const Dropout dropout(p, in.seed, batch, head, first + r);
      f32 *row = scores + r * pitch, *gradients = weight_gradients + r * pitch;
      f32x sum{}, moment{};
      for_vectors(p.visible(first + r + 1), [&](i64 at, int lanes) AG_ALWAYS {
        const f32x weight = exp(load_floats(row + at) - largest[r]);
        const Mask kept = in.seed ? dropout.keeps(at) : splat(-1);
        const f32x gradient =
            first_lanes(select(kept, load_floats(gradients + at) * kept_scale, f32x{}), lanes, f32x{});
        sum += weight, moment += weight * gradient;
        store_floats(row + at, select(kept, weight, -weight));  // the sign remembers the mask
        store_floats(gradients + at, gradient);
      });
      const f32 total = sum_of(sum);
      shares[r] = total == 0 ? 1 : 1 / total, means[r] = sum_of(moment) * shares[r];
    }
    for (i64 r = 0; r < rows; ++r, place += pitch) {
      const i64 count = p.visible(first + r + 1);
      for (i64 at = 0; at < count; at += W) {
        const f32x weight = load_floats(scores + r * pitch + at) * shares[r];
        const f32x gradient = load_floats(weight_gradients + r * pitch + at) - means[r];
        store<Element>(weights + place + at, 1, W, weight < 0 ? f32x{} : weight * kept_scale);
        store<Element>(score_gradients + place + at, 1, W, abs(weight) * gradient * scale);
      }
      clear(weights + place, count, seen + 1);
      clear(score_gradients + place, count, seen + 1);
    }
  }

  // sums[key] += the sum over the block's queries of factors[query][key] * rows[query]
  void add_transposed(const Stored* factors, i64 seen, const Matrix& rows, const Stored* data,
                      f32* sums) const {
    const Panels left = as_depth(Matrix::plain(rows.lines(), p.pitch(), seen), factors, bands, BAND);
    const Panels right = as_depth(rows, data, block_as_depth);
    for (i64 key = 0; key < seen; key += ROWS) {
      // The last strip runs past the keys that were packed, and those rows must not change.
      const i64 valid = least(ROWS, seen - key);
      multiply(left.strip(key), right, right.depth, right.columns,
               valid == ROWS ? sums + key * widest : results, widest, valid == ROWS);
      for (i64 r = 0; valid < ROWS && r < valid; ++r)
        for (i64 at = 0; at < right.columns; at += W) {
          f32* sum = sums + (key + r) * widest + at;
          store_floats(sum, load_floats(sum) + load_floats(results + r * widest + at));
        }
    }
  }
};

template <class Kind>
static i64 bytes_for(const Attention& p) {
  Scratch counter{nullptr};
  Kind(p, counter);
  return counter.used;
}

extern "C" i64 attention_scratch(const Attention& p) { return p.workers * bytes_for<Forward>(p); }

extern "C" void attention(const Attention& p, char* memory, const Stored* query, const Stored* key,
                          const Stored* value, const Stored* mask, const i64* seed, Stored* out,
                          f32* logarithms) {
  const i64 parts = pieces(p.queries, p.task_queries), bytes = bytes_for<Forward>(p);
  const Inputs in{query, key, value, mask, seed};
  share_out(p.batches * p.heads * parts, p.workers, [&](i64 task, i64 worker) {
    Scratch scratch{memory + worker * bytes};
    const i64 begin = task % parts * p.task_queries, end = least(begin + p.task_queries, p.queries);
    const i64 batch = task / parts / p.heads, head = task / parts % p.heads;
    const Attention trimmed = in.trimmed(p, batch, head, 1, begin, end - begin);
    Forward(trimmed, scratch).run(in, batch, head, begin, end, out, logarithms);
  });
}

extern "C" i64 attention_backward_scratch(const Attention& p) { return p.workers * bytes_for<Backward>(p); }

extern "C" void attention_backward(const Attention& p, char* memory, const Stored* query, const Stored* key,
                                   const Stored* value, const Stored* mask, const i64* seed,
                                   const Stored* grad, Stored* for_query, Stored* for_key,
                                   Stored* for_value) {
  const i64 bytes = bytes_for<Backward>(p), group = p.heads / p.key_heads;
  const Inputs in{query, key, value, mask, seed};
  share_out(p.batches * p.key_heads, p.workers, [&](i64 task, i64 worker) {
    Scratch scratch{memory + worker * bytes};
    const i64 batch = task / p.key_heads, key_head = task % p.key_heads;
    const Attention trimmed = in.trimmed(p, batch, key_head * group, group, 0, p.queries);
    Backward(trimmed, scratch).run(in, grad, batch, key_head, {for_query, for_key, for_value});
  });
}

AG_EXPORT(attention)
AG_EXPORT(attention_backward)

}  // namespace ag
