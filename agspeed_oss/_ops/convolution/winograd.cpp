// 3x3 and 3x3x3 convolutions by minimal filtering, F(2, 3) in each dimension: Lavin and Gray, arXiv:1509.09308.
//
// A tile of 2x2 results sees a square of 4x4 pixels. Sums and differences take the square and the filter to
// 16 points each, where the convolution is one GEMM for each point, in place of 36. A tile of 2x2x2 takes
// four such layers, each on a sum or difference of two planes: 64 multiplications in place of 216.

namespace ag {

constexpr int POINTS = 16, TAPS = 9, CUBE = 4;  // layers

struct Winograd {
  i64 images, result_sizes[3], image_sizes[3];
  i64 corner[3];  // of the pixels that the first result sees
  i64 channels, filters, layers;
  i64 first_tap, tap_stride, channel_stride, filter_stride;  // in the weight
  i64 workers;
  i64 task_tiles, block_tiles, task_filters, task_channels;  // either `cut` chooses these

  bool is_cube() const { return layers == CUBE; }
  i64 taps() const { return is_cube() ? 3 * TAPS : TAPS; }
  i64 tile_planes() const { return is_cube() ? 2 : 1; }
  i64 tiles_along(int d) const { return pieces(result_sizes[d], d ? 2 : tile_planes()); }
  i64 tiles() const { return images * tiles_along(0) * tiles_along(1) * tiles_along(2); }
  i64 tile_parts() const { return pieces(tiles(), task_tiles); }
  i64 filter_parts() const { return pieces(filters, task_filters); }
  i64 channel_parts() const { return pieces(channels, task_channels); }
};

constexpr i64 UNIT = 16;         // tiles, filters or channels: the widest vector, and the tallest register tile
constexpr i64 REGION = 64;       // filters or channels of the weight's gradient at a time, whose sums stay in L2
constexpr i64 LONGEST_SUM = 32;  // blocks that one task adds up; more would lose precision
// In multiply-adds, for one element of one point: to transform it, and to fetch it from another core's cache.
constexpr i64 TRANSFORM_COST = 24, FETCH_COST = 8;

AG_COLD void cut(Winograd& p) {
  Fastest<4> fastest{{&p.task_tiles, &p.block_tiles, &p.task_filters, &p.task_channels}};
  for (i64 tile_parts = 8 * p.workers; tile_parts; tile_parts /= 2) {
    const i64 height = share_of(p.tiles(), tile_parts, UNIT / 2);
    for (i64 filter_parts = 1; filter_parts <= 32; filter_parts *= 2) {
      const i64 width = share_of(p.filters, filter_parts, UNIT);
      // Small filters stay in L1 beside a few tiles. Large ones must be used often to repay their trip.
      const i64 wanted = least(share_of(width * p.channels, 64, UNIT), 3 * UNIT);
      const i64 blocks = most(__builtin_rint(f64(height) / wanted), 1);
      const i64 cost = p.channels * (height * (width + TRANSFORM_COST) + blocks * width * FETCH_COST);
      const i64 tasks = parts_of(p.tiles(), height) * parts_of(p.filters, width);
      fastest.consider(cost, tasks, p.workers, {height, share_of(height, blocks, UNIT), width, p.channels});
    }
  }
}

AG_COLD void cut_for_weight(Winograd& p) {
  constexpr i64 BLOCK = 4 * UNIT;
  Fastest<4> fastest{{&p.task_tiles, &p.block_tiles, &p.task_filters, &p.task_channels}};
  for (i64 tile_parts = 8 * p.workers; tile_parts; tile_parts /= 2) {
    const i64 depth = share_of(p.tiles(), tile_parts * parts_of(p.tiles(), tile_parts * LONGEST_SUM * BLOCK), 1);
    const i64 block = share_of(depth, parts_of(depth, BLOCK), 1);
    for (i64 most_filters = REGION; most_filters >= UNIT; most_filters /= 2)
      for (i64 most_channels = REGION; most_channels >= UNIT; most_channels /= 2) {
        const i64 height = share_of(p.filters, parts_of(p.filters, most_filters), UNIT);
        const i64 width = share_of(p.channels, parts_of(p.channels, most_channels), UNIT);
        const i64 cost = depth * (height * width + TRANSFORM_COST * (height + width)) +
                         height * width * (TRANSFORM_COST + 4 * FETCH_COST * (depth < p.tiles()));
        const i64 tasks = parts_of(p.tiles(), depth) * parts_of(p.filters, height) * parts_of(p.channels, width);
        fastest.consider(cost, tasks, p.workers, {depth, block, height, width});
      }
  }
}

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

// The first and the third again, for a cube's planes, so that one layer can be done at a time.
struct Layer {
  i64 first, second;
  f32 sign;  // of the second
};
constexpr i64 NO_PLANE = i64(1) << 40;
constexpr Layer PIXEL_LAYERS[] = {{0, 2, -1}, {1, 2, 1}, {2, 1, -1}, {1, 3, -1}};
constexpr Layer RESULT_LAYERS[] = {{0, NO_PLANE, 1}, {0, 1, 1}, {0, 1, -1}, {NO_PLANE, 1, -1}};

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
  Stacks first;
  i64 step;

