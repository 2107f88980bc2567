"""A place in a program that one of several equivalent routines can fill."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Instruction, View
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.routine import BoundRoutine, Routine, Sizes
from agspeed_oss._compiler.target import target_of

from .autotuner import OUR_ROUTINES, Autotuner, Times

log = logging.getLogger(__name__)

MOST_ROUNDS = 5
BUDGET_SECONDS = 0.02  # for repeat timings; one run of a slow candidate says enough
HOPELESS = 1.5  # times the best
SET_UP_SECONDS = 0.25  # the most that a first run plausibly spends on one-off work, such as growing the pool
SAMPLES = 4096
# In a real step, unlike in a timing loop, the code of Python and of ATen is in no cache.
PYTHON_SECONDS, ATEN_SECONDS = 2e-4, 2e-5

Trial = Callable[[], tuple[float, Sequence[Tensor]]]


class AutotuneSite:
    """It picks a candidate on the live operands of its first step, and keeps it for all steps and sizes."""

    def __init__(
        self, autotuner: Autotuner, name: str, key: object, candidates: dict[str, Routine], is_kernel: bool
    ) -> None:
        self.name, self.is_kernel = name, is_kernel
        self._autotuner, self._key, self._candidates = autotuner, key, candidates
        self._winner = next(iter(candidates)) if len(candidates) == 1 else None

    @property
    def is_left_to_aten(self) -> bool:
        return not (self.is_kernel or (self._winner or "").startswith(OUR_ROUTINES))

    def prepare(self, instruction: Instruction, tensors: Sequence[Tensor], sizes: Sizes) -> BoundRoutine:
        if self._winner is None:
            trials = {
                name: self._trial(routine, instruction, tensors, sizes)
                for name, routine in self._candidates.items()
            }
            measure = partial(self._measure, trials)
            self._winner = self._autotuner.choose(
                self.name, self._key, tensors[0].device, trials, measure
            ).winner
        return self._candidates[self._winner](sizes)

    def _trial(
        self, routine: Routine, instruction: Instruction, tensors: Sequence[Tensor], sizes: Sizes
    ) -> Trial:
        """A step's results hold nothing yet, so running it again has no side effect."""
        device, prepared = tensors[0].device, cache(lambda: routine(sizes))

        def trial() -> tuple[float, Sequence[Tensor]]:
            work, results = prepared(), list[Tensor]()
            given = _with_results(instruction, tensors, sizes) if work.fills else tensors
            seconds = self._autotuner.clock(
                lambda: results.extend(perform(work, instruction, given, sizes)), device
            )
            if not self.is_kernel:
                seconds += target_of(device).page_fault_seconds(results)
                seconds += PYTHON_SECONDS if work.thunk is None else ATEN_SECONDS * work.calls_torch
            return seconds, results

        return trial

    def _measure(self, trials: Mapping[str, Trial]) -> Times:
        times: dict[str, float] = {}
        expected = None
        for name, trial in trials.items():
            try:
                seconds, results = trial()
                found = [_take_sample(result) for result in results if result is not None]
                del results
            except IndexError:  # the user's labels are at fault, not the candidate
                raise
            except Exception as error:
                if name == [*trials][-1] and not times:
                    raise
                log.debug("%s: dropped %s, which failed: %s", self.name, name, error)
                continue
            expected = expected or found
            if all(map(_agree, found, expected)):
                times[name] = seconds
            else:
                log.debug("%s: dropped %s, whose result differs", self.name, name)

        # A first run may include one-off set-up, so each quick candidate gets a second before it is judged.
        spent = 0.0
        for round_number in range(MOST_ROUNDS):
            best = min(times.values())
            contenders = [
                n
                for n, time in times.items()
                if time < HOPELESS * best or (round_number == 0 and time < max(3 * best, SET_UP_SECONDS))
            ]
            if len(contenders) < 2 or (round_number and spent > BUDGET_SECONDS):
                break
            for name in contenders:
                with contextlib.suppress(torch.OutOfMemoryError, MemoryError):  # its first time will do
                    seconds = trials[name]()[0]
                    times[name], spent = min(times[name], seconds), spent + seconds
        return {name: times.get(name) for name in trials}


def perform(
    work: BoundRoutine, instruction: Instruction, tensors: Sequence[Tensor], sizes: Sizes
) -> Sequence[Tensor]:
    """Returns the step's results. `tensors` are its operands, and may be followed by buffers for those."""
    count = len(instruction.operands)
    if not work.fills:
        return work.run(tensors[:count])
    work.run(tensors := _with_results(instruction, tensors, sizes))
    return tensors[count:]


def _with_results(instruction: Instruction, tensors: Sequence[Tensor], sizes: Sizes) -> Sequence[Tensor]:
    return (
        tensors
        if len(tensors) > len(instruction.operands)
        else [*tensors, *map(_empty, sizes(list(instruction.writes)))]
    )


def _empty(view: View) -> Tensor:
    layout: Any = view.sizes, view.strides
    device, dtype = view.buffer.device, TORCH_DTYPES[view.dtype]
    if target_of(device).pools(cast(int, view.span) * dtype.itemsize):
        return torch.ops.agspeed.pooled_empty.default(*layout, dtype)
    return torch.empty_strided(*layout, dtype=dtype, device=device)


def _take_sample(output: Tensor) -> Tensor:
    """Elements spread over the tensor. They are then erased, so the next candidate cannot inherit them."""
    if output.numel() == 0:
        return output
    output = output.reshape(1) if output.dim() == 0 else output
    positions = torch.linspace(
        0, output.numel() - 1, min(output.numel(), SAMPLES), dtype=torch.float64
    ).long()
    positions = positions.to(output.device)
    sample = output.take(positions)
    if 0 not in output.stride():
        output.put_(positions, torch.zeros_like(sample))
    return sample


def _agree(found: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    tolerance = max(8 * torch.finfo(expected.dtype).eps, 1e-4)
    finite = expected.isfinite()  # a loss scaler's first steps overflow, each routine in its own way
    found, expected = found[finite].double(), expected[finite].double()
    return bool((found - expected).norm() <= tolerance * expected.norm())
