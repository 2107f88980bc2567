// The operations, reductions and tasks of generated kernels. Follows vector.h, math.h and threads.h.

extern "C" void* aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__) noexcept;

namespace ag {

// A product that is rounded. Fused into a later subtraction, `x * s - max(x * s)` would not be 0 at the
// maximum, and a softmax over huge scores would overflow.
template <class V>
AG_INLINE V rounded_product(V a, V b) {
  V product = a * b;
#if defined(__x86_64__) && !defined(AG_LANES)
  if constexpr (sizeof(V) == sizeof(f32x)) asm("" : "+v"(product));
  else
#elif defined(__aarch64__) && !defined(AG_LANES)
  if constexpr (sizeof(V) == sizeof(f32x)) asm("" : "+w"(product));
  else
#endif
    asm("" : "+m"(product));
  return product;
}

template <class V> AG_INLINE V add(V a, V b) { return a + b; }
template <class V> AG_INLINE V maximum(V a, V b) { return select(convert<i32>((a > b) | (a != a)), a, b); }
template <class V> AG_INLINE V minimum(V a, V b) { return select(convert<i32>((a < b) | (a != a)), a, b); }
template <class V> AG_INLINE V abs(V x) { return x < 0 ? -x : x; }

#define AG_BY_LANE(V, name, scalar)        \
  AG_INLINE V name(V x) {                  \
    AG_EACH_LANE x[lane] = scalar(x[lane]); \
    return x;                              \
  }
#define AG_DOUBLE_BY_LANE(name) AG_BY_LANE(f64x, name, __builtin_##name)
#define AG_BOTH_BY_LANE(name) AG_DOUBLE_BY_LANE(name) AG_BY_LANE(f32x, name, __builtin_##name##f)

AG_BY_LANE(f32x, abs, __builtin_fabsf) AG_BY_LANE(f64x, abs, __builtin_fabs)
AG_BOTH_BY_LANE(sqrt) AG_BOTH_BY_LANE(floor) AG_BOTH_BY_LANE(ceil) AG_BOTH_BY_LANE(trunc) AG_BOTH_BY_LANE(rint)
AG_DOUBLE_BY_LANE(exp) AG_DOUBLE_BY_LANE(expm1) AG_DOUBLE_BY_LANE(log) AG_DOUBLE_BY_LANE(log1p)
AG_DOUBLE_BY_LANE(tanh) AG_DOUBLE_BY_LANE(erf) AG_DOUBLE_BY_LANE(sin) AG_DOUBLE_BY_LANE(cos)

template <class V>
AG_INLINE V pow(V x, V y) {
  AG_EACH_LANE x[lane] = sizeof(x[0]) == 4 ? __builtin_powf(x[lane], y[lane]) : __builtin_pow(x[lane], y[lane]);
  return x;
}

// Tail lanes hold whatever was computed from zeros, so they are masked where they enter a reduction.
template <class V>
AG_INLINE V first_lanes(V value, int count, V otherwise) {
  return count == W ? value : select(lane_numbers<i32>() < count, value, otherwise);
}

template <class V, V (*combine)(V, V)>
struct Reduction {
  static constexpr int RUN = 64;  // a sum restarts this often, so that its error does not grow with the row

  const V identity;
  V run = identity, earlier = identity;
  int length = 0;

  AG_ALWAYS void take(V value, int count) {
    run = combine(run, first_lanes(value, count, identity));
    if (++length == RUN) earlier = combine(earlier, run), run = identity, length = 0;
  }
  AG_ALWAYS V in_each_lane() const { return combine(earlier, run); }
  AG_ALWAYS V across_lanes() const {
    V result = in_each_lane();
    _Pragma("GCC unroll 4") for (int distance = W / 2; distance > 0; distance /= 2) {
      V partner;
      AG_EACH_LANE partner[lane] = result[lane ^ distance];
      result = combine(result, partner);
    }
    return splat(result[0]);
  }
};

enum class Running { add, mul, logaddexp };

// It takes one element after another, and so rounds as ATen does.
template <class V, Running how>
struct Scan {
  V total;

  template <class T>
  static AG_ALWAYS T combine(T a, T b) {
    if constexpr (how == Running::add) return a + b;
    else if constexpr (how == Running::mul) return a * b;
    else if (a == b && a - b != 0) return a;  // two infinities
    else return (a > b ? a : b) + __builtin_log1p(__builtin_exp(-__builtin_fabs(a - b)));
  }
  AG_ALWAYS V in_each_lane(V value) {
    if constexpr (how == Running::logaddexp) for (int lane = 0; lane < W; ++lane) total[lane] = combine(total[lane], value[lane]);
    else total = combine(total, value);
    return total;
  }
  AG_ALWAYS V across_lanes(V value) {
    auto so_far = total[0];
    for (int lane = 0; lane < W; ++lane) value[lane] = so_far = combine(so_far, value[lane]);
    total[0] = so_far;
    return value;
  }
};

// A row of values that one sweep leaves for the next.
template <class V>
struct Carried {
  V* const vectors;

