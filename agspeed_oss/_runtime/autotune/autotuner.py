"""The autotuner: picks the fastest of some candidates once, and caches the choice in memory and on disk."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any

import torch

from agspeed_oss._compiler.target import target_of
from agspeed_oss._support.cache import Cache, code_version, digest
from agspeed_oss._support.record import Choice
from agspeed_oss._torch.compat.cpu_library import onednn_matmul_precision

Times = dict[str, float | None]
Clock = Callable[[Callable[[], Any], torch.device], float]

NOISE = 0.04  # a challenger must beat the favourite by this share
MEASURING_SHARE = 0.75  # of a run that is given up
OUR_ROUTINES = ("winograd", "ours")  # how their names begin, the likelier winner first; others are ATen's ops


def device_time(function: Callable[[], Any], device: torch.device) -> float:
    return target_of(device).device_time(function, device)


class TuningPaused(BaseException):
    """It ends a run, and is nobody's fault. The choices stay, so the next run gets further."""


class Autotuner:
    def __init__(self, cache: Cache, choices: list[Choice], clock: Clock = device_time) -> None:
        self._cache, self._choices, self.clock = cache, choices, clock
        self._made: dict[str, Choice] = {}
        self._measuring_seconds = 0.0
        self._limit = threading.local()

    @contextlib.contextmanager
    def limited_to(self, seconds: float) -> Iterator[None]:
        """Raises `TuningPaused` after so much measuring, unless too much else would be repeated."""
        began, before = time.perf_counter(), self._measuring_seconds

        def is_reached() -> bool:
            measuring = self._measuring_seconds - before
            return measuring > max(seconds, MEASURING_SHARE * (time.perf_counter() - began))

        self._limit.is_reached = is_reached
        try:
            yield
        finally:
            del self._limit.is_reached

    def has_chosen(self, key: object, device: torch.device, candidates: Collection[str]) -> bool:
        key = _full_key(key, device, candidates)
        return key in self._made or self._recall(key, candidates) is not None

    def choose(
        self,
        name: str,
        key: object,
        device: torch.device,
        candidates: Collection[str],
        measure: Callable[[], Times],
    ) -> Choice:
        """Returns the cached choice for this key, or a new one from `measure`. The default comes first."""
        if torch.are_deterministic_algorithms_enabled():
            return Choice(name, dict.fromkeys(candidates), next(iter(candidates)))
        key = _full_key(key, device, candidates)
        if key not in self._made:
            times = self._recall(key, candidates) or self._measure_alone(key, candidates, measure, device)
            self._made[key] = Choice(name, times, winner(times))
            self._choices.append(self._made[key])
        return self._made[key]

    def _measure_alone(
        self, key: str, candidates: Collection[str], measure: Callable[[], Times], device: torch.device
    ) -> Times:
        """The ranks of one host take turns, and one that has waited often finds its answer stored."""
        if getattr(self._limit, "is_reached", bool)():
            raise TuningPaused
        target_of(device).synchronize(device)  # a collective in flight may need a rank that awaits its turn
        with self._cache.turn():
            if (times := self._recall(key, candidates)) is None:
                began, measured = time.perf_counter(), measure()
                self._measuring_seconds += time.perf_counter() - began
                # If we were suspended meanwhile, another process may have chosen, and used its choice.
                times = self._recall(key, candidates) or measured
                # If nothing could be timed, as for want of memory, the default serves this process alone.
                if any(seconds is not None for seconds in times.values()):
                    self._cache.store(key, times)
        return times

    def _recall(self, key: str, candidates: Collection[str]) -> Times | None:
        stored = self._cache.load(key) or {}
        if set(stored) == set(candidates) and all(isinstance(each, float | None) for each in stored.values()):
            return {candidate: stored[candidate] for candidate in candidates}
        return None


def winner(times: Times) -> str:
    """Returns the fastest, or a favourite within the noise. Our routines are built for cold operands."""
    default = next(iter(times))
    favourites = [name for name in times if name.startswith(OUR_ROUTINES)] or [default]
    scores = {name: t * (1 - NOISE * (name in favourites)) for name, t in times.items() if t is not None}
    return min(scores, key=scores.__getitem__, default=default)


def likely_winner(candidates: Collection[str], operand: torch.Tensor) -> str:
    """Picks without timing. Where they are candidates at all, our routines win for nine shapes in ten."""
    if not target_of(operand.device).favours_our_routines(operand.dtype):
        return next(iter(candidates))
    return next((name for name in OUR_ROUTINES if name in candidates), next(iter(candidates)))


def _full_key(key: object, device: torch.device, candidates: Collection[str]) -> str:
    # `set_float32_matmul_precision` may let oneDNN use faster units than our routines do.
    settings = torch.get_num_threads(), onednn_matmul_precision()
    return digest(key, list(candidates), _machine(device), settings, code_version())


@cache
def _machine(device: torch.device) -> tuple[str, ...]:
    return target_of(device).hardware(device), torch.__version__
