"""Brings the exception of a signal handler, such as Ctrl-C or a time limit, out of a compilation.

Two things are in its way. Compilers catch every `Exception`, to fall back to eager. And torch cannot be
stopped just anywhere: an interrupted import fails ever after, and a flag that says "tracing" may stay set.
So a handler waits for the next safe place. A second Ctrl-C waits only for an import.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, ClassVar

from torch.utils._python_dispatch import _disable_current_modes

Handler = Callable[[int, FrameType | None], Any]

# A handler runs when one of these is called, since their callers are ready for an exception.
_SAFE_CALLS = {"torch._dynamo.symbolic_convert": "step", "torch.fx.interpreter": "run_node"}
_BLOCKING = {"acquire", "wait", "communicate"}
# A handler waits for these. In `__torch_dispatch__`, its own ops would go to the meta device.
_IMPORTING = {"_find_and_load"}
_UNINTERRUPTIBLE = {*_IMPORTING, "__enter__", "enter_context", "__exit__", "__del__", "__torch_dispatch__"}


def interruptible() -> contextlib.AbstractContextManager[None]:
    """A signal handler runs as soon as that is safe. What it raises ends the block, and comes out as itself.

    The outermost block counts. Enter it outside of any `try` that takes an error for a failure to compile.
    """
    is_outermost = threading.current_thread() is threading.main_thread() and _Stretch.current is None
    return _Stretch() if is_outermost else contextlib.nullcontext()


class _Interruption(BaseException):
    """Unwinds a stretch in the place of a handler's exception. No `except Exception` catches it."""


class _Stretch:
    current: ClassVar[_Stretch | None] = None

    def __init__(self) -> None:
        self._handlers: dict[int, Any] = {}
        self._enclosing: set[FrameType] = set()
        self._pending: dict[int, Handler] = {}
        self._error: BaseException | None = None

    def __enter__(self) -> None:
        self._enclosing = {frame for frame, _ in traceback.walk_stack(sys._getframe(1))}
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = partial(self._receive, handler)
                signal.signal(number, self._handlers[number])
        _Stretch.current = self

    def __exit__(self, *_: object) -> None:
        _Stretch.current = None
        self._stop_watching()
        for number, ours in self._handlers.items():
            stock = ours.args[0]
            if signal.getsignal(number) is ours:  # a handler may have installed another
                signal.signal(number, stock)
        self._handlers, self._enclosing = {}, set()
        with contextlib.suppress(_Interruption):
            self._run_handlers(sys._getframe(1))
        if self._error is not None:
            raise self._error from self._error.__cause__

    def _receive(self, handler: Handler, number: int, frame: FrameType | None) -> None:
        if _Stretch.current is not self:
            handler(number, frame)
            return
        is_repeated = number == signal.SIGINT and number in self._pending
        self._pending[number] = handler
        running = self._running(frame)
        if not running & _IMPORTING and (is_repeated or running & _BLOCKING):
            self._run_handlers(frame)
        elif sys.getprofile() is None:  # under a profiler, the handler waits for the end of the stretch
            sys.setprofile(self._watch)

    def _watch(self, frame: FrameType, event: str, _: object) -> None:
        """As Python's profile function, this sees each call while a handler waits."""
        if event != "call":
            return
        is_blocking = frame.f_code.co_name in _BLOCKING
        if (is_blocking or _is_safe_to_raise_from(frame)) and not (
            self._running(frame) & (_IMPORTING if is_blocking else _UNINTERRUPTIBLE)
        ):
            self._run_handlers(frame)

    def _stop_watching(self) -> None:
        if sys.getprofile() == self._watch:
            sys.setprofile(None)

    def _run_handlers(self, frame: FrameType | None) -> None:
        self._stop_watching()
        while self._pending:
            number, handler = self._pending.popitem()
            try:
                with _disable_current_modes():  # it may save a checkpoint, which must hold no fake tensors
                    handler(number, frame)
            except BaseException as error:
                self._error = error
                raise _Interruption from None

    def _running(self, frame: FrameType | None) -> set[str]:
        """Returns the names of the functions that were called in this stretch and are still running."""
        names = set()
        while frame and frame not in self._enclosing:
            names.add(frame.f_code.co_name)
            frame = frame.f_back
        return names


def _is_safe_to_raise_from(frame: FrameType) -> bool:
    """Any of our functions may raise, apart from our patches, which torch also calls while it cleans up."""
    module = str(frame.f_globals.get("__name__"))
    is_ours = module.startswith("agspeed_oss.") and not module.startswith("agspeed_oss._torch.")
    return is_ours or _SAFE_CALLS.get(module) == frame.f_code.co_name


os.register_at_fork(after_in_child=lambda: setattr(_Stretch, "current", None))
