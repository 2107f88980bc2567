"""Autotunes one instruction, such as a GEMM or a kernel launch: checks its candidates, and times them."""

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
from agspeed_oss._runtime.agreement import agree, sample

from .autotuner import OUR_ROUTINES, Autotuner, Times, likely_winner

log = logging.getLogger(__name__)

MOST_ROUNDS = 5
BUDGET_SECONDS = 0.02  # for repeat timings; one run of a slow candidate says enough
HOPELESS = 1.5  # times the best
SET_UP_SECONDS = 0.25  # the most that a first run plausibly spends on one-off work, such as growing the pool
# In a real step, unlike in a timing loop, the code of Python and of ATen is in no cache.
PYTHON_SECONDS, ATEN_SECONDS = 2e-4, 2e-5

Trial = Callable[[], tuple[float, Sequence[Tensor]]]


class AutotuneSite:
    """A site picks its candidate on the live operands of its first run, and keeps it for all sizes."""

    def __init__(
        self, autotuner: Autotuner, name: str, key: object, candidates: dict[str, Routine], is_kernel: bool
    ) -> None:
        self.name, self.is_kernel = name, is_kernel
        self._autotuner, self._key, self._candidates = autotuner, key, candidates
        self._winner = next(iter(candidates)) if len(candidates) == 1 else None

    @property
    def is_left_to_aten(self) -> bool:
        return not (self.is_kernel or (self._winner or "").startswith(OUR_ROUTINES))

    def prepare(self, inst: Instruction, tensors: Sequence[Tensor], sizes: Sizes) -> BoundRoutine:
        if self._winner is None and torch.are_deterministic_algorithms_enabled():
            self._winner = self._choose_untimed(inst, tensors, sizes)
        elif self._winner is None:
            trials = {n: self._trial(each, inst, tensors, sizes) for n, each in self._candidates.items()}
            measure, device = partial(self._measure, trials), tensors[0].device
            self._winner = self._autotuner.choose(self.name, self._key, device, trials, measure).winner
        return self._candidates[self._winner](sizes)

    def _choose_untimed(self, inst: Instruction, tensors: Sequence[Tensor], sizes: Sizes) -> str:
        """Takes the likely winner, if it agrees with the default: it may never have met this compiler.

        The verdict is not cached, since no run may depend on the operands of an earlier one.
        """
        default, likely = next(iter(self._candidates)), likely_winner(self._candidates, tensors[0])
        if likely == default:
            return default

        def untimed(name: str) -> Trial:
            return lambda: (0.0, perform(self._candidates[name](sizes), inst, tensors, sizes))

        return likely if likely in self._check({n: untimed(n) for n in (default, likely)}) else default

    def _trial(self, routine: Routine, inst: Instruction, tensors: Sequence[Tensor], sizes: Sizes) -> Trial:
        """An instruction's results hold nothing yet, so a trial has no side effect, and needs no dry run."""
        clock, device, prepared = self._autotuner.clock, tensors[0].device, cache(lambda: routine(sizes))

        def trial() -> tuple[float, Sequence[Tensor]]:
            bound, results = prepared(), list[Tensor]()
            given = _with_results(inst, tensors, sizes) if bound.fills else tensors
            seconds = clock(lambda: results.extend(perform(bound, inst, given, sizes)), device)
            # An accelerator works on while the host does, and a replay leaves the host out.
            if not self.is_kernel and target_of(device).is_host:
                seconds += target_of(device).page_fault_seconds(results)
                seconds += PYTHON_SECONDS if bound.thunk is None else ATEN_SECONDS * bound.calls_torch
            return seconds, results

        return trial

    def _check(self, trials: Mapping[str, Trial]) -> dict[str, float]:
        """Runs each candidate once. Returns the times of those that agree with the first that works."""
        times: dict[str, float] = {}
        expected = None
        for name, trial in trials.items():
            try:
                seconds, results = trial()
                # The next candidate may get the same memory, and must not inherit these values.
                found = [sample(result, erase=True) for result in results if result is not None]
                del results
            except IndexError:  # the user's labels are at fault, not the candidate
                raise
            except Exception as error:
                if name == [*trials][-1] and not times:
                    raise
                log.debug("%s: dropped %s, which failed: %s", self.name, name, error)
                continue
            expected = expected or found
            if all(map(agree, found, expected)):
                times[name] = seconds
            else:
                log.debug("%s: dropped %s, whose result differs", self.name, name)
        return times

    def _measure(self, trials: Mapping[str, Trial]) -> Times:
        times = self._check(trials)
        # A first run may include one-off set-up, so each quick candidate gets a second before it is judged.
        spent = 0.0
        for round_number in range(MOST_ROUNDS):
            best = min(times.values())
            limit = HOPELESS * best if round_number else max(3 * best, SET_UP_SECONDS)
            contenders = [name for name, time in times.items() if time < limit]
            if len(contenders) < 2 or (round_number and spent > BUDGET_SECONDS):
                break
            for name in contenders:
                with contextlib.suppress(torch.OutOfMemoryError, MemoryError):  # its first time will do
                    seconds = trials[name]()[0]
                    times[name], spent = min(times[name], seconds), spent + seconds
        return {name: times.get(name) for name in trials}


def perform(
    bound: BoundRoutine, inst: Instruction, tensors: Sequence[Tensor], sizes: Sizes
) -> Sequence[Tensor]:
    """Returns the instruction's results. `tensors` are its operands, and then maybe buffers to fill."""
    count = len(inst.operands)
    if not bound.fills:
        return bound.run(tensors[:count])
    bound.run(tensors := _with_results(inst, tensors, sizes))
    return tensors[count:]


def _with_results(inst: Instruction, tensors: Sequence[Tensor], sizes: Sizes) -> Sequence[Tensor]:
    has_results = len(tensors) > len(inst.operands)
    return tensors if has_results else [*tensors, *map(_empty, sizes(list(inst.writes)))]


def _empty(view: View) -> Tensor:
    layout: Any = view.sizes, view.strides
    device, dtype = view.buffer.device, TORCH_DTYPES[view.dtype]
    if target_of(device).pools(cast(int, view.span) * dtype.itemsize):
        return torch.ops.agspeed.pooled_empty.default(*layout, dtype)
    return torch.empty_strided(*layout, dtype=dtype, device=device)