  explicit Carried(i64 count) : vectors(static_cast<V*>(aligned_alloc(sizeof(V), (count + 1) * sizeof(V)))) {
    if (!vectors) __builtin_trap();
  }
  ~Carried() { __builtin_free(vectors); }
};

// The executor calls every kernel and routine as `Failure function(void* const* pointers, const Settings&,
// char* scratch)`. For each set of sizes it first calls `i64 prepare(Settings&)`, which cuts the work into
// tasks, and returns how many bytes of scratch they need. A routine has settings of its own.
struct Settings {
  i64 chunks, span;  // as in `Grid`; where one is 0, `prepare_kernel` chooses it
  i64 threaded, threads, scatters, batches, rows, lanes;
  const f64* numbers;  // those on which the kernels that share this function disagree
  i64 symbols[];
};

constexpr i64 least(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 most(i64 a, i64 b) { return a > b ? a : b; }
constexpr i64 pieces(i64 total, i64 size) { return (total + size - 1) / size; }
constexpr i64 round_up(i64 total, i64 size) { return pieces(total, size) * size; }

extern "C" __attribute__((cold)) i64 prepare_kernel(Settings& s) {
  constexpr i64 CHUNKS = 256, SPAN_UNIT = 32;  // a multiple of every vector width
  constexpr f64 EVEN_ENOUGH = 0.95;            // the share of the threads' time that a cut should fill
  const i64 batches = most(s.batches, 1), lanes = most(s.lanes, 1);
  if (!s.chunks && s.scatters) s.chunks = pieces(s.threads, batches);
  if (!s.chunks) s.chunks = most(least(s.rows, round_up(CHUNKS, s.threads)), 1);
  if (s.span) return 0;
  // Takes the longest span that gives each thread about the same work.
  f64 best = 0;
  for (i64 blocks = 1; blocks <= 2 * s.threads && best < EVEN_ENOUGH; ++blocks) {
    const i64 span = round_up(pieces(lanes, blocks), SPAN_UNIT), bands = batches * s.chunks;
    const i64 most_tasks = pieces(bands * pieces(lanes, span), s.threads);
    const f64 filled = f64(bands * lanes) / (s.threads * most_tasks * least(span, lanes));
    if (filled > best) best = filled, s.span = span;
  }
  return 0;
}

// Which check first found an index out of range, counting from 1, and that index.
struct Failure {
  i64 check, culprit;

  __attribute__((cold, noinline)) void report(i64 number, i64 index) {
    i64 none = 0;
    if (__atomic_compare_exchange_n(&check, &none, number, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) culprit = index;
  }
  AG_ALWAYS i64x unless(Mask valid, i64 number, i64x indices, int count) {
    if (count == W && is_zero(~valid)) return indices;
    for (int lane = 0; lane < count; ++lane)
      if (!valid[lane]) report(number, indices[lane]);
    return indices;
  }
};

// Calls `body(position, count)` for each vector of [begin, end). Blocks begin at multiples of W.
template <class Body>
AG_INLINE void for_lanes(i64 begin, i64 end, i64 extent, Body body) {
  i64 position = begin;
  for (; position + W <= end; position += W) body(position, W);
  if (extent % W != 0 && position < end) body(position, int(extent % W));
}

// A number in mixed radix, outermost digit first.
template <int N>
struct Odometer {
  i64 extents[N + 1], digits[N + 1];

  template <class... Extents>
  AG_ALWAYS Odometer(i64 number, Extents... each) : extents{each...} {
    _Pragma("GCC unroll 8") for (int d = N - 1; d > 0; --d) digits[d] = number % extents[d], number /= extents[d];
    digits[0] = number;
  }
  AG_ALWAYS void advance() {
    _Pragma("GCC unroll 8") for (int d = N - 1; d > 0; --d) {
      if (++digits[d] < extents[d]) return;
      digits[d] = 0;
    }
    ++digits[0];
  }
};
template <class... Extents>
Odometer(i64, Extents...) -> Odometer<sizeof...(Extents)>;

// How a launch is cut into tasks: batches, each into chunks of rows, each into blocks of lanes.
// For a scatter these are rows of its result, so that no two tasks meet, and the order of a sum is fixed.
struct Grid {
  i64 batches, rows, chunks, lanes, span;

  struct Tile {
    i64 batch, chunk, first_row, last_row, first_lane, last_lane;

    bool owns(i64 row) const { return u64(row - first_row) < u64(last_row - first_row); }
  };

  i64 blocks() const { return (lanes + span - 1) / span; }

  Tile tile(i64 task) const {
    const i64 first = task % blocks() * span, chunk = task / blocks() % chunks;
    const i64 last = first + span < lanes ? first + span : lanes;
    return {task / blocks() / chunks, chunk, rows * chunk / chunks, rows * (chunk + 1) / chunks, first, last};
  }

  template <class Body>
  void run(bool threaded, Body body) const {
    in_ranges(batches * chunks * blocks(), threaded, body);
  }
};

template <class Type>
using Combine = Vector<typename Type::Lane>(Vector<typename Type::Lane>, Vector<typename Type::Lane>);

template <class Type, Combine<Type> combine, class V>
AG_INLINE void accumulate(typename Type::Stored* totals, i64 stride, int count, V value) {
  store<Type>(totals, stride, count, combine(load<Type>(totals, stride, count), value));
}

// Lane n goes to `totals[n * step + positions[n] * stride]`, if the tile owns that position.
template <class Type, Combine<Type> combine, class Positions, class V>
AG_INLINE void accumulate_each(
    const Grid::Tile& tile, typename Type::Stored* totals, i64 step, Positions positions, i64 stride, int count, V value) {
  if (step == 0 && stride == 1 && are_consecutive(positions, count) && tile.owns(positions[0]) && tile.owns(positions[W - 1]))
    return accumulate<Type, combine>(totals + positions[0], 1, W, value);
  for (int lane = 0; lane < count; ++lane) {
    if (!tile.owns(positions[lane])) continue;
    auto& total = totals[lane * step + positions[lane] * stride];
    total = combine(splat(total), splat(value[lane]))[0];
  }
}

}  // namespace ag
