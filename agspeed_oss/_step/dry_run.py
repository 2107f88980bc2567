"""Runs of a step that leave no trace: they write to copies, and draw from private generators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.target import private_draws, target_of
from agspeed_oss._runtime.autotune.autotuner import Times
from agspeed_oss._runtime.autotune.benchmark import ENTRY_SECONDS, short_race

from .program import StepProgram
from .specialization import Situation


def tune(program: StepProgram, situation: Situation) -> None:
    """So that a kernel that fails to build or to launch cannot leave half an update."""
    _seconds(program, situation, program.run)


def race(program: StepProgram, situation: Situation) -> Times:
    def ours() -> float:
        return _seconds(program, situation, program.run) + ENTRY_SECONDS

    eager = partial(_seconds, program, situation, partial(situation.play, for_tracing=False))
    return dict(zip(("compiled", "eager"), short_race(ours(), ours, eager), strict=True))


def _seconds(
    program: StepProgram, situation: Situation, step: Callable[[Sequence[Tensor], Sequence[float]], Any]
) -> float:
    tensors = program.with_copies(situation.tensors)
    try:
        with private_draws([program.device]), torch.autograd.set_multithreading_enabled(False):
            return target_of(program.device).wall_time(
                partial(step, tensors, situation.numbers), program.device
            )
    finally:
        torch.clear_autocast_cache()
