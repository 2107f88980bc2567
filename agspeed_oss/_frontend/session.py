"""Holds what one model's graphs share. It never refers to the model, which Dynamo would then keep alive."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from weakref import WeakSet

import torch

from agspeed_oss import _torch
from agspeed_oss._runtime import Autotuner, Linker, Observer
from agspeed_oss._runtime.cuda_graphs import manager
from agspeed_oss._step.capture.builder import CaptureLevel, StepGraphBuilder
from agspeed_oss._support import logs
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError, FallbackWarning
from agspeed_oss._support.options import Options
from agspeed_oss._support.record import GraphRecord, Record
from agspeed_oss._support.routes import Decision, Reason, Route
from agspeed_oss._torch.compat import engine
from agspeed_oss._torch.dynamo import generators

from . import step_timer
from .bypass import BypassWatch
from .custom_functions import CustomFunctions
from .dynamic_shapes import DynamicShapes

log = logging.getLogger(__name__)

# It is held while building and autotuning: the IR's tables are not thread-safe, and timings need the cores.
COMPILING = threading.RLock()
# A fork waits for it. The child could never release another thread's locks, nor undo its patches to torch.
os.register_at_fork(
    before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release
)


class _ThisThread(threading.local):
    is_paused = False


class _Watch(threading.local):
    observer: Observer | None = None
    decisions: list[Decision] | None = None


this_thread = _ThisThread()


@contextlib.contextmanager
def _set_for_this_thread(state: threading.local, name: str, value: object) -> Iterator[None]:
    """Backward stays on this thread too. A GPU's would run on one that serves all, checkpoints included."""
    earlier = getattr(state, name)
    try:
        setattr(state, name, value)
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        setattr(state, name, earlier)


