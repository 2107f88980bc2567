// Convolutions with one filter for each channel. Vectors lie along the channels.
//
// The work is cut into boxes of pixels. One vector of the pixels that a box sees is copied into slabs, which
// stay in the L1 cache. They have the padding as zeros, and each has one phase of the stride. So a tap is a
// fixed distance in them, whatever the geometry, and a box is one long row with a few gaps.

namespace ag {

// How a box lies in an image: as slabs, each a grid of pixels in one plane.
struct Slabs {
  i64 sizes[3], steps[3];  // of the image; and from one place in the grid to the next
  i64 rows, columns, length, count;
  const i64 (*corners)[3];  // of each slab, in the first box

  i64 places() const { return count * length; }
};

struct Tap {
  i64 in_slabs, in_filter;
};

struct Depthwise {
  Slabs seen, owned;
  const Tap* taps;
  const i64* first_taps;  // for each owned slab, and then their number
  i64 images, channels, filter_size, pitch;
  i64 boxes_along[3];
  i64 workers;
  i64 task_boxes, task_channels;  // `cut` chooses these

  i64 boxes() const { return images * boxes_along[0] * boxes_along[1] * boxes_along[2]; }
  i64 box_parts() const { return pieces(boxes(), task_boxes); }
  i64 channel_parts() const { return pieces(channels, task_channels); }
  i64 table_size() const { return pieces(task_channels, W) * filter_size; }
};

constexpr i64 TASK_CHANNELS = 160, UNIT = 16;  // so that two boxes stay in the L2 cache; and the widest vector
constexpr i64 MOST_TASK_BOXES = 16;            // more would lose precision in the gradient's sums

AG_COLD void cut(Depthwise& p) {
  Fastest<2> fastest{{&p.task_boxes, &p.task_channels}};
  for (i64 box_parts = p.workers; box_parts <= 4 * p.workers; box_parts *= 2) {
    const i64 count = share_of(p.boxes(), box_parts * parts_of(p.boxes(), box_parts * MOST_TASK_BOXES), 1);
    for (i64 channel_parts = 1; channel_parts <= 4; ++channel_parts) {
      const i64 width = share_of(p.channels, channel_parts * parts_of(p.channels, TASK_CHANNELS), UNIT);
      const i64 tasks = parts_of(p.boxes(), count) * parts_of(p.channels, width);
      // A task's first box is not fetched ahead, and finding a box's pixels is worth a vector.
      fastest.consider((count + 0.5) * (width + UNIT), tasks, p.workers, {count, width});
    }
  }
}

constexpr int RUN = 12;  // places at a time, as in depthwise.py

struct Box {
  i64 image, origin[3];

  Box(const Depthwise& p, i64 number) {
    const i64 extents[] = {1, p.owned.rows, p.owned.columns};
    for (int d = 2; d >= 0; --d) origin[d] = number % p.boxes_along[d] * extents[d], number /= p.boxes_along[d];
    image = number;
  }

  i64 pixel(const Slabs& slabs, const i64* corner, i64 (&at)[3]) const {
    for (int d = 0; d < 3; ++d) at[d] = corner[d] + origin[d] * slabs.steps[d];
    return ((image * slabs.sizes[0] + at[0]) * slabs.sizes[1] + at[1]) * slabs.sizes[2] + at[2];
  }

