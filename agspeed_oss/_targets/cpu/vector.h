// The vector types of generated kernels, and their loads, stores and conversions.
//
// Compiler vector extensions let one source serve AVX-512, AVX2 and NEON; a few AVX-512 instructions that they
// cannot reach are spelled out. Nothing is included: parsing headers would take longer than compiling a kernel.

#define AG_INLINE static inline __attribute__((always_inline))
#define AG_ALWAYS __attribute__((always_inline))
#define AG_EACH_LANE _Pragma("GCC unroll 16") for (int lane = 0; lane < W; ++lane)

namespace ag {

#if defined(AG_LANES)
constexpr int W = AG_LANES;
#elif defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX2__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif

#if defined(__AVX512BW__) && defined(__AVX512VL__) && defined(__BMI2__) && !defined(AG_LANES)
#define AG_AVX512
#endif

using u8 = __UINT8_TYPE__;
using i8 = __INT8_TYPE__;
using u16 = __UINT16_TYPE__;
using i16 = __INT16_TYPE__;
using u32 = __UINT32_TYPE__;
using i32 = __INT32_TYPE__;
using u64 = __UINT64_TYPE__;
using i64 = __INT64_TYPE__;
using f32 = float;
using f64 = double;

template <class T, int LANES = W>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * LANES)));
};
template <class T, int LANES = W>
using Vector = typename VectorOf<T, LANES>::type;

using u32x = Vector<u32>;
using i32x = Vector<i32>;
using i64x = Vector<i64>;
using f32x = Vector<f32>;
using f64x = Vector<f64>;
using Mask = i32x;  // all ones or all zeros in each lane

template <class T>
AG_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // adding would lose the sign of -0
}

template <class T>
AG_INLINE Vector<T> lane_numbers() {
  Vector<T> numbers;
  AG_EACH_LANE numbers[lane] = lane;
  return numbers;
}

template <class To, class From>
AG_INLINE Vector<To> convert(From from) {
  return __builtin_convertvector(from, Vector<To>);
}

template <class V>
AG_INLINE V select(Mask condition, V if_true, V if_false) {
  if constexpr (sizeof(V) == sizeof(Mask)) {
    return condition ? if_true : if_false;
  } else {
    const i64x wide = convert<i64>(condition);
    return (V)(((i64x)if_true & wide) | ((i64x)if_false & ~wide));
  }
}

// GCC compares a vector that is wider than a register lane by lane, so such a one is compared in halves.
template <class V, class Relation>
AG_INLINE Mask compare(V a, V b, Relation holds) {
  using Half = Vector<decltype(+a[0]), W / 2>;
  union { V whole; Half halves[2]; } x{a}, y{b};
  union { Vector<i32, W / 2> halves[2]; Mask whole; } result;
  _Pragma("GCC unroll 2") for (int n = 0; n < 2; ++n)
    result.halves[n] = __builtin_convertvector(holds(x.halves[n], y.halves[n]), Vector<i32, W / 2>);
  return result.whole;
}

template <class V>
AG_INLINE bool is_zero(V value) {
  const auto words = (Vector<u64, sizeof(V) / 8>)value;
  u64 any = 0;
  _Pragma("GCC unroll 16") for (unsigned word = 0; word < sizeof(V) / 8; ++word) any |= words[word];
  return !any;
}

// Element types. Each says what lies in memory, how its bits in a full lane are decoded, and how it narrows again.

template <class T, class Register = T>
struct Number {
  using Stored = T;
  using Lane = Register;
  AG_INLINE Vector<Register> decode(Vector<Register> bits) { return bits; }
  AG_INLINE Vector<T> narrow(Vector<Register> value) { return convert<T>(value); }
};

struct Bool {
  using Stored = u8;
  using Lane = i32;
  AG_INLINE Mask decode(i32x bits) { return bits != 0; }
  AG_INLINE Vector<u8> narrow(Mask value) { return convert<u8>(convert<u16>(value)) & 1; }
};

struct BFloat16 {
  using Stored = u16;
  using Lane = u32;
  AG_INLINE f32x decode(u32x bits) { return (f32x)(bits << 16); }
  AG_INLINE f32x round(f32x value) {
    const u32x bits = (u32x)value;
    const u32x to_even = bits + 0x7fff + ((bits >> 16) & 1);
    return (f32x)((value == value ? to_even : splat<u32>(0x7fc00000)) & 0xffff0000);
  }
  AG_INLINE Vector<u16> narrow(f32x value) { return convert<u16>((u32x)round(value) >> 16); }
};

