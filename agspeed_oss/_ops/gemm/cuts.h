// What routines share in choosing how to cut their work into tasks. Follows tiles.h.

namespace ag {

constexpr i64 COLUMN_UNIT = 64;   // the widest panel of tiles.h
constexpr f64 STRAGGLING = 0.25;  // tasks by which the last worker ends late

// A cost model divides often, and runs once for each set of sizes. So it is compiled for size, which is quick.
#define AG_COLD static __attribute__((cold, noinline))

AG_COLD i64 parts_of(i64 total, i64 size) { return most(pieces(total, size), 1); }
AG_COLD i64 share_of(i64 total, i64 parts, i64 unit) { return parts_of(total, parts * unit) * unit; }

// Of the cuts that it is shown, it writes to its fields the one that should end first, or the least of equals.
template <int N>
struct Fastest {
  i64* const fields[N];
  f64 soonest = __builtin_inf();

  void consider(f64 task_cost, i64 tasks, i64 workers, const i64 (&cut)[N]) {
    const f64 end = task_cost * (parts_of(tasks, workers) + STRAGGLING);
    if (end > soonest || (end == soonest && !precedes(cut))) return;
    soonest = end;
    for (int n = 0; n < N; ++n) *fields[n] = cut[n];
  }

  bool precedes(const i64* cut) const {
    for (int n = 0; n < N; ++n)
      if (cut[n] != *fields[n]) return cut[n] < *fields[n];
    return false;
  }
};

}  // namespace ag