  // The pixel for each place. Gaps, and places off the image, are at `outside`.
  template <class T>
  void find(const Depthwise& p, const Slabs& slabs, T* data, T* outside, T** found) const {
    for (i64 place = 0; place < slabs.places(); ++place) found[place] = outside;
    for (i64 slab = 0; slab < slabs.count; ++slab, found += slabs.length) {
      i64 at[3];
      const i64 first = pixel(slabs, slabs.corners[slab], at);
      const auto before = [&](int d, i64 edge) { return pieces(most(edge - at[d], 0), slabs.steps[d]); };
      const i64 left = before(2, 0), right = least(before(2, slabs.sizes[2]), slabs.columns);
      const i64 bottom = u64(at[0]) < slabs.sizes[0] ? least(before(1, slabs.sizes[1]), slabs.rows) : 0;
      for (i64 y = before(1, 0); y < bottom; ++y) {
        T *row = data + (first + y * slabs.steps[1] * slabs.sizes[2]) * p.channels, **to = found + y * p.pitch;
        for (i64 x = left, step = slabs.steps[2] * p.channels; x < right; ++x) to[x] = row + x * step;
      }
    }
  }
};

// From each pixel of a box to its like in the next one, in elements.
static i64 distance_to_next(const Depthwise& p, const Slabs& slabs, i64 box) {
  i64 at[3];
  const i64* corner = slabs.corners[0];
  return (Box(p, box + 1).pixel(slabs, corner, at) - Box(p, box).pixel(slabs, corner, at)) * p.channels;
}

// The processor cannot foresee the order of our loads. So while a box is computed, the next one is fetched a
// little at a time, in the order of memory.
struct Fetcher {
  const Stored* const* pixels;
  i64 places, distance, channels;
  i64 done = 0;

  AG_ALWAYS void advance(i64 count) {
    for (const i64 end = least(done + count, places); done < end; ++done)
      for (i64 at = 0; at < channels; at += 64 / sizeof(Stored))
        __builtin_prefetch(pixels[done] + distance + at, 0, 2);
  }
};

struct Operands {
  const Stored *seen, *filters, *bias, *partner;
  Stored* out;
};

struct Worker {
  const Depthwise& p;
  const Stored **seen, **partners;
  Stored **results, *zeros, *nowhere;
  f32x *slabs, *filters;

  Worker(const Depthwise& p, Scratch& scratch)
      : p(p),
        seen(scratch.take<const Stored*>(p.seen.places())),
        partners(scratch.take<const Stored*>(p.owned.places())),
        results(scratch.take<Stored*>(p.owned.places())),
        zeros(scratch.take<Stored>(p.task_channels)),
        nowhere(scratch.take<Stored>(p.task_channels)),
        slabs(scratch.take<f32x>(p.seen.places())),
        filters(scratch.take<f32x>(p.table_size())) {}

  void run(const Operands& data, i64 begin, i64 end, i64 channel, i64 channels, f32x* sums) const {
    __builtin_memset(zeros, 0, channels * sizeof(Stored));
    if (sums) __builtin_memset(sums, 0, p.table_size() * sizeof(f32x));
    for (i64 at = 0; data.out && at < channels; at += W)
      for (i64 tap = 0; tap < p.filter_size; ++tap)
        filters[at / W * p.filter_size + tap] =
            load<Element>(data.filters + (channel + at) * p.filter_size + tap, p.filter_size, least(W, channels - at));

    for (i64 number = begin; number < end; ++number) {
      const Box box(p, number);
      box.find<const Stored>(p, p.seen, data.seen + channel, zeros, seen);
      if (data.out) box.find(p, p.owned, data.out + channel, nowhere, results);
      if (sums) box.find<const Stored>(p, p.owned, data.partner + channel, zeros, partners);
      const i64 ahead = distance_to_next(p, p.owned, number);
      Fetcher fetchers[] = {{seen, p.seen.places(), distance_to_next(p, p.seen, number), channels},
                            {results, data.out ? p.owned.places() : 0, ahead, channels},
                            {partners, sums ? p.owned.places() : 0, ahead, channels}};
      const i64 runs = pieces(channels, W) * p.owned.places() / RUN;
      const i64 shares[] = {pieces(p.seen.places(), runs), pieces(p.owned.places(), runs)};
      const auto fetch_some = [&]() AG_ALWAYS { AG_UNROLLED(n, 3) fetchers[n].advance(shares[n > 0]); };
      for_vectors(channels, [&](i64 at, int lanes) AG_ALWAYS {
        const f32x start = data.bias ? load<Element>(data.bias + channel + at, 1, lanes) : f32x{};
        const i64 table = at / W * p.filter_size;
        one_vector(at, lanes, start, data.out ? filters + table : nullptr, sums ? sums + table : nullptr, fetch_some);
      });
    }
  }

