// 3x3 convolutions by minimal filtering, F(2x2, 3x3): Lavin and Gray, arXiv:1509.09308.
//
// A tile of 2x2 results sees a square of 4x4 pixels. Sums and differences take the square and the filter to
// 16 points each, where the convolution is one product for each point, in place of 36. A third dimension adds
// slices to the channels that those products sum over.

namespace ag {

static_assert(PER_WORD == 1, "the points must not be rounded to 16 bits");

constexpr int POINTS = 16, TAPS = 9;
constexpr i64 LINE = 64 / sizeof(f32);

struct Winograd {
  Matrix patches, weight;  // as for the plain product
  i64 weight_across, filters;
  i64 task_tiles, task_filters, task_channels, block_tiles, workers;

  i64 channels() const { return patches.run; }
  i64 slices() const { return patches.taps / TAPS; }
  i64 depth() const { return slices() * channels(); }
  i64 tiles_along(int d) const { return pieces(patches.extents[d], 2); }
  i64 tiles() const { return patches.extents[0] * patches.extents[1] * tiles_along(2) * tiles_along(3); }
  i64 tile_parts() const { return pieces(tiles(), task_tiles); }
  i64 filter_parts() const { return pieces(filters, task_filters); }
  i64 channel_parts() const { return pieces(channels(), task_channels); }
};

// Each transform is along one dimension. A square takes it down the columns, and then along the rows.

struct Four {
  f32x at[4];
};

AG_INLINE Four pixels_to_points(const f32x* d) {
  return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]};
}
AG_INLINE Four points_to_results(const f32x* m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }
AG_INLINE Four results_to_points(const f32x* y) { return {y[0], y[0] + y[1], y[0] - y[1], -y[1]}; }

AG_INLINE Four taps_to_points(const f32x* g) {
  return {g[0], (g[0] + g[2] + g[1]) * 0.5f, (g[0] + g[2] - g[1]) * 0.5f, g[2]};
}

AG_INLINE Four points_to_taps(const f32x* u) {
  return {u[0] + (u[1] + u[2]) * 0.5f, (u[1] - u[2]) * 0.5f, u[3] + (u[1] + u[2]) * 0.5f};
}

#define AG_UNROLLED(name, count) _Pragma("GCC unroll 4") for (int name = 0; name < count; ++name)

// Calls `get(n)` for each element of a square, and `put(n, value)` for each of the transformed one.
template <int FROM, int TO, Four (*along)(const f32x*), class Get, class Put>
AG_INLINE void transform(Get get, Put put) {
  f32x halfway[TO][FROM];
  AG_UNROLLED(x, FROM) {
    f32x column[FROM];
    AG_UNROLLED(y, FROM) column[y] = get(y * FROM + x);
    const Four done = along(column);
    AG_UNROLLED(y, TO) halfway[y][x] = done.at[y];
  }
  AG_UNROLLED(y, TO) {
    const Four done = along(halfway[y]);
    AG_UNROLLED(x, TO) put(y * TO + x, done.at[x]);
  }
}

// A matrix for each point. They lie an odd number of cache lines apart, so that they share no cache set.
struct Points {
  f32* data;
  i64 step;

  static Points of(i64 size, Scratch& scratch, i64 copies = 1) {
    const i64 step = (pieces(size + W, LINE) | 1) * LINE;
    return {scratch.take<f32>(copies * POINTS * step), step};
  }
  Points operator+(i64 offset) const { return {data + offset, step}; }
  f32* at(int point) const { return data + point * step; }
  u32* words(int point) const { return reinterpret_cast<u32*>(at(point)); }
  AG_ALWAYS f32x operator()(int point) const { return load_floats(at(point)); }
  AG_ALWAYS void operator()(int point, f32x value) const { store_floats(at(point), value); }
};

// Finds a tile's pixels. Those off the image are at `outside`.
struct Tile {
  const Winograd& p;
  i64 column, row, plane, image;

  Tile(const Winograd& p, i64 number) : p(p) {
    column = number % p.tiles_along(3) * 2, number /= p.tiles_along(3);
    row = number % p.tiles_along(2) * 2, number /= p.tiles_along(2);
    plane = number % p.patches.extents[1], image = number / p.patches.extents[1];
  }

