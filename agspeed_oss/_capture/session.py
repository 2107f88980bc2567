"""What one model's graphs share. It never refers to the model, which Dynamo would then keep alive."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import cached_property

from .. import _log
from .._cache import Cache
from .._errors import CompileError, FallbackWarning
from .._options import Options
from .._record import Record
from .._runtime import Linker, Observer
from .._tune import Tuner
from .bypass import BypassWatch

# Held while building and tuning: the IR's tables are not thread-safe, and timings need the cores.
COMPILING = threading.RLock()


class Session:
    all_are_paused = False

    def __init__(self, options: Options, record: Record, on_tuned: Callable[[], None] | None = None) -> None:
        self.options = options
        self.record = record
        self.compiled_calls = 0
        self.random_verdicts: dict[int | None, str] = {}  # by frame: see `Graph._race`
        self.suspected: dict[str, str] = {}
        self.recompile_cause: str | None = None  # of the frame that is being traced
        self.observer: Observer | None = None
        self.is_over = False
        self.bypass = BypassWatch()
        self._on_tuned = on_tuned
        self._warned: set[str] = set()

    @cached_property
    def cache(self) -> Cache:
        return Cache.open(self.options.cache_directory)

    @cached_property
    def tuner(self) -> Tuner:
        return Tuner(self.cache, self.record.choices)

    @cached_property
    def linker(self) -> Linker:
        return Linker(self.options.backend, self.cache, self.tuner)

    def announce_if_tuned(self) -> None:
        if self._on_tuned and self.record.tuning_done:
            announce, self._on_tuned = self._on_tuned, None
            announce()

    def end(self) -> None:
        self.is_over = True
        self.bypass.stop()

    @classmethod
    @contextlib.contextmanager
    def all_eager(cls) -> Iterator[None]:
        """Every model, since one may call another."""
        cls.all_are_paused = True
        try:
            yield
        finally:
            cls.all_are_paused = False

    @contextlib.contextmanager
    def observed_by(self, observer: Observer | None) -> Iterator[None]:
        earlier, self.observer = self.observer, observer
        try:
            yield
        finally:
            self.observer = earlier

    def stage(self, message: str) -> contextlib.AbstractContextManager[None]:
        return _log.stage(f"{self.record.model}: {message}")

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with COMPILING, self.stage("capturing"):
            self.recompile_cause = None
            yield

    def note_recompile(self, cause: str) -> None:
        self.recompile_cause = self.recompile_cause or cause  # the graph that was used last is asked first

    def fall_back(self, what: str, reason: str, cause: BaseException | None = None) -> None:
        """Some code runs without our kernels. Raise under `strict`, else warn once for each reason."""
        self.record.fallbacks[what] = reason
        if self.options.strict:
            raise CompileError(f"{self.record.model}: cannot compile {what}, because {reason}") from cause
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(
                f"{self.record.model}: {what} runs eagerly, because {reason}", FallbackWarning, stacklevel=2
            )

    def suspect(self, what: str, reason: str) -> None:
        """Tracing failed, but the fault may lie in the input. It counts only if eager then succeeds."""
        self.suspected[what] = reason

    def confirm_suspicions(self) -> None:
        while self.suspected:
            self.fall_back(*self.suspected.popitem())

    def note_graph_break(self, reason: str, place: str | None) -> None:
        self.record.graph_breaks.setdefault(place or reason, (reason, place))  # Dynamo meets one break often
