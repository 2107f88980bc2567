"""torch imports its compiler piece by piece, and a piece that was cut short fails ever after."""

from __future__ import annotations

import _thread
import contextlib
import inspect
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

RETRY_SECONDS = 0.01


@contextlib.contextmanager
def imports_uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for the import in progress, and for nothing else."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    enclosing_imports = _imports_in_progress(inspect.currentframe())
    retries: list[threading.Timer] = []

    def postpone(number: int, frame: FrameType | None) -> None:
        while retries:
            retries.pop().cancel()
        if _imports_in_progress(frame) <= enclosing_imports:
            handler(number, frame)
            return
        retries.append(retry := threading.Timer(RETRY_SECONDS, _thread.interrupt_main))
        retry.start()

    try:
        signal.signal(signal.SIGINT, postpone)
        yield
    finally:
        try:
            if retries:
                signal.raise_signal(signal.SIGINT)
        finally:
            signal.signal(signal.SIGINT, handler)


def _imports_in_progress(innermost: FrameType | None) -> int:
    return sum(frame.f_code.co_name == "_find_and_load" for frame, _ in traceback.walk_stack(innermost))
