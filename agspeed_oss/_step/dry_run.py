"""Autotunes a step's program and benchmarks it against eager, on copies of the tensors that it writes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from agspeed_oss._runtime.autotune.autotuner import Times
from agspeed_oss._runtime.autotune.benchmark import ENTRY_SECONDS, short_benchmark
from agspeed_oss._runtime.dry_run import time_dry_run

from .program import StepProgram
from .specialization import Specialization


def autotune(program: StepProgram, spec: Specialization) -> None:
    """Runs the program once, so that a kernel that fails to build or launch cannot leave half an update."""
    _seconds(program, spec, program.run)


def benchmark_against_eager(program: StepProgram, spec: Specialization, warm_ups: int = 0) -> Times:
    """Warm-ups are for a CUDA graph, which needs our runs to share one set of copies."""
    shared = program.with_copies(spec.tensors) if warm_ups else None

    def ours() -> float:
        step = partial(program.run, shared or program.with_copies(spec.tensors), spec.numbers)
        return time_dry_run(step, program.device) + ENTRY_SECONDS

    for _ in range(warm_ups):
        ours()
    eager = partial(_seconds, program, spec, partial(spec.interpret, for_tracing=False))
    return dict(zip(("compiled", "eager"), short_benchmark(ours(), ours, eager), strict=True))


def _seconds(program: StepProgram, spec: Specialization, step: Callable[..., Any]) -> float:
    return time_dry_run(partial(step, program.with_copies(spec.tensors), spec.numbers), program.device)