class Session:
    is_for_evaluation = False

    def __init__(
        self, options: Options, record: Record, on_tuned: Callable[[], None] | None = None, identity: str = ""
    ) -> None:
        """Another process knows the model by its `identity`."""
        self.options = options
        self.record = record
        self.identity = identity
        self.shapes = DynamicShapes(identity, partial(Cache.open, options.cache_directory))
        self.may_trace = True
        self.is_setting_up = False  # until the call ends
        self.suspected: dict[str, str] = {}
        self.recompile_cause: str | None = None  # of the frame that is being traced
        self.is_over = False
        self.bypass = BypassWatch()
        self.custom_functions = CustomFunctions()
        self.modules = WeakSet[torch.nn.Module]()  # those that have its entries
        self.steps = StepGraphBuilder()
        self.steps.eager_frames.context = self._handed_back
        self.must_capture_anew = False
        self._working_in_call, self._working_since = -1, 0.0
        self._on_tuned = on_tuned
        self._warned: set[str] = set()
        self._watch = _Watch()

    @property
    def observer(self) -> Observer | None:
        """Each thread has its own."""
        return self._watch.observer

    def watcher(self) -> Reason | None:
        """Says who wants to see this thread's calls from inside, if anybody does."""
        return _torch.watcher() or (Reason.VERIFY if self._watch.observer else None)

    def note(self, subject: Record | GraphRecord, route: Route, reason: Reason) -> None:
        """Counts a decision of the dispatcher's for the report, and logs the first of each kind."""
        decision = route, reason
        if not (count := subject.decisions.get(decision, 0)):
            log.debug('%s takes the route "%s", because %s', subject.name, route.value, reason.value)
        subject.decisions[decision] = count + 1
        if (collected := self._watch.decisions) is not None:
            collected.append(decision)

    @contextlib.contextmanager
    def collecting_decisions(self) -> Iterator[list[Decision]]:
        earlier, self._watch.decisions = self._watch.decisions, []
        try:
            yield self._watch.decisions
        finally:
            self._watch.decisions = earlier

    def _handed_back(self) -> contextlib.AbstractContextManager[None]:
        """A graph has met an error, or a step is not compiled. Python then runs its frame from the start."""
        if (collected := self._watch.decisions) is not None:
            collected.append((Route.EAGER, Reason.WOULD_RAISE))
        return self.all_eager()

    @cached_property
    def cache(self) -> Cache:
        return Cache.open(self.options.cache_directory)

    @cached_property
    def autotuner(self) -> Autotuner:
        return Autotuner(self.cache, self.record.choices)

    @cached_property
    def linker(self) -> Linker:
        return Linker(self.options.backend, self.cache, self.autotuner)

    def announce_if_tuned(self) -> None:
        if self._on_tuned and self.record.tuning_done:
            announce, self._on_tuned = self._on_tuned, None
            announce()

    def end(self) -> None:
        self.is_over = True
        self.bypass.stop()
        manager.release_all()

    @staticmethod
    def all_eager() -> contextlib.AbstractContextManager[None]:
        """Pauses every model on this thread, since one may call another."""
        return _set_for_this_thread(this_thread, "is_paused", True)

    def observed_by(self, observer: Observer | None) -> contextlib.AbstractContextManager[None]:
        return _set_for_this_thread(self._watch, "observer", observer)

    def stage(self, message: str) -> contextlib.AbstractContextManager[None]:
        step_timer.discard()
        if self._working_in_call != self.record.calls:
            self._working_in_call, self._working_since = self.record.calls, time.perf_counter()
        return logs.stage(f"{self.record.name}: {message}")

    def seconds_worked_in_this_call(self) -> float:
        """They count from the call's first stage."""
        return time.perf_counter() - self._working_since if self._working_in_call == self.record.calls else 0

    @contextlib.contextmanager
    def starting_up(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.record.start_up_seconds += time.perf_counter() - start

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with self.stage("capturing"), generators.never_rewound_by_tracing():
            engine.keep_forkable()
            self.recompile_cause = None
            yield

    def lets_eager_set_up(self) -> bool:
        """Only the first call may, and only once, since a script may empty the attribute again."""
        decisions = self.record.decisions
        if decisions.get((Route.DYNAMO, Reason.USUAL)) != 1 or (Route.EAGER, Reason.SETS_UP) in decisions:
            return False
        # A checkpoint must recompute as it computed, and `verify` wants to see kernels.
        if self.is_for_evaluation or self.observer or _torch.saved_tensor_hooks_are_active():
            return False
        self.is_setting_up = True
        self.note(self.record, Route.EAGER, Reason.SETS_UP)
        return True

    def note_recompile(self, cause: str) -> None:
        self.recompile_cause = self.recompile_cause or cause  # the graph that was used last is asked first

    def fall_back(self, what: str, reason: str, cause: BaseException | None = None) -> None:
        """Notes that some code runs eagerly. It raises under `strict`, or else warns once for each reason."""
        self.record.fallbacks[what] = reason
        if self.options.strict:
            raise CompileError(f"{self.record.name}: cannot compile {what}, because {reason}") from cause
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(
                f"{self.record.name}: {what} runs eagerly, because {reason}", FallbackWarning, stacklevel=2
            )

    def suspect(self, what: str, reason: str) -> None:
        """Tracing failed, but the fault may lie in the input. It counts only if eager then succeeds."""
        self.suspected[what] = reason

    def confirm_suspicions(self) -> None:
        while self.suspected:
            self.fall_back(*self.suspected.popitem())

    def note_graph_break(self, reason: str, place: str | None) -> None:
        self.record.graph_breaks.setdefault(place or reason, (reason, place))  # Dynamo meets one break often

    def take_step_apart(self, level: CaptureLevel, reason: str, place: str | None) -> None:
        """A step's graph cannot be one program. From the next call on, it breaks where Dynamo would."""
        self.note_graph_break(f"The step is not one program, because {reason}", place)
        self.steps.level, self.must_capture_anew = min(level, self.steps.level), True

    def note_eager_layer(self, name: str) -> None:
        self.record.eager_layers.add(name)
