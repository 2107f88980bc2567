"""Checks each GPU kernel against ATen in its first launch, since it may never have met this GPU.

Kernels are compared one by one, on their live inputs. Whole graphs could not be: in bf16, two correct runs
of a deep network drift far apart, and a graph that communicates cannot be run twice.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from itertools import starmap
from typing import Any

import torch

from agspeed_oss._compiler.ir.program import Launch, Program
from agspeed_oss._compiler.reference import comparisons, slices
from agspeed_oss._compiler.target import target_of
from agspeed_oss._runtime.agreement import agree
from agspeed_oss._runtime.executor.executable import Observer, Visit
from agspeed_oss._torch.dynamo.utils import summary

log = logging.getLogger(__name__)

SAMPLED_SLICES = 8  # so that a large launch takes no longer to check than a small one


class FirstRunCheck:
    """This observer checks first launches. If a kernel turns out wrong, ATen replaces it from then on."""

    def __init__(self, program: Program, on_failure: Callable[[str], None]) -> None:
        launches = (inst for inst in program.instructions if isinstance(inst, Launch))
        self.unchecked = {k.kernel for k in launches if target_of(k.buffers[0].device).checks_first_launch}
        self._wrong: set[Any] = set()
        self._on_failure = on_failure

    def inside(self, observer: Observer | None) -> Observer:
        return (lambda visit: observer(replace(visit, run=lambda: self(visit)))) if observer else self

    def __call__(self, visit: Visit) -> Any:
        kernel = visit.instruction.kernel if isinstance(visit.instruction, Launch) else None
        if kernel not in self.unchecked:
            return visit.run()
        if kernel in self._wrong:
            return _through_aten(visit)
        if fault := fault_in(visit, SAMPLED_SLICES):
            self._wrong.add(kernel)
            _through_aten(visit)
            self._on_failure(f"the kernel {visit.name} {fault} in its first run")
        else:
            self.unchecked.discard(kernel)
        return visit.tensors[len(visit.instruction.reads) :]


def _through_aten(visit: Visit) -> Any:
    assert isinstance(visit.instruction, Launch)
    for part in slices(visit.instruction.kernel, visit.tensors, visit.sizes):
        part.write()
    return visit.tensors[len(visit.instruction.reads) :]


def fault_in(visit: Visit, most_slices: int | None = None) -> str | None:
    """Launches the kernel, and says what is wrong with it, if anything."""
    assert isinstance(visit.instruction, Launch)
    try:
        visit.run()
    except (torch.OutOfMemoryError, IndexError):  # the second is for the user's labels
        raise
    except Exception as error:
        return f"failed ({summary(error)})"
    noise = torch.Generator(visit.tensors[0].device).manual_seed(0)  # not the user's
    try:
        parts = comparisons(visit.instruction.kernel, visit.tensors, visit.sizes, noise, most_slices)
        if not all(starmap(agree, parts)):
            return "disagreed with ATen"
    except torch.OutOfMemoryError:
        log.warning("a kernel runs unchecked, because there is no memory left to compare it with ATen")
    return None