  static Points of(i64 lines, i64 columns, Scratch& scratch, i64 count = POINTS) {
    constexpr i64 LINE = 64 / sizeof(f32);
    const i64 stack = (round_up(lines, W) + 1) * W, step = (pieces(pieces(columns, W) * stack, LINE) | 1) * LINE;
    return {{scratch.take<f32>(count * step), stack}, step};
  }
  Stacks operator[](i64 point) const { return {first.data + point * step, first.stack}; }
  Points from(i64 point) const { return {(*this)[point], step}; }
  Points at(i64 line, i64 column) const { return {first.at(line, column), step}; }
  AG_ALWAYS f32x operator()(int point) const { return load_floats(first.data + point * step); }
  AG_ALWAYS void operator()(int point, f32x value) const { store_floats(first.data + point * step, value); }
};

// Walks through the tiles, by their first results.
struct Tile {
  i64 image, plane, row, column;

  Tile(const Winograd& p, i64 number) {
    column = number % p.tiles_along(2) * 2, number /= p.tiles_along(2);
    row = number % p.tiles_along(1) * 2, number /= p.tiles_along(1);
    plane = number % p.tiles_along(0) * p.tile_planes(), image = number / p.tiles_along(0);
  }

  AG_ALWAYS void advance(const Winograd& p) {
    if ((column += 2) < p.result_sizes[2]) return;
    if (column = 0; (row += 2) < p.result_sizes[1]) return;
    if (row = 0; (plane += p.tile_planes()) < p.result_sizes[0]) return;
    plane = 0, ++image;
  }
};

// Finds the squares that tiles have in an image. Their pixels off the image are at `outside`.
template <int SIDE>
class Squares {
  using Numbers = Vector<i64, SIDE * SIDE>;

 public:
  union Square {
    Numbers addresses;
    Stored* pixels[SIDE * SIDE];
  };

  Squares(const Stored* data, const i64 (&sizes)[3], const i64 (&corner)[3], i64 run, const Stored* outside)
      : data_(i64(data)),
        outside_(i64(outside)),
        pixel_(run * sizeof(Stored)),
        planes_(sizes[0]),
        rows_(sizes[1]),
        columns_(sizes[2]),
        first_plane_(corner[0]) {
    for (int n = 0; n < SIDE * SIDE; ++n) down_[n] = corner[1] + n / SIDE, right_[n] = corner[2] + n % SIDE;
    offsets_ = (down_ * columns_ + right_) * pixel_;
  }

  AG_ALWAYS void find(const Tile& tile, i64 plane, Square& square) const {
    const i64 z = tile.plane + first_plane_ + plane;
    const Numbers y = down_ + tile.row, x = right_ + tile.column;
    const Numbers is_off = (y | (rows_ - 1 - y) | x | (columns_ - 1 - x) | (z | (planes_ - 1 - z))) >> 63;
    const i64 first = ((tile.image * planes_ + z) * rows_ + tile.row) * columns_ + tile.column;
    square.addresses = ((offsets_ + (data_ + first * pixel_)) & ~is_off) | (outside_ & is_off);
  }

 private:
  i64 data_, outside_, pixel_, planes_, rows_, columns_, first_plane_;
  Numbers down_, right_, offsets_;
};

static Squares<4> pixel_squares(const Winograd& p, const Stored* image, const Stored* outside) {
  return {image, p.image_sizes, p.corner, p.channels, outside};
}

