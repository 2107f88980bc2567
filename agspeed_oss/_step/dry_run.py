"""Runs of a step that leave no trace: they write to copies, and draw from private generators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.target import forked_rng, target_of
from agspeed_oss._runtime.autotune.autotuner import Times
from agspeed_oss._runtime.autotune.benchmark import ENTRY_SECONDS, short_benchmark

from .program import StepProgram
from .specialization import Specialization


def tune(program: StepProgram, specialization: Specialization) -> None:
    """So that a kernel that fails to build or to launch cannot leave half an update."""
    _seconds(program, specialization, program.run)


def race(program: StepProgram, specialization: Specialization) -> Times:
    def ours() -> float:
        return _seconds(program, specialization, program.run) + ENTRY_SECONDS

    eager = partial(_seconds, program, specialization, partial(specialization.play, for_tracing=False))
    return dict(zip(("compiled", "eager"), short_benchmark(ours(), ours, eager), strict=True))


def _seconds(
    program: StepProgram,
    specialization: Specialization,
    step: Callable[[Sequence[Tensor], Sequence[float]], Any],
) -> float:
    tensors = program.with_copies(specialization.tensors)
    try:
        with forked_rng([program.device]), torch.autograd.set_multithreading_enabled(False):
            return target_of(program.device).wall_time(
                partial(step, tensors, specialization.numbers), program.device
            )
    finally:
        torch.clear_autocast_cache()