  template <class Fetch>
  AG_ALWAYS void one_vector(i64 at, int lanes, f32x start, const f32x* filter, f32x* sums,
                            Fetch fetch_some) const {
    const Stored* const* pixels = seen;
    f32x* const copies = slabs;
    const i64 places = p.seen.places(), length = p.owned.length;
    for (i64 place = 0; place < places; ++place) copies[place] = load<Element>(pixels[place] + at, 1, lanes);

    for (i64 slab = 0; slab < p.owned.count; ++slab) {
      const Tap *first = p.taps + p.first_taps[slab], *last = p.taps + p.first_taps[slab + 1];
      for (i64 place = 0; place < length; place += RUN) {
        fetch_some();
        if (filter) {
          Stored* const* to = results + slab * length + place;
          f32x totals[RUN];
          AG_UNROLLED(n, RUN) totals[n] = start;
          for (const Tap* tap = first; tap < last; ++tap)
            AG_UNROLLED(n, RUN) totals[n] += (copies + place + tap->in_slabs)[n] * filter[tap->in_filter];
          AG_UNROLLED(n, RUN) store<Element>(to[n] + at, 1, lanes, totals[n]);
        }
        if (sums) {
          const Stored* const* from = partners + slab * length + place;
          f32x factors[RUN];
          AG_UNROLLED(n, RUN) factors[n] = load<Element>(from[n] + at, 1, lanes);
          for (const Tap* tap = first; tap < last; ++tap) {
            const f32x* row = copies + place + tap->in_slabs;
            f32x chains[] = {row[0] * factors[0], row[1] * factors[1]};
            AG_UNROLLED(n, RUN - 2) chains[n % 2] += row[n + 2] * factors[n + 2];
            sums[tap->in_filter] += chains[0] + chains[1];
          }
        }
      }
    }
  }
};

// Each task has sums of its own for the filters' gradient, so that the result does not depend on the threads.
struct Partials {
  f32x* sums;

  Partials(const Depthwise& p, Scratch& scratch)
      : sums(scratch.take<f32x>(p.box_parts() * p.channel_parts() * p.table_size())) {}
};

extern "C" i64 depthwise_prepare(Depthwise& p) {
  cut(p);
  return Memory<Depthwise, Partials, Worker>{p}.bytes();
}

// `out` is the convolution of `seen`. `for_filters` is the correlation of `seen` with `partner`, which lies
// like `out`. Either may be null. So backward reads the result's gradient once for both of its own.
extern "C" void depthwise(const Depthwise& p, char* scratch, const Stored* seen, const Stored* filters,
                          const Stored* bias, Stored* out, const Stored* partner, Stored* for_filters) {
  const Memory<Depthwise, Partials, Worker> memory{p, {scratch}};
  const i64 across = p.channel_parts(), size = p.table_size();
  share_out(p.box_parts() * across, p.workers, [&](i64 task, i64 worker) {
    const i64 box = task / across * p.task_boxes, channel = task % across * p.task_channels;
    memory.own(worker).run({seen, filters, bias, partner, out}, box, least(box + p.task_boxes, p.boxes()), channel,
                           least(p.task_channels, p.channels - channel),
                           for_filters ? memory.shared.sums + task * size : nullptr);
  });
  if (!for_filters) return;

  share_out(pieces(p.channels, W), p.workers, [&](i64 vector, i64) {
    for (i64 tap = 0; tap < p.filter_size; ++tap) {
      Reduction<f32x, add> total{f32x{}};
      for (i64 part = 0; part < p.box_parts(); ++part)
        total.take(memory.shared.sums[part * across * size + vector * p.filter_size + tap], W);
      store<Element>(for_filters + vector * W * p.filter_size + tap, p.filter_size,
                     least(W, p.channels - vector * W), total.in_each_lane());
    }
  });
}

AG_EXPORT(depthwise)

}  // namespace ag
