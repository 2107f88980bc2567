"""Counts the tasks into which a step is cut for many threads, and how many of the threads they keep busy.

It needs one core. The kernels and routines are cut for the threads, and their tasks then run one at a time.
Each task is timed, so that uneven ones show, and they are dealt to the threads on paper, as in a real run.
This says nothing of memory bandwidth, or of the cost of waking threads. The optimizer is left out.
"""

import ctypes
import heapq
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

import agspeed_oss
from agspeed_oss._compiler.ir.program import Launch
from agspeed_oss._frontend.optimize import session_of
from agspeed_oss._runtime.autotune.autotuner import Autotuner
from agspeed_oss._runtime.executor.executable import Visit
from agspeed_oss._support.record import Choice
from agspeed_oss._targets.cpu import binaries, routines
from benchmarks.harness import selection, workload_file
from benchmarks.harness.workload_file import Workload

WELL_CUT, MOST_OF_A_STEP = 0.8, 0.95  # shares: of the threads that are busy, and of the time
RUNS = 4  # each task's best time counts. They run in either order, since the first finds the caches cold.

# This takes the place of threads.h.
_TIMED_TASKS = """
#include <time.h>

extern "C" {
struct { void (*note)(ag::i64, ag::i64, const double*); ag::i64 threads, backwards; }* agspeed_parallel_for;
}

namespace ag {

template <class Body>
void timed(i64 tasks, i64 workers, Body body) {
  double* seconds = static_cast<double*>(__builtin_malloc(tasks * sizeof(double)));
  for (i64 done = 0; done < tasks; ++done) {
    const i64 task = agspeed_parallel_for->backwards ? tasks - 1 - done : done;
    timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began), body(task), clock_gettime(CLOCK_MONOTONIC, &ended);
    seconds[task] = ended.tv_sec - began.tv_sec + 1e-9 * (ended.tv_nsec - began.tv_nsec);
  }
  agspeed_parallel_for->note(tasks, workers, seconds);
  __builtin_free(seconds);
}

template <class Body>
void in_ranges(i64 tasks, bool threaded, Body body) {
  const i64 threads = threaded ? agspeed_parallel_for->threads : 1, each = (tasks + threads - 1) / threads;
  if (tasks) timed((tasks + each - 1) / each, threads, [&](i64 n) {
    body(n * each, (n + 1) * each < tasks ? (n + 1) * each : tasks);
  });
}

template <class Body>
void share_out(i64 tasks, i64 workers, Body body) {
  if (tasks) timed(tasks, workers, [&](i64 task) { body(task, task % workers); });
}

}  // namespace ag
"""
_Note = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_double))


class _Watch(ctypes.Structure):
    _fields_ = (("note", _Note), *binaries.integers("threads", "backwards"))


@dataclass
class Round:
    """Holds tasks that run side by side, after which the threads wait for each other."""

    workers: int
    seconds: list[float]  # of each task

    @property
    def duration(self) -> float:
        free_at = [0.0] * self.workers
        for each in self.seconds:
            heapq.heapreplace(free_at, free_at[0] + each)
        return max(free_at)


@dataclass
class Cut:
    """Holds the rounds of one kernel or routine at one shape, over all of its uses in a step."""

    name: str
    rounds: list[Round]
    threads: int
    elements: int = 0  # in its largest tensor

    @property
    def work(self) -> float:
        return sum(sum(each.seconds) for each in self.rounds)

    @property
    def duration(self) -> float:
        return sum(each.duration for each in self.rounds)

    @property
    def busy(self) -> float:
        return self.work / (self.threads * self.duration)

    @property
    def tasks(self) -> list[int]:
        return list(dict.fromkeys(len(each.seconds) for each in self.rounds))


