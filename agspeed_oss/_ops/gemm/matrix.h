// Reads the operands of a GEMM. The build defines `Element`, one of vector.h's element types.

namespace ag {

using Stored = Element::Stored;

// Calls `body(position, count)` for each vector of [0, end).
template <int LANES = W, class Body>
AG_INLINE void for_vectors(i64 end, Body body) {
  i64 position = 0;
  for (; position + LANES <= end; position += LANES) body(position, LANES);
  if (position < end) body(position, int(end - position));
}

// Compiles the body twice, so that its loops do not ask.
template <class Body>
AG_INLINE void either_way(bool condition, Body body) {
  condition ? body(true) : body(false);
}

// The processor does not foresee the jump to another line, though it follows a long one by itself.
constexpr i64 AHEAD = 12, FETCHED_BYTES = 1024;

AG_INLINE void fetch(const Stored* line, i64 count) {
  for (i64 at = 0; at < least(count, FETCHED_BYTES / sizeof(Stored)); at += 64 / sizeof(Stored))
    __builtin_prefetch(line + at);
}

constexpr int MOST_TAPS = 512;

// A list of lines, each a run of neighbouring elements. Lines are numbered by four coordinates.
//
// With taps, it is the patch matrix of a convolution, which is never built. The coordinates are then an image
// and a pixel, and a line joins one run of channels for each tap, with zeros where that lies off the image.
struct Matrix {
  i64 extents[4], strides[4];
  i64 start, batch_stride;
  i64 run;
  i64 taps;
  i64 steps[3], sizes[3], pitches[3];  // per pixel coordinate; and the image's own sizes and strides
  const i64 (*shifts)[3];              // of each tap
  const i64* picked;                   // of a plain matrix, the lines that count, or null for all

  static Matrix plain(i64 lines, i64 stride, i64 run) {
    return {{1, 1, 1, lines}, {0, 0, 0, stride}, 0, 0, run};
  }

  // A cursor looks one line past the last, so the list has room for another entry.
  void pick(i64* lines, i64 count) { lines[count] = 0, picked = lines, extents[3] = count + 1; }
  i64 place_of(i64 line) const { return picked ? picked[line] : line; }

  i64 lines() const { return extents[0] * extents[1] * extents[2] * extents[3]; }
  bool is_plain() const { return !taps && lines() == extents[3]; }
  i64 offset_of(const i64* shift) const {
    return shift[0] * pitches[0] + shift[1] * pitches[1] + shift[2] * pitches[2];
  }
};

// Walks through a matrix's lines without dividing.
struct Cursor {
  const Matrix& matrix;
  i64 at[4], offset;
  i64 interior_begin, interior_end;  // the image's columns, in this row, from which every tap is inside

  Cursor(const Matrix& matrix, i64 line) : matrix(matrix) {
    for (int d = 3; d > 0; --d) at[d] = line % matrix.extents[d], line /= matrix.extents[d];
    at[0] = line;
    locate();
  }

  void locate() {
    offset = matrix.start;
    for (int d = 0; d < 3; ++d) offset += at[d] * matrix.strides[d];
    offset += matrix.place_of(at[3]) * matrix.strides[3];
    if (!matrix.taps) return;
    // Taps are sorted along each dimension, so the first and the last are opposite corners.
    const i64 *first = matrix.shifts[0], *last = matrix.shifts[matrix.taps - 1];
    const bool row_inside = inside(first, 0) && inside(last, 0) && inside(first, 1) && inside(last, 1);
    interior_begin = -first[2], interior_end = row_inside ? matrix.sizes[2] - last[2] : 0;
  }

  AG_ALWAYS void advance() {
    offset += matrix.strides[3] * (matrix.picked ? matrix.picked[at[3] + 1] - matrix.picked[at[3]] : 1);
    if (++at[3] < matrix.extents[3]) return;
    for (int d = 3; d > 0 && at[d] == matrix.extents[d]; --d) at[d] = 0, ++at[d - 1];
    locate();
  }