  void find_square(const Stored* data, i64 slice, const Stored* outside,
                   const Stored* (&found)[POINTS]) const {
    const Matrix& m = p.patches;
    const i64* corner = m.shifts[slice * TAPS];
    for (int n = 0; n < POINTS; ++n) {
      const i64 at[] = {plane + corner[0], row + corner[1] + n / 4, column + corner[2] + n % 4};
      const bool inside = (u64(at[0]) < m.sizes[0]) & (u64(at[1]) < m.sizes[1]) & (u64(at[2]) < m.sizes[2]);
      found[n] = inside ? data + image * m.strides[0] + m.offset_of(at) : outside;
    }
  }

  template <class T>
  void find_results(T* data, T* outside, T* (&found)[4]) const {
    const i64* extents = p.patches.extents;
    for (int n = 0; n < 4; ++n) {
      const i64 y = row + n / 2, x = column + n % 2;
      const i64 pixel = ((image * extents[1] + plane) * extents[2] + y) * extents[3] + x;
      found[n] = y < extents[2] && x < extents[3] ? data + pixel * p.filters : outside;
    }
  }
};

// Takes `count` channels of a square of pixels to the points `to(channel)`.
template <int SIDE, Four (*along)(const f32x*), class To>
AG_INLINE void to_points(const Stored* const* pixels, i64 count, To to) {
  for_vectors(count, [&](i64 at, int lanes) AG_ALWAYS {
    transform<SIDE, 4, along>([&](int n) AG_ALWAYS { return load<Element>(pixels[n] + at, 1, lanes); },
                              to(at));
  });
}

static Stored* zeros(i64 count, Scratch& scratch) {
  Stored* line = scratch.take<Stored>(count);
  if (line) __builtin_memset(line, 0, count * sizeof(Stored));
  return line;
}

// The scratch memory holds what all workers share, and then each one's own.
template <class Shared, class Own>
struct Memory {
  const Winograd& p;
  Scratch scratch;
  const Shared shared{p, scratch};

  i64 own_bytes() const {
    Scratch counter{nullptr};
    Own(p, counter);
    return counter.used;
  }
  i64 bytes() const { return scratch.used + p.workers * own_bytes(); }
  Own own(i64 worker) const {
    Scratch part{scratch.memory + scratch.used + worker * own_bytes()};
    return Own(p, part);
  }
};

// The convolution, which also gives the image's gradient.

struct Filters {
  const Points panels;

  Filters(const Winograd& p, Scratch& scratch)
      : panels(Points::of(p.depth() * PANEL, scratch, pieces(p.filters, PANEL))) {}
  Points panel(i64 filter) const { return panels + filter / PANEL * POINTS * panels.step; }
};

struct Convolver {
  const Winograd& p;
  const i64 pitch = round_up(p.depth(), W) + W;
  const Points squares, sums;
  u32* taps;
  Stored *spare, *outside;

  Convolver(const Winograd& p, Scratch& scratch)
      : p(p),
        squares(Points::of(p.task_tiles * pitch, scratch)),
        sums(Points::of(p.task_tiles * PANEL, scratch)),
        taps(scratch.take<u32>(Panels::size(TAPS * p.depth(), PANEL))),
        spare(scratch.take<Stored>(2 * (PANEL + 2 * W))),
        outside(zeros(p.channels(), scratch)) {}

  void transform_filters(const Stored* weight, i64 first, Points to) const {
    const i64 count = least(PANEL, p.filters - first), width = round_up(count, W), channels = p.channels();
    if (p.weight_across) {
      pack_across(Reader(p.weight, weight, 0, first, count), TAPS * p.depth(), PANEL, taps, spare);
    } else {
      pack_transposed(Reader(p.weight, weight, first, 0, TAPS * p.depth()), count, taps);
    }
    for (i64 slice = 0; slice < p.slices(); ++slice) {
      const f32* from = reinterpret_cast<f32*>(taps) + slice * TAPS * channels * width;
      for (i64 at = 0; at < channels * width; at += W)
        transform<3, 4, taps_to_points>(
            [&](int n) AG_ALWAYS { return load_floats(from + n * channels * width + at); },
            to + (slice * channels * width + at));
    }
  }

