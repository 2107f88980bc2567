"""Runs the threads that wait for compilers, so that neither Ctrl-C nor the process's exit waits for them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor

POLL_SECONDS = 0.2

_exiting = threading.Event()
# Python joins the threads of every pool before it calls `atexit`'s functions, but after these.
getattr(threading, "_register_atexit", lambda _: None)(_exiting.set)


@contextlib.contextmanager
def pool(size: int | None = None) -> Iterator[ThreadPoolExecutor]:
    """Jobs that have not begun when the block ends are dropped, and the others are left to finish."""
    threads = ThreadPoolExecutor(size)
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def give_up_at_exit() -> None:
    """A long wait calls this every `POLL_SECONDS`."""
    if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
        raise CancelledError
