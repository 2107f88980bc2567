// Convolutions with one filter for each channel. Vectors lie along the channels.

namespace ag {

struct Depthwise {
  Matrix patches;
  Matrix pixels;   // the result; or, for the filters' gradient, the result's gradient
  Matrix filters;  // a line for each tap, with `channel_stride` between its elements
  i64 channel_stride, task_pixels, workers;

  i64 channels() const { return patches.run; }
  i64 pitch() const { return round_up(channels(), W); }
  i64 parts() const { return pieces(pixels.lines(), task_pixels); }
};

constexpr int GROUP = 4;            // vectors of channels that share the walk over the taps
constexpr i64 TASK_CHANNELS = 192;  // so that the filters and a few rows of the image stay in cache

// Calls `body(pixel's offset, visible taps, how many, patch's offset)` for each pixel of a part.
struct Tap {
  i64 in_image, in_filters;
};

template <class Body>
AG_INLINE void for_pixels(const Depthwise& p, i64 part, Body body) {
  Tap all[MOST_TAPS], some[MOST_TAPS];
  for (i64 tap = 0; tap < p.patches.taps; ++tap)
    all[tap] = {p.patches.offset_of(p.patches.shifts[tap]), tap * TASK_CHANNELS};
  const i64 first = part * p.task_pixels;
  Cursor patch(p.patches, first), pixel(p.pixels, first);
  for (i64 left = least(p.task_pixels, p.pixels.lines() - first); left--; patch.advance(), pixel.advance()) {
    i64 count = p.patches.taps;
    const bool inside = !count || patch.sees_all();
    if (!inside) {
      count = 0;
      for (i64 tap = 0; tap < p.patches.taps; ++tap)
        some[count] = all[tap], count += patch.sees(p.patches.shifts[tap]);
    }
    body(pixel.offset, inside ? all : some, count, patch.offset);
  }
}

template <int N>
struct Vectors {
  static constexpr int count = N;
};

// Calls `body(Vectors<n>, first channel, lanes in use)` over the channels.
template <class Body>
AG_INLINE void for_channels(i64 channels, Body body) {
  i64 at = 0;
  for (; at + GROUP * W <= channels; at += GROUP * W) body(Vectors<GROUP>{}, at, W);
  if (at + 2 * W <= channels) body(Vectors<2>{}, at, W), at += 2 * W;
  for (; at < channels; at += W) body(Vectors<1>{}, at, int(least(W, channels - at)));
}

#define AG_EACH_VECTOR _Pragma("GCC unroll 4") for (int v = 0; v < vectors.count; ++v)

static i64 table_size(const Depthwise& p) { return p.patches.taps * TASK_CHANNELS; }
static i64 blocks(const Depthwise& p) { return pieces(p.channels(), TASK_CHANNELS); }

extern "C" i64 depthwise_scratch(const Depthwise& p) { return blocks(p) * table_size(p) * sizeof(f32); }

extern "C" void depthwise(const Depthwise& p, f32* tables, const Stored* image, const Stored* filters,
                          const Stored* bias, Stored* out) {
  for (i64 tap = 0; tap < p.patches.taps; ++tap) {
    const Stored* from = filters + Cursor(p.filters, tap).offset;
    for_vectors(p.channels(), [&](i64 at, int count) {
      f32* to = tables + at / TASK_CHANNELS * table_size(p) + tap * TASK_CHANNELS + at % TASK_CHANNELS;
      store<Number<f32>>(to, 1, W, load<Element>(from + at * p.channel_stride, p.channel_stride, count));
    });
  }
  share_out(p.parts() * blocks(p), p.workers, [&](i64 task, i64) {
    const i64 first = task % blocks(p) * TASK_CHANNELS, channels = least(TASK_CHANNELS, p.channels() - first);
    const f32* table = tables + task % blocks(p) * table_size(p);
    for_pixels(p, task / blocks(p), [&](i64 pixel, const Tap* taps, i64 count, i64 patch) AG_ALWAYS {
      if (count)
        fetch(image + (patch + first + taps[count - 1].in_image + AHEAD * p.patches.strides[3]), channels);
      fetch(out + pixel + first + AHEAD * p.pixels.strides[3], channels);
      for_channels(channels, [&](auto vectors, i64 at, int lanes) AG_ALWAYS {
        f32x sums[GROUP];
        AG_EACH_VECTOR sums[v] = bias ? load<Element>(bias + first + at + v * W, 1, lanes) : f32x{};
        for (const Tap* tap = taps; tap < taps + count; ++tap) {
          const Stored* from = image + (patch + first + at + tap->in_image);
          AG_EACH_VECTOR
            sums[v] +=
                load<Element>(from + v * W, 1, lanes) * read(table + tap->in_filters + at + v * W, 1, W);
        }
        AG_EACH_VECTOR store<Element>(out + pixel + first + at + v * W, 1, lanes, sums[v]);
      });
    });
  });
}

extern "C" i64 depthwise_gradient_scratch(const Depthwise& p) { return p.parts() * depthwise_scratch(p); }

// Each part of the pixels has sums of its own, so the result does not depend on the threads.
extern "C" void depthwise_gradient(const Depthwise& p, f32* tables, const Stored* image, const Stored* grad,
                                   Stored* filters) {
  share_out(p.parts() * blocks(p), p.workers, [&](i64 task, i64) {
    const i64 first = task % blocks(p) * TASK_CHANNELS, channels = least(TASK_CHANNELS, p.channels() - first);
    f32* table = tables + task * table_size(p);
    __builtin_memset(table, 0, table_size(p) * sizeof(f32));
    for_pixels(p, task / blocks(p), [&](i64 pixel, const Tap* taps, i64 count, i64 patch) AG_ALWAYS {
      if (count)
        fetch(image + (patch + first + taps[count - 1].in_image + AHEAD * p.patches.strides[3]), channels);
      fetch(grad + pixel + first + AHEAD * p.pixels.strides[3], channels);
      for_channels(channels, [&](auto vectors, i64 at, int lanes) AG_ALWAYS {
        f32x factors[GROUP];
        AG_EACH_VECTOR factors[v] = load<Element>(grad + pixel + first + at + v * W, 1, lanes);
        for (const Tap* tap = taps; tap < taps + count; ++tap) {
          const Stored* from = image + (patch + first + at + tap->in_image);
          f32x* sums = reinterpret_cast<f32x*>(table + tap->in_filters + at);
          AG_EACH_VECTOR sums[v] += load<Element>(from + v * W, 1, lanes) * factors[v];
        }
      });
    });
  });
  share_out(p.patches.taps, p.workers, [&](i64 tap, i64) {
    Stored* to = filters + Cursor(p.filters, tap).offset;
    for_vectors(p.channels(), [&](i64 at, int count) {
      const f32* from =
          tables + at / TASK_CHANNELS * table_size(p) + tap * TASK_CHANNELS + at % TASK_CHANNELS;
      Reduction<f32x, add> total{f32x{}};
      for (i64 part = 0; part < p.parts(); ++part)
        total.take(read(from + part * blocks(p) * table_size(p), 1, W), W);
      store<Element>(to + at * p.channel_stride, p.channel_stride, count, total.in_each_lane());
    });
  });
}

AG_EXPORT(depthwise)
AG_EXPORT(depthwise_gradient)

}  // namespace ag