struct Float16 {
  using Stored = u16;
  using Lane = i32;
  static constexpr i32 REBIAS = (127 - 15) << 23;
  AG_INLINE f32x decode(i32x bits) {
    const i32x size = bits & 0x7fff;
    const i32x normal = (size << 13) + (size >= 0x7c00 ? splat(2 * REBIAS) : splat(REBIAS));
    const i32x subnormal = (i32x)(convert<f32>(size) * 0x1p-24f);
    return (f32x)((size < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
  }
  AG_INLINE Vector<u16> narrow(f32x value) {
    const i32x size = (i32x)value & 0x7fffffff;
    const i32x normal = (size - REBIAS + 0xfff + ((size >> 13) & 1)) >> 13;
    const i32x subnormal = (i32x)((f32x)size + 0.5f) - (i32x)splat(0.5f);  // the addition rounds to 2^-24
    const i32x beyond = size > 0x7f800000 ? splat(0x7e00) : splat(0x7c00);
    const i32x finite = (f32x)size < 0x1p-14f ? subnormal : normal;
    return convert<u16>(((f32x)size < 65520.0f ? finite : beyond) | (((i32x)value >> 16) & 0x8000));
  }
};

template <class Type>
AG_INLINE auto widen(Vector<typename Type::Stored> stored) {
  if constexpr (sizeof(stored[0]) == sizeof(typename Type::Lane)) {
    return Type::decode(stored);
  } else {
    Vector<typename Type::Lane> bits;
    AG_EACH_LANE bits[lane] = stored[lane];  // GCC makes one instruction of this, and many of `convert`
    return Type::decode(bits);
  }
}

template <class Type, class V>
AG_INLINE auto round_to(V value) {
  return widen<Type>(Type::narrow(value));
}

// `count` lanes are in use. It is a constant W everywhere but in a loop's tail.

template <class Type>
AG_INLINE auto load_one(const typename Type::Stored* from) {
  return Type::decode(splat<typename Type::Lane>(*from));
}

#if defined(AG_AVX512)
template <class V>
constexpr bool MASKABLE = sizeof(V) >= 16 && sizeof(V) <= 64;

AG_INLINE u64 first_bytes(int count) { return __builtin_ia32_bzhi_di(-1, count); }
#endif

template <class T, int LANES = W>
AG_INLINE Vector<T, LANES> read(const T* from, i64 stride, int count) {
  Vector<T, LANES> stored{};
  if (count == LANES && stride == 1) {
    __builtin_memcpy(&stored, from, sizeof stored);
    return stored;
  }
#if defined(AG_AVX512)
  if constexpr (MASKABLE<decltype(stored)>) {
    if (stride == 1) {
      asm("vmovdqu8 %1, %0%{%2%}%{z%}" : "=v"(stored) : "m"(*(const T(*)[LANES])from), "Yk"(first_bytes(count * sizeof(T))));
      return stored;
    }
  }
#endif
  _Pragma("GCC unroll 32") for (int lane = 0; lane < LANES; ++lane)
    if (lane < count) stored[lane] = from[lane * stride];
  return stored;
}

template <class Type>
AG_INLINE auto load(const typename Type::Stored* from, i64 stride, int count) {
  return widen<Type>(read(from, stride, count));
}

template <class Type, class V>
AG_INLINE void store(typename Type::Stored* to, i64 stride, int count, V value) {
  const auto stored = Type::narrow(value);
  if (count == W && stride == 1) return void(__builtin_memcpy(to, &stored, sizeof stored));
#if defined(AG_AVX512)
  if constexpr (MASKABLE<decltype(stored)>) {
    if (stride == 1) {
      using Run = typename Type::Stored[W];
      asm("vmovdqu8 %1, %0%{%2%}" : "+m"(*(Run*)to) : "v"(stored), "Yk"(first_bytes(count * sizeof *to)));
      return;
    }
  }
#endif
  AG_EACH_LANE if (lane < count) to[lane * stride] = stored[lane];
}

template <class Type, class V>
AG_INLINE void fill(typename Type::Stored* base, i64 begin, i64 end, V value) {
  for (; begin + W <= end; begin += W) store<Type>(base + begin, 1, W, value);
  store<Type>(base + begin, 1, end - begin, value);
}

// Lane n is at position `first + n * step`, which must lie in [0, extent).
struct Window {
  i64 first, step, extent;

  bool holds(int lane) const { return first + lane * step >= 0 && first + lane * step < extent; }
  bool holds_all() const { return holds(0) && holds(W - 1); }
  bool holds_none() const { return first >= extent || first + (W - 1) * step < 0; }
  AG_ALWAYS Mask mask() const {
    const auto clamp = [](i64 bound) { return i32(bound < 0 ? 0 : bound > 0x7fffffff ? 0x7fffffff : bound); };
    const i32x position = lane_numbers<i32>() * i32(step);
    return (position >= clamp(-first)) & (position < clamp(extent - first));
  }
};

template <class Type, class... Windows>
AG_INLINE auto load_inside(const typename Type::Stored* base, i64 at, i64 stride, int count, Windows... windows) {
  Vector<typename Type::Stored> stored{};
  if ((windows.holds_all() && ...)) {
    stored = read(base + at, stride, count);
  } else if (!(windows.holds_none() || ...)) {
    for (int lane = 0; lane < count; ++lane)
      if ((windows.holds(lane) && ...)) stored[lane] = base[at + lane * stride];
  }
  return widen<Type>(stored);
}

// As most are when a row is padded or rolled. A whole vector can then move at once.
template <class V>
AG_INLINE bool are_consecutive(V positions, int count) {
  return count == W && positions[1] == positions[0] + 1 &&
      is_zero(positions - positions[0] - __builtin_convertvector(lane_numbers<i32>(), V));
}

// The start of a row. The processor follows a longer one by itself.
template <class T>
AG_INLINE void prefetch(const T* row, i64 length) {
  for (i64 byte = 0; byte < length * i64(sizeof(T)) && byte < 512; byte += 64) __builtin_prefetch((const char*)row + byte, 0, 2);
}

template <class Type, class Place, class... Windows>
AG_INLINE auto gather(const typename Type::Stored* base, Place place_of, int count, Windows... windows) {
  Vector<typename Type::Stored> stored{};
  AG_EACH_LANE if (lane < count && (windows.holds(lane) && ...)) stored[lane] = base[place_of(lane)];
  return widen<Type>(stored);
}

template <class Type, class Positions>
AG_INLINE auto gather_in_row(const typename Type::Stored* row, Positions positions, int count) {
  if (are_consecutive(positions, count)) return load<Type>(row + positions[0], 1, W);
  return gather<Type>(row, [&](int lane) AG_ALWAYS { return positions[lane]; }, count);
}

}  // namespace ag
