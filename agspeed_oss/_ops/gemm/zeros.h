// Finds lines of zeros, which padding leaves in a batch's gradients. Follows matrix.h.
//
// A product with zero is zero only if the other factor is finite. So a routine that leaves a line out first checks
// what it would have met, and an overflow spreads exactly as it does in ATen.

namespace ag {

AG_INLINE bool is_all_zeros(const Stored* line, i64 count) {
  // In pieces, since a line that is not all zeros nearly always shows that at once.
  for (i64 begin = 0, piece = W; begin < count; begin += piece, piece = 8 * W) {
    Mask found{};
    for_vectors(least(piece, count - begin),
                [&](i64 at, int lanes) AG_ALWAYS { found |= load<Element>(line + begin + at, 1, lanes) != 0; });
    if (!is_zero(found)) return false;
  }
  return true;
}

AG_INLINE bool is_all_finite(const Stored* first, i64 count, i64 lines = 1, i64 stride = 0) {
  Mask found{};
  for (const Stored* line = first; lines--; line += stride)
    for_vectors(count, [&](i64 at, int lanes) AG_ALWAYS {
      found |= ((Mask)load<Element>(line + at, 1, lanes) & 0x7f800000) == 0x7f800000;
    });
  return is_zero(found);
}

}  // namespace ag