  AG_ALWAYS i64 position(int d) const { return at[d + 1] * matrix.steps[d]; }
  AG_ALWAYS bool inside(const i64* shift, int d) const {
    return u64(position(d) + shift[d]) < matrix.sizes[d];
  }
  AG_ALWAYS bool sees(const i64* shift) const {
    return inside(shift, 0) & inside(shift, 1) & inside(shift, 2);
  }
  AG_ALWAYS bool sees_all() const { return position(2) >= interior_begin && position(2) < interior_end; }
};

// Reads the elements [first, first + count) of successive lines.
class Reader {
 public:
  const i64 count;
  bool fetches = true;  // the lines that follow

  Reader(const Matrix& matrix, const Stored* data, i64 line, i64 first, i64 count)
      : count(count), cursor_(matrix, line), data_(matrix.taps ? data : data + first) {
    for (i64 done = 0; matrix.taps && done < count;) {
      const i64 tap = (first + done) / matrix.run, skipped = (first + done) % matrix.run;
      const i64* shift = matrix.shifts[tap];
      const Piece piece{matrix.offset_of(shift) + skipped, least(matrix.run - skipped, count - done), shift};
      each_tap_[tap_count_++] = newest_ = piece;
      if (Piece* last = joined_ + joined_count_;
          joined_count_ && last[-1].offset + last[-1].length == piece.offset) {
        last[-1].length += piece.length;
      } else {
        joined_[joined_count_++] = piece;
      }
      done += piece.length;
    }
  }

  // Whether the next lines of a plain matrix are evenly spaced.
  bool has_neighbours(i64 lines) const {
    const Matrix& matrix = cursor_.matrix;
    return matrix.place_of(cursor_.at[3] + lines - 1) - matrix.place_of(cursor_.at[3]) == lines - 1;
  }

  // The next line, where it lies or else gathered in `spare`, which has a vector's room to spare.
  AG_ALWAYS const Stored* next(Stored* spare) {
    const Stored* line = cursor_.matrix.taps ? gather(spare) : data_ + cursor_.offset;
    if (fetches)
      fetch(data_ + cursor_.offset + newest_.offset + AHEAD * cursor_.matrix.strides[3], newest_.length);
    cursor_.advance();
    return line;
  }

 private:
  struct Piece {
    i64 offset, length;
    const i64* shift;
  };

  __attribute__((noinline)) const Stored* gather(Stored* spare) const {
    constexpr int LANES = sizeof(f32x) / sizeof(Stored);
    using Run = Vector<Stored, LANES>;
    const bool inside = cursor_.sees_all();
    const Piece* piece = inside ? joined_ : each_tap_;
    Stored* to = spare;
    for (const Piece* end = piece + (inside ? joined_count_ : tap_count_); piece < end;
         to += piece++->length) {
      const Stored* from =
          inside || cursor_.sees(piece->shift) ? data_ + cursor_.offset + piece->offset : nullptr;
      for_vectors<LANES>(piece->length, [&](i64 at, int count) AG_ALWAYS {
        const Run run = from ? read<Stored, LANES>(from + at, 1, count) : Run{};
        __builtin_memcpy(to + at, &run, sizeof run);
      });
    }
    return spare;
  }

  Cursor cursor_;
  const Stored* const data_;
  Piece newest_{0, count};  // the part of a line that the lines before it have not read
  int tap_count_ = 0, joined_count_ = 0;
  Piece each_tap_[MOST_TAPS], joined_[MOST_TAPS];
};

// Hands out parts of one allocation. Without memory, it only adds up how much is needed.
struct Scratch {
  char* memory;
  i64 used = 0;

  template <class T>
  T* take(i64 count) {
    T* part = memory ? reinterpret_cast<T*>(memory + used) : nullptr;
    used += round_up(count * sizeof(T), 64) + 64;
    return part;
  }
};

// How much scratch memory the constructor of `Kind` takes.
template <class Kind, class Problem>
static i64 bytes_for(const Problem& p) {
  Scratch counter{nullptr};
  Kind(p, counter);
  return counter.used;
}

}  // namespace ag