def main(argv: list[str] | None = None) -> int:
    parser = selection.parser("python -m benchmarks.studies.threads", __doc__, precision="fp32", scale=1)
    parser.add_argument("--threads", type=selection.positive, default=64, help="default: 64")
    parser.add_argument("--worst", type=int, default=0, metavar="N", help="also list the N that idle most")
    args = parser.parse_args(argv)
    print(f"Cut for {args.threads} threads at scale {args.scale}, and run one task at a time\n")
    print(f"| workload | precision | work that keeps {WELL_CUT:.0%} busy | threads busy over the step |")
    print("| --- | --- | ---: | ---: |")
    shares = []
    for name, workload in selection.chosen(parser, args).items():
        for precision in args.precision:
            cuts = count(workload, args.threads, args.scale, precision)
            whole = Cut(name, [each for cut in cuts for each in cut.rounds], args.threads)
            shares.append(sum(cut.work for cut in cuts if cut.busy >= WELL_CUT) / whole.work)
            print(f"| {name} | {precision} | {shares[-1]:.1%} | {whole.busy:.0%} |", flush=True)
            for cut in sorted(cuts, key=lambda cut: cut.duration * (cut.busy - 1))[: args.worst]:
                share = cut.work / whole.work
                print(f"    {share:5.1%} of the work, {cut.busy:4.0%} busy, {cut.tasks} tasks: {cut.name}")
    return int(min(shares) < MOST_OF_A_STEP)


def count(workload: Workload, threads: int, scale: int = 1, precision: str = "fp32") -> list[Cut]:
    """An instruction that is left to ATen counts as one task."""
    model, (loss,) = workload_file.build(workload, scale, "cpu", 1)
    noted: list[Round] = []
    watch = _Watch(_Note(lambda tasks, workers, each: noted.append(Round(workers, each[:tasks]))), threads)
    runs: list[list[tuple[str, Round]]] = []
    elements: dict[str, int] = {}

    def observe(visit: Visit) -> Any:
        noted.clear()
        began = time.perf_counter()
        results = visit.run()
        rounds = noted or [Round(1, [time.perf_counter() - began])]
        name = _described(visit)
        runs[-1] += ((name, each) for each in rounds)
        elements[name] = max((tensor.numel() for tensor in visit.tensors), default=0)
        return results

    with _one_task_at_a_time(watch):
        agspeed_oss.optimize(model, backend="cpp", strict=True)
        for number in range(RUNS + 1):  # the first one compiles
            runs.append([])
            watch.backwards = number % 2
            model.zero_grad()
            with session_of(model).observed_by(observe):
                with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
                    found = loss(model)
                found.backward()

    best = defaultdict[str, list[Round]](list)
    for same in zip(*runs[1:], strict=True):
        (name, first), seconds = same[0], zip(*(each.seconds for _, each in same), strict=True)
        best[name].append(Round(first.workers, [*map(min, seconds)]))
    return [Cut(name, rounds, threads, elements[name]) for name, rounds in best.items()]


def _described(visit: Visit) -> str:
    shapes = [list(tensor.shape) for tensor in visit.tensors[: len(visit.instruction.operands)]]
    if isinstance(visit.instruction, Launch):
        shapes = [[axis.extent for axis in visit.instruction.kernel.axes]]
    return " ".join([visit.name, *map(str, shapes[:3])])


@contextmanager
def _one_task_at_a_time(watch: _Watch) -> Iterator[None]:
    def choose(
        _: Autotuner, name: str, _key: object, _device: object, candidates: Any, _measure: Any
    ) -> Choice:
        """Timings on one core cannot tell what many would choose. Our routines are the last candidates."""
        threaded = (each for each in candidates if each.startswith("threaded"))
        return Choice(name, dict.fromkeys(candidates), next(threaded, [*candidates][-1]))

    real_threads = torch.get_num_threads()
    prelude = "\n".join(_TIMED_TASKS if h.name == "threads.h" else h.read_text() for h in binaries.HEADERS)
    with (
        mock.patch.object(binaries, "_prelude", lambda: prelude),
        mock.patch.object(routines, "_builds", {}),
        mock.patch.object(binaries, "parallel_for_address", lambda: ctypes.addressof(watch)),
        mock.patch.object(torch, "get_num_threads", lambda: watch.threads),
        mock.patch.object(Autotuner, "choose", choose),
    ):
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(real_threads)


if __name__ == "__main__":
    sys.exit(main())
