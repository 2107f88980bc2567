"""Times a few of the user's real steps, from a model's forward to the end of backward, for the report.

One step is timed at a time, for all models that its thread calls, since one loss may pass through several.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch

from agspeed_oss._compiler.target import TARGETS, Stopwatch, Target
from agspeed_oss._support import logs
from agspeed_oss._support.record import GraphRecord, Lap, Record, TimedStep
from agspeed_oss._torch.compat import engine

from .headline import gain

FIRST_STEPS = 3  # these are timed in a row, and then the gaps double
LONGEST_GAP = 256  # calls
MOST_CALLS = 64  # in one step; after more, backward is probably not coming


def _timed_on() -> tuple[Target, torch.device]:
    """Where the process uses an accelerator, the step is timed on that."""
    used = [(target, device) for target in TARGETS.values() if (device := target.current_device())]
    return min(used, key=lambda each: each[0].is_host)


def _stopwatch() -> Stopwatch:
    target, device = _timed_on()
    return target.stopwatch(device)


class StepTimer:
    def __init__(self) -> None:
        self.records: list[Record] = []
        self._thread, self._calls = threading.get_ident(), 0
        self._step, self._stop = TimedStep(), _stopwatch()
        self._last_forward: GraphRecord | None = None
        self._awaits_the_end = False

    def note_call(self, record: Record) -> None:
        if threading.get_ident() == self._thread:
            self._calls += 1
            if record not in self.records:
                self.records.append(record)
            if self._calls > MOST_CALLS:
                discard()

    def time(self, graph: GraphRecord, direction: str, function: Callable[[], Any]) -> Any:
        """Eager code is charged to the graph whose forward it follows, or whose backward it precedes."""
        self._lap(graph if direction == "backward" else self._last_forward, is_compiled=False)
        result = function()
        self._lap(graph, is_compiled=True)
        self._last_forward = graph if direction == "forward" else None
        if direction == "step":
            self._finish()
        elif direction == "backward" and not self._awaits_the_end:
            self._awaits_the_end = True
            engine.after_this_pass(self._finish)
        return result

    def _lap(self, graph: GraphRecord | None, is_compiled: bool) -> None:
        self._step.laps.append(Lap(graph, is_compiled, self._stop()))
        self._stop = _stopwatch()

    def _finish(self) -> None:
        if _running is not self:
            return
        self._lap(None, is_compiled=False)
        discard()
        target, device = _timed_on()
        for record in self.records:
            record.timed_steps.append(self._step)
            if len(record.timed_steps) == 1 or record in _unannounced:
                _unannounced[record] = target.fence(device)
                _announce_if_known(record)
            if len(record.timed_steps) < FIRST_STEPS:
                record.next_timed_call = 0


_running: StepTimer | None = None
# Records whose gain has yet to be logged, each with a fence behind its last timed step.
_unannounced = WeakKeyDictionary[Record, Callable[[], bool]]()


def _announce_if_known(record: Record) -> None:
    """A GPU lags behind the host, and a line in the log is not worth a wait for it."""
    if (is_done := _unannounced.get(record)) and is_done() and _unannounced.pop(record, None):
        logs.announce(f"{record.name}: {gain(record)}")


def note_call(record: Record) -> None:
    """Counts a call with gradients enabled, and starts to time its step if one is due."""
    global _running
    record.training_calls += 1
    if _unannounced:
        _announce_if_known(record)
    is_due = record.training_calls >= record.next_timed_call
    if is_due and not _running and record.tuning_done:
        record.next_timed_call = record.training_calls + min(3 * record.training_calls, LONGEST_GAP)
        _running = StepTimer() if record.programs_in_use else None
    if _running:
        _running.note_call(record)


def timer_for(record: Record) -> StepTimer | None:
    timer = _running
    return timer if timer and record in timer.records else None


def discard() -> None:
    """Forgets the step that is being timed, as when it compiles something."""
    global _running
    _running = None
