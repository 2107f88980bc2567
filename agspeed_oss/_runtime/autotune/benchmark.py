"""Benchmarks a compiled graph against eager: forward and backward, on scratch copies of the inputs."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._compiler.target import Context, target_of
from agspeed_oss._runtime.dry_run import dry_run
from agspeed_oss._support.record import BENCHMARK_GIVES_UP_AT
from agspeed_oss._torch.aot.interception import belongs_to_a_module

from . import forgetting
from .autotuner import Times

ENTRY_SECONDS = 3e-5  # Dynamo's guards, which the benchmark does not see and eager would not pay
LEAST_SECONDS = 0.1  # quick graphs repeat for this long, since their times are the noisiest
MOST_RUNS_IN_A_TURN = 20
OBSERVER_SHOWS_BELOW = 1.0  # seconds
DECISIVE_FACTORS = (1.25, 1.1, 1.0)  # by round

Run = Callable[[], float]


def benchmark_against_eager(
    compiled: Callable[..., Sequence[Any]],
    eager: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    mutated: Sequence[bool],
    device: torch.device,
    eager_has_run: bool,
    module: GraphModule,
    warm_ups: int = 1,
) -> Times:
    """Returns both times, and changes nothing of the user's. Eager's is a lower bound if it is far behind."""
    target, gradient_bytes = target_of(device), 0
    may_forget = forgetting.is_safe(module, target)

    def run(function: Callable[..., Sequence[Any]], saving: Context | None = None) -> float:
        scratch = [_scratch(value, copy) for value, copy in zip(inputs, mutated, strict=True)]
        leaves = [leaf for leaf, _ in scratch if getattr(leaf, "requires_grad", False)]

        def step() -> None:
            nonlocal gradient_bytes
            gradient_bytes = _step(function, [value for _, value in scratch], leaves)

        with dry_run(device), saving or contextlib.nullcontext():
            return target.wall_time(step, device)

    def run_ours() -> float:
        return run(compiled) + ENTRY_SECONDS

    @functools.cache
    def zeros(bits: int, dtype: torch.dtype) -> torch.Tensor:
        return target.zeros_for_reading(1 << bits, dtype, device)

    def lower_bound(limit: float) -> float:
        try:
            return run(
                eager, forgetting.everything(zeros, time.perf_counter() + limit) if may_forget else None
            )
        except forgetting.OutOfTime:
            return limit

    def making_room(*arguments: Any) -> Sequence[Any]:
        """We hold the inputs, the results and their gradients throughout backward. A real step need not."""
        with forgetting.the_first(_bytes_held(inputs, mutated) + 2 * gradient_bytes):
            return eager(*arguments)

    run_eager, release = functools.partial(run, eager), target.release_spare_memory
    for _ in range(warm_ups):
        run_ours()  # builds and autotunes its kernels
    ours = run_ours()
    if target.benchmarks_in_turns:
        run_eager = functools.partial(run, making_room) if may_forget else run_eager
        ours, theirs = _benchmark_in_turns(ours, run_ours, run_eager, release)
    elif ours > target.long_step_seconds:
        if ours < OBSERVER_SHOWS_BELOW:  # that run has also timed each instruction, for the report
            ours = min(ours, run_ours())
        ours, theirs = _long_benchmark(ours, run_ours, run_eager, lower_bound, release, eager_has_run)
    else:
        ours, theirs = short_benchmark(ours, run_ours, run_eager)
    release()
    return {"compiled": ours, "eager": theirs}


def short_benchmark(ours: float, run_ours: Run, run_eager: Run) -> tuple[float, float]:
    run_eager()
    theirs, began = math.inf, time.perf_counter()
    for round_number in range(1000):
        theirs = min(theirs, run_eager())
        decisive = DECISIVE_FACTORS[round_number] if round_number < len(DECISIVE_FACTORS) else 0
        if time.perf_counter() - began > LEAST_SECONDS and theirs > decisive * ours:
            break
        ours = min(ours, run_ours())
    return ours, theirs


def _benchmark_in_turns(
    ours: float, run_ours: Run, run_eager: Run, release: Callable[[], None]
) -> tuple[float, float]:
    def best(run: Run, seconds: float) -> float:
        return min(run() for _ in range(min(math.ceil(LEAST_SECONDS / seconds), MOST_RUNS_IN_A_TURN) + 1))

    ours = best(run_ours, ours)
    release()
    run_eager()  # sets up libraries, and gets its memory
    return ours, best(run_eager, ours)


def _long_benchmark(
    ours: float,
    run_ours: Run,
    run_eager: Run,
    lower_bound: Callable[[float], float],
    release: Callable[[], None],
    eager_has_run: bool,
) -> tuple[float, float]:
    """The two sides never hold their memory at once, or the benchmark would set the process's peak."""

    def alone(run: Run) -> float:
        release()
        return min(run(), run())  # the first faults its memory in

    release()
    hopeless = BENCHMARK_GIVES_UP_AT * ours
    if not eager_has_run and lower_bound(3 * hopeless) >= 3 * hopeless:  # a first run sets up libraries
        return ours, hopeless
    if (theirs := lower_bound(hopeless)) > DECISIVE_FACTORS[0] * ours:
        return ours, theirs
    ours = min(ours, alone(run_ours))
    if theirs > DECISIVE_FACTORS[1] * ours:
        return ours, theirs
    theirs = min(theirs, alone(lambda: lower_bound(hopeless)))
    return ours, theirs if theirs > ours else alone(run_eager)


def _scratch(value: Any, copy: bool) -> tuple[Any, Any]:
    """Returns a leaf that is cut off from the user's autograd graph, and the argument to pass."""
    if not isinstance(value, torch.Tensor):
        return value, value
    leaf = value.detach().requires_grad_(value.requires_grad)
    return leaf, leaf.clone() if copy else leaf


def _bytes_held(inputs: Sequence[Any], mutated: Sequence[bool]) -> int:
    """Counts the inputs that belong to no module, and the scratch copies."""
    tensors = (pair for pair in zip(inputs, mutated, strict=True) if isinstance(pair[0], torch.Tensor))
    return sum(
        _bytes(tensor) * (is_copied + (not belongs_to_a_module(tensor))) for tensor, is_copied in tensors
    )


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.nbytes if tensor.layout is torch.strided else 0


def _step(function: Callable[..., Sequence[Any]], inputs: list[Any], leaves: list[torch.Tensor]) -> int:
    """Returns the bytes of the gradients that backward began with."""
    roots = [output for output in function(*inputs) if getattr(output, "grad_fn", None) is not None]
    # A scalar output is presumably the loss, and the others are then only there to be looked at.
    roots = [root for root in roots if root.dim() == 0] or roots
    torch.clear_autocast_cache()  # as the end of an autocast block does, so that backward frees the casts
    if roots:
        with _torch.autocast_disabled():
            torch.autograd.grad(roots, leaves, [torch.ones_like(root) for root in roots], allow_unused=True)
    return sum(map(_bytes, roots))
