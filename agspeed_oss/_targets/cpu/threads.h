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

// Calls `body(task, worker)` for each task. Workers take tasks as they come free.
template <class Body>
void share_out(i64 tasks, i64 workers, Body body) {
  i64 next = 0;
  if (tasks < workers) workers = tasks;
  in_ranges(workers, workers > 1, [&](i64 worker, i64) {
    for (i64 task; (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < tasks;) body(task, worker);
  });
}

}  // namespace ag