static Squares<2> result_squares(const Winograd& p, const Stored* results, const Stored* outside) {
  return {results, p.result_sizes, {0, 0, 0}, p.filters, outside};
}

// Takes `width` channels of the tiles' squares to points, with a line for each tile. Only a cube has layers.
template <int SIDE, Four (*along)(const f32x*)>
__attribute__((noinline)) static void to_points(const Winograd& p, const Squares<SIDE>& squares,
                                                const Layer* layer, Tile tile, i64 tiles, i64 width,
                                                const Points points) {
  either_way(layer, [&](bool is_layered) AG_ALWAYS {
    const f32 sign = is_layered ? layer->sign : 0;
    for (i64 line = 0; line < tiles; ++line, tile.advance(p)) {
      typename Squares<SIDE>::Square first, second;
      squares.find(tile, is_layered ? layer->first : 0, first);
      if (is_layered) squares.find(tile, layer->second, second);
      for_vectors(width, [&](i64 at, int lanes) AG_ALWAYS {
        const auto get = [&](int n) AG_ALWAYS {
          const f32x pixel = load<Element>(first.pixels[n] + at, 1, lanes);
          return is_layered ? pixel + sign * load<Element>(second.pixels[n] + at, 1, lanes) : pixel;
        };
        transform<SIDE, 4, along>(get, points.at(line, at));
      });
    }
  });
}

static Stored* zeros(i64 count, Scratch& scratch) {
  Stored* line = scratch.take<Stored>(count);
  if (line) __builtin_memset(line, 0, count * sizeof(Stored));
  return line;
}

// The convolution, which also gives the image's gradient.

// A line for each channel, and a column for each filter.
struct Filters {
  const Points points;

  Filters(const Winograd& p, Scratch& scratch)
      : points(Points::of(p.channels, p.filters, scratch, p.layers * POINTS)) {}

  // A vector of filters, and as many channels.
  void fill(const Winograd& p, const Stored* weight, i64 filter, i64 channel) const {
    const int filters = least(W, p.filters - filter), channels = least(W, p.channels - channel);
    const bool along_filters = p.filter_stride == 1;
    const i64 stride = along_filters ? p.channel_stride : p.filter_stride;
    u32x taps[CUBE * TAPS][W];
    for (i64 tap = 0; tap < p.taps(); ++tap) {
      const Stored* from =
          weight + p.first_tap + tap * p.tap_stride + channel * p.channel_stride + filter * p.filter_stride;
      for (int line = 0; line < W; ++line)
        taps[tap][line] = line < (along_filters ? channels : filters)
                              ? (u32x)load<Element>(from + line * stride, 1, along_filters ? filters : channels)
                              : u32x{};
      if (!along_filters) transpose(taps[tap]);
    }
    for (int line = 0; line < channels; ++line) {
      for (int n = 0; p.is_cube() && n < TAPS; ++n) {
        const f32x column[] = {(f32x)taps[n][line], (f32x)taps[TAPS + n][line], (f32x)taps[2 * TAPS + n][line]};
        const Four done = taps_to_points(column);
        AG_UNROLLED(layer, CUBE) taps[layer * TAPS + n][line] = (u32x)done.at[layer];
      }
      for (i64 layer = 0; layer < p.layers; ++layer)
        transform<3, 4, taps_to_points>([&](int n) AG_ALWAYS { return (f32x)taps[layer * TAPS + n][line]; },
                                        points.from(layer * POINTS).at(channel + line, filter));
    }
  }
};

struct Convolver {
  const Winograd& p;
  const Points squares, sums, earlier_layers;
  Stored *outside, *nowhere;

  Convolver(const Winograd& p, Scratch& scratch)
      : p(p),
        squares(Points::of(p.block_tiles, p.channels, scratch)),
        sums(Points::of(p.block_tiles, least(p.task_filters, MOST_STACKS * W), scratch)),
        earlier_layers(Points::of(p.block_tiles, p.task_filters, scratch, 4 * (p.layers - 1))),
        outside(zeros(p.channels, scratch)),
        nowhere(scratch.take<Stored>(p.filters)) {}