  void transform_squares(const Stored* image, i64 first, i64 count) const {
    for (i64 tile = 0; tile < count; ++tile)
      for (i64 slice = 0; slice < p.slices(); ++slice) {
        const Stored* square[POINTS];
        Tile(p, first + tile).find_square(image, slice, outside, square);
        const Points to = squares + (tile * pitch + slice * p.channels());
        to_points<4, pixels_to_points>(square, p.channels(), [&](i64 at) AG_ALWAYS { return to + at; });
      }
  }

  void multiply_points(Points panel, i64 tiles, i64 filters) const {
    for (int point = 0; point < POINTS; ++point)
      for (i64 tile = 0; tile < tiles; tile += ROWS)
        multiply_panel({squares.words(point) + tile * pitch, pitch, 1},
                       {panel.words(point), p.depth(), filters, PANEL}, p.depth(), 0, filters,
                       sums.at(point) + tile * PANEL, PANEL, false);
  }

  void write(Stored* const (&results)[4], i64 tile, i64 first, i64 filters, const Stored* bias) const {
    for_vectors(filters, [&](i64 at, int lanes) AG_ALWAYS {
      const f32x shift = bias ? load<Element>(bias + first + at, 1, lanes) : f32x{};
      transform<4, 2, points_to_results>(sums + (tile * PANEL + at), [&](int n, f32x sum) AG_ALWAYS {
        if (results[n]) store<Element>(results[n] + first + at, 1, lanes, sum + shift);
      });
    });
  }
};

constexpr i64 MOST_TASK_TILES = 96;  // as in winograd.py

extern "C" i64 winograd_scratch(const Winograd& p) { return Memory<Filters, Convolver>{p}.bytes(); }

extern "C" void winograd(const Winograd& p, char* scratch, const Stored* image, const Stored* weight,
                         const Stored* bias, Stored* out) {
  const Memory<Filters, Convolver> memory{p, {scratch}};
  share_out(pieces(p.filters, PANEL), p.workers, [&](i64 panel, i64 worker) {
    memory.own(worker).transform_filters(weight, panel * PANEL, memory.shared.panel(panel * PANEL));
  });
  share_out(p.tile_parts() * p.filter_parts(), p.workers, [&](i64 task, i64 worker) {
    const Convolver own = memory.own(worker);
    const i64 first = task % p.tile_parts() * p.task_tiles, tiles = least(p.task_tiles, p.tiles() - first);
    const i64 begin = task / p.tile_parts() * p.task_filters, end = least(begin + p.task_filters, p.filters);
    Stored* results[MOST_TASK_TILES][4];
    for (i64 tile = 0; tile < tiles; ++tile)
      Tile(p, first + tile).find_results<Stored>(out, nullptr, results[tile]);
    own.transform_squares(image, first, tiles);
    for (i64 filter = begin; filter < end; filter += PANEL) {
      const i64 filters = least(PANEL, end - filter);
      own.multiply_points(memory.shared.panel(filter), tiles, filters);
      for (i64 tile = 0; tile < tiles; ++tile) own.write(results[tile], tile, filter, filters, bias);
    }
  });
}

// The weight's gradient. For each point it is a product of the result's gradient and the squares, over the
// tiles.

// The part of the weight that one task computes, alone or with others that share out the tiles.
struct Region {
  i64 filter, filters, slice, channel, channels;

  static i64 count(const Winograd& p) { return p.filter_parts() * p.slices() * p.channel_parts(); }
  Region(const Winograd& p, i64 number)
      : filter(number % p.filter_parts() * p.task_filters),
        filters(least(p.task_filters, p.filters - filter)),
        slice(number / p.filter_parts() / p.channel_parts()),
        channel(number / p.filter_parts() % p.channel_parts() * p.task_channels),
        channels(least(p.task_channels, p.channels() - channel)) {}
};

// Where tasks share out the tiles, each leaves its gradient here, as [filter, tap, channel].
struct Partials {
  const i64 size;
  f32* data;

