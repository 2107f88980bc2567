// The two ways in which tasks reach threads. No result depends on which thread does which.

// torch_parallel_for, filled in when the library is loaded. OpenMP of our own could bring a second runtime.
extern "C" {
int (*agspeed_parallel_for)(ag::i64, ag::i64, ag::i64, void (*)(ag::i64, ag::i64, void*), void*);
}

namespace ag {

// Calls `body(begin, end)` once on each thread, for equal ranges of the tasks.
template <class Body>
void in_ranges(i64 tasks, bool threaded, Body body) {
  if (!threaded) return body(0, tasks);
  const auto call = [](i64 begin, i64 end, void* context) { (*static_cast<Body*>(context))(begin, end); };
  agspeed_parallel_for(0, tasks, 1, call, &body);
}

// Calls `body(task, worker)` for each task. A worker begins with the range that `in_ranges` would give it, whose
// data the last kernel has left in its core's cache. It then helps the others with theirs.
template <class Body>
void share_out(i64 tasks, i64 workers, Body body) {
  if (tasks < workers) workers = tasks;
  if (!tasks) return;
  struct alignas(64) {
    i64 next, end;
  } ranges[workers];
  for (i64 n = 0; n < workers; ++n) ranges[n] = {tasks * n / workers, tasks * (n + 1) / workers};
  auto* const first = ranges;
  in_ranges(workers, workers > 1, [&](i64 worker, i64) {
    for (i64 turn = 0; turn < workers; ++turn) {
      auto& range = first[(worker + turn) % workers];
      while (__atomic_load_n(&range.next, __ATOMIC_RELAXED) < range.end)
        if (const i64 task = __atomic_fetch_add(&range.next, 1, __ATOMIC_RELAXED); task < range.end)
          body(task, worker);
    }
  });
}

}  // namespace ag