  void run(const Stored* image, const Points weight, const Stored* bias, Stored* out, i64 first, i64 end,
           i64 filter, i64 filters) const {
    const Squares<4> pixels = pixel_squares(p, image, outside);
    const Squares<2> results = result_squares(p, out + filter, nowhere);
    for (; first < end; first += p.block_tiles) {
      const Tile tile(p, first);
      const i64 tiles = least(p.block_tiles, end - first);
      for (i64 layer = 0; layer < p.layers; ++layer) {
        to_points<4, pixels_to_points>(p, pixels, p.is_cube() ? PIXEL_LAYERS + layer : nullptr, tile, tiles,
                                       p.channels, squares);
        for_stacks(filters, [&](i64 column, i64 columns) {
          for (int point = 0; point < POINTS; ++point)
            multiply_stacks<false>(squares[point], weight[layer * POINTS + point].at(0, filter + column), tiles,
                                   columns, p.channels, sums[point], false);
          if (layer + 1 < p.layers) return keep(tiles, columns, earlier_layers.from(4 * layer).at(0, column));
          write(results, tile, tiles, column, columns, bias ? bias + filter : nullptr);
        });
      }
    }
  }

  __attribute__((noinline)) void keep(i64 tiles, i64 columns, const Points to) const {
    const Points from = sums;
    for (i64 at = 0; at < columns; at += W)
      for (i64 line = 0; line < tiles; ++line)
        transform<4, 2, points_to_results>(from.at(line, at), to.at(line, at));
  }

  __attribute__((noinline)) void write(const Squares<2>& results, Tile tile, i64 tiles, i64 column,
                                       i64 columns, const Stored* bias) const {
    const Points from = sums, earlier = earlier_layers.at(0, column);
    either_way(p.is_cube(), [&](bool is_cube) AG_ALWAYS {
      for (i64 line = 0; line < tiles; ++line, tile.advance(p)) {
        Squares<2>::Square planes[2];
        AG_UNROLLED(z, 2) if (z == 0 || is_cube) results.find(tile, z, planes[z]);
        for_vectors(columns, [&](i64 at, int lanes) AG_ALWAYS {
          const f32x shift = bias ? load<Element>(bias + column + at, 1, lanes) : f32x{};
          transform<4, 2, points_to_results>(from.at(line, at), [&](int n, f32x sum) AG_ALWAYS {
            if (!is_cube) return store<Element>(planes[0].pixels[n] + column + at, 1, lanes, sum + shift);
            const Points kept = earlier.at(line, at);
            const f32x layers[] = {kept(n), kept(4 + n), kept(8 + n), sum};
            const Four done = points_to_results(layers);
            AG_UNROLLED(z, 2) store<Element>(planes[z].pixels[n] + column + at, 1, lanes, done.at[z] + shift);
          });
        });
      }
    });
  }
};

extern "C" i64 winograd_prepare(Winograd& p) {
  cut(p);
  return Memory<Winograd, Filters, Convolver>{p}.bytes();
}

extern "C" void winograd(const Winograd& p, char* scratch, const Stored* image, const Stored* weight,
                         const Stored* bias, Stored* out) {
  const Memory<Winograd, Filters, Convolver> memory{p, {scratch}};
  const i64 across = pieces(p.channels, W);
  share_out(pieces(p.filters, W) * across, p.workers,
            [&](i64 task, i64) { memory.shared.fill(p, weight, task / across * W, task % across * W); });
  share_out(p.tile_parts() * p.filter_parts(), p.workers, [&](i64 task, i64 worker) {
    const i64 first = task % p.tile_parts() * p.task_tiles, filter = task / p.tile_parts() * p.task_filters;
    memory.own(worker).run(image, memory.shared.points, bias, out, first, least(first + p.task_tiles, p.tiles()),
                           filter, least(p.task_filters, p.filters - filter));
  });
}

// The weight's gradient. For each point it is a GEMM of the result's gradient and the squares, over the
// tiles.

// The part of the weight that one task computes, alone or with others that share out the tiles.
struct Region {
  i64 filter, filters, channel, channels;

  static i64 count(const Winograd& p) { return p.filter_parts() * p.channel_parts(); }
  Region(const Winograd& p, i64 number)
      : filter(number % p.filter_parts() * p.task_filters),
        filters(least(p.task_filters, p.filters - filter)),
        channel(number / p.filter_parts() * p.task_channels),
        channels(least(p.task_channels, p.channels - channel)) {}
};