  Partials(const Winograd& p, Scratch& scratch)
      : size(p.filters * TAPS * p.depth()),
        data(scratch.take<f32>(p.tile_parts() > 1 ? p.tile_parts() * size : 0)) {}
};

struct Correlator {
  const Winograd& p;
  const i64 pitch = round_up(p.task_channels, W);
  const Points gradients, squares, sums;
  const Stored* outside;

  Correlator(const Winograd& p, Scratch& scratch)
      : p(p),
        gradients(Points::of(Panels::size(p.block_tiles, p.task_filters), scratch)),
        squares(Points::of(Panels::size(p.block_tiles, p.task_channels), scratch)),
        sums(Points::of(round_up(p.task_filters, ROWS) * pitch, scratch)),
        outside(zeros(most(p.task_filters, p.task_channels), scratch)) {}

  void add(const Region& region, const Stored* image, const Stored* grad, i64 first, i64 tiles,
           bool accumulate) const {
    Panels left{nullptr, tiles, region.filters, BAND}, right{nullptr, tiles, region.channels, PANEL};
    for (i64 tile = 0; tile < tiles; ++tile) {
      const Stored *results[4], *square[POINTS];
      const Tile here(p, first + tile);
      here.find_results(grad + region.filter, outside, results);
      here.find_square(image + region.channel, region.slice, outside, square);
      to_points<2, results_to_points>(results, region.filters,
                                      [&](i64 at) AG_ALWAYS { return gradients + left.offset(tile, at); });
      to_points<4, pixels_to_points>(square, region.channels,
                                     [&](i64 at) AG_ALWAYS { return squares + right.offset(tile, at); });
    }
    for (int point = 0; point < POINTS; ++point) {
      left.words = gradients.words(point), right.words = squares.words(point);
      for (i64 filter = 0; filter < region.filters; filter += ROWS)
        multiply(left.strip(filter), right, tiles, region.channels, sums.at(point) + filter * pitch, pitch,
                 accumulate);
    }
  }

  template <class Type>
  void write(const Region& region, typename Type::Stored* weight) const {
    for (i64 filter = 0; filter < region.filters; ++filter) {
      auto* to = weight + ((region.filter + filter) * p.slices() + region.slice) * TAPS * p.channels() +
                 region.channel;
      for_vectors(region.channels, [&](i64 at, int lanes) AG_ALWAYS {
        transform<4, 3, points_to_taps>(sums + (filter * pitch + at), [&](int tap, f32x sum) AG_ALWAYS {
          store<Type>(to + tap * p.channels() + at, 1, lanes, sum);
        });
      });
    }
  }
};

extern "C" i64 winograd_gradient_scratch(const Winograd& p) {
  return Memory<Partials, Correlator>{p}.bytes();
}

extern "C" void winograd_gradient(const Winograd& p, char* scratch, const Stored* image, const Stored* grad,
                                  Stored* weight) {
  const Memory<Partials, Correlator> memory{p, {scratch}};
  const Partials& partials = memory.shared;
  const i64 parts = p.tile_parts();
  share_out(Region::count(p) * parts, p.workers, [&](i64 task, i64 worker) {
    const Correlator own = memory.own(worker);
    const Region region(p, task / parts);
    const i64 begin = task % parts * p.task_tiles, end = least(begin + p.task_tiles, p.tiles());
    for (i64 first = begin; first < end; first += p.block_tiles)
      own.add(region, image, grad, first, least(p.block_tiles, end - first), first > begin);
    if (parts == 1) return own.write<Element>(region, weight);
    own.write<Number<f32>>(region, partials.data + task % parts * partials.size);
  });
  if (parts == 1) return;

  const i64 length = partials.size / p.filters;
  share_out(p.filters, p.workers, [&](i64 filter, i64) {
    for_vectors(length, [&](i64 at, int lanes) AG_ALWAYS {
      f32x sum{};
      for (i64 part = 0; part < parts; ++part)
        sum += read(partials.data + part * partials.size + filter * length + at, 1, lanes);
      store<Element>(weight + filter * length + at, 1, lanes, sum);
    });
  });
}

AG_EXPORT(winograd)
AG_EXPORT(winograd_gradient)

}  // namespace ag
