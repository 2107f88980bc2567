// The instructions of Intel's AMX that a GEMM needs. With AG_EMULATED_AMX they are plain C++, for tests.
//
// Each of the eight tiles has 16 rows of 16 words. A word is an fp32 sum, or a pair of bf16 numbers.

namespace ag::amx {

constexpr i64 SIDE = 16, TILE_WORDS = SIDE * SIDE;

#if defined(AG_EMULATED_AMX)

static thread_local u32 tiles[8][SIDE][SIDE];
static thread_local bool is_configured;

// Without a configuration, the processor too would end the process.
AG_INLINE auto& rows_of(int tile) { return is_configured ? void() : __builtin_trap(), tiles[tile]; }

static void configure() { is_configured = true; }
static void release() { is_configured = false; }

template <int TILE>
static void zero() {
  __builtin_memset(rows_of(TILE), 0, sizeof *tiles);
}

template <int TILE>
static void load(const void* from, i64 pitch) {
  for (int row = 0; row < SIDE; ++row) __builtin_memcpy(rows_of(TILE)[row], (const u32*)from + row * pitch, 64);
}

template <int TILE>
static void store(void* to, i64 pitch) {
  for (int row = 0; row < SIDE; ++row) __builtin_memcpy((u32*)to + row * pitch, rows_of(TILE)[row], 64);
}

AG_INLINE f32x flushed(f32x value) { return ((u32x)value & 0x7f800000) == 0 ? f32x{} : value; }

// As Intel's manual defines TDPBF16PS: the halves of the pairs are summed apart, and subnormals count as zero.
static void emulate_product(int sums, int left, int right) {
  for (int row = 0; row < SIDE; ++row)
    for (int column = 0; column < SIDE; column += W) {
      f32x low{}, high{};
      for (int step = 0; step < SIDE; ++step) {
        const u32x a = splat(rows_of(left)[row][step]), b = read(&rows_of(right)[step][column], 1, W);
        low = flushed(low + flushed((f32x)(a << 16)) * flushed((f32x)(b << 16)));
        high = flushed(high + flushed((f32x)(a & 0xffff0000)) * flushed((f32x)(b & 0xffff0000)));
      }
      f32* const total = (f32*)&rows_of(sums)[row][column];
      store_floats(total, flushed(flushed(load_floats(total)) + flushed(low + high)));
    }
}

template <int SUMS, int LEFT, int RIGHT>
static void multiply_add() {
  emulate_product(SUMS, LEFT, RIGHT);
}

#else

// Each thread has a configuration of its own, and oneDNN may have changed it since our last task.
AG_INLINE void configure() {
  alignas(64) static constexpr struct {
    u8 palette, first_row, reserved[14];
    u16 row_bytes[16];
    u8 rows[16];
  } CONFIGURATION{1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  static_assert(sizeof CONFIGURATION == 64);
  asm volatile("ldtilecfg %0" : : "m"(CONFIGURATION));
}

AG_INLINE void release() { asm volatile("tilerelease"); }

template <int TILE>
AG_INLINE void zero() {
  asm volatile("tilezero %%tmm%c0" : : "i"(TILE));
}

template <int TILE>
AG_INLINE void load(const void* from, i64 pitch) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(TILE) : "memory");
}

template <int TILE>
AG_INLINE void store(void* to, i64 pitch) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(pitch), "i"(TILE) : "memory");
}

template <int SUMS, int LEFT, int RIGHT>
AG_INLINE void multiply_add() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(SUMS), "i"(LEFT), "i"(RIGHT));
}

#endif

}  // namespace ag::amx