// Where tasks share out the tiles, each leaves its gradient here, as [filter, tap, channel].
struct Partials {
  const i64 size;
  f32* data;

  Partials(const Winograd& p, Scratch& scratch)
      : size(p.filters * p.taps() * p.channels),
        data(scratch.take<f32>(p.tile_parts() > 1 ? p.tile_parts() * size : 0)) {}
};

struct Correlator {
  const Winograd& p;
  const Points gradients, squares, sums;
  const Stored* outside;

  Correlator(const Winograd& p, Scratch& scratch)
      : p(p),
        gradients(Points::of(p.block_tiles, p.task_filters, scratch)),
        squares(Points::of(p.block_tiles, p.task_channels, scratch)),
        sums(Points::of(p.task_filters, p.task_channels, scratch, p.layers * POINTS)),
        outside(zeros(most(p.task_filters, p.task_channels), scratch)) {}

  void run(const Region& region, const Stored* image, const Stored* grad, i64 begin, i64 end) const {
    const Squares<4> pixels = pixel_squares(p, image + region.channel, outside);
    const Squares<2> results = result_squares(p, grad + region.filter, outside);
    for (i64 first = begin; first < end; first += p.block_tiles) {
      const Tile tile(p, first);
      const i64 tiles = least(p.block_tiles, end - first);
      for (i64 layer = 0; layer < p.layers; ++layer) {
        to_points<2, results_to_points>(p, results, p.is_cube() ? RESULT_LAYERS + layer : nullptr, tile, tiles,
                                        region.filters, gradients);
        to_points<4, pixels_to_points>(p, pixels, p.is_cube() ? PIXEL_LAYERS + layer : nullptr, tile, tiles,
                                       region.channels, squares);
        for (int point = 0; point < POINTS; ++point)
          for_stacks(region.channels, [&](i64 column, i64 columns) {
            multiply_stacks<true>(gradients[point], squares[point].at(0, column), region.filters, columns, tiles,
                                  sums[layer * POINTS + point].at(0, column), first > begin);
          });
      }
    }
  }

  template <class Type>
  void write(const Region& region, typename Type::Stored* weight) const {
    for (i64 filter = 0; filter < region.filters; ++filter)
      for (i64 at = 0; at < region.channels; at += W) {
        f32x taps[CUBE * TAPS];
        for (i64 layer = 0; layer < p.layers; ++layer)
          transform<4, 3, points_to_taps>(sums.from(layer * POINTS).at(filter, at),
                                          [&](int n, f32x sum) AG_ALWAYS { taps[layer * TAPS + n] = sum; });
        for (int n = 0; p.is_cube() && n < TAPS; ++n) {
          const f32x layers[] = {taps[n], taps[TAPS + n], taps[2 * TAPS + n], taps[3 * TAPS + n]};
          const Four done = points_to_taps(layers);
          AG_UNROLLED(z, 3) taps[z * TAPS + n] = done.at[z];
        }
        auto* to = weight + (region.filter + filter) * p.taps() * p.channels + region.channel + at;
        for (i64 tap = 0; tap < p.taps(); ++tap)
          store<Type>(to + tap * p.channels, 1, least(W, region.channels - at), taps[tap]);
      }
  }
};

extern "C" i64 winograd_gradient_prepare(Winograd& p) {
  cut_for_weight(p);
  return Memory<Winograd, Partials, Correlator>{p}.bytes();
}

extern "C" void winograd_gradient(const Winograd& p, char* scratch, const Stored* image, const Stored* grad,
                                  Stored* weight) {
  const Memory<Winograd, Partials, Correlator> memory{p, {scratch}};
  const Partials& partials = memory.shared;
  const i64 parts = p.tile_parts(), regions = Region::count(p);
  share_out(regions * parts, p.workers, [&](i64 task, i64 worker) {
    const Correlator own = memory.own(worker);
    const Region region(p, task % regions);
    const i64 part = task / regions;
    own.run(region, image, grad, part * p.task_tiles, least((part + 1) * p.task_tiles, p.tiles()));
    if (parts == 1) return own.write<Element>(region, weight);
    own.write<Number<f32>>(region, partials.data + part * partials.size);
  });
  if (parts > 1) add_up(partials.data, parts, partials.size, p.workers, weight);
}

AG_EXPORT(winograd)
AG_EXPORT(winograd_gradient)

}  // namespace ag
