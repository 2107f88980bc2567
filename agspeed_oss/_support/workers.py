"""Runs the threads that wait for compilers, so that neither Ctrl-C nor the process's exit waits for them."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

from . import ranks

Result = TypeVar("Result")

POLL_SECONDS = 0.2

_exiting = threading.Event()
# Python joins the threads of every pool before it calls `atexit`'s functions, but after these.
getattr(threading, "_register_atexit", lambda _: None)(_exiting.set)


@contextlib.contextmanager
def pool() -> Iterator[ThreadPoolExecutor]:
    """Jobs that have not begun when the block ends are dropped, and the others are left to finish."""
    threads = ThreadPoolExecutor()
    try:
        yield threads
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def start(job: Callable[..., Result], *args: Any) -> Future[Result]:
    """Runs a job that nobody may ever wait for. If the process exits first, it is dropped."""

    def run() -> Result:
        give_up_at_exit()
        return job(*args)

    _unfinished.add(future := _background().submit(run))
    future.add_done_callback(_unfinished.discard)
    return future


def are_busy(patience: float = 0.0) -> bool:
    """Waits up to so many seconds for the jobs to end."""
    return bool(wait(_unfinished.copy(), patience).not_done)  # a job leaves the set only after it has ended


@cache
def _background() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(ranks.own_cores(), "agspeed builder")


_unfinished: set[Future[Any]] = set()
# A forked child has none of the threads.
os.register_at_fork(after_in_child=_unfinished.clear)
os.register_at_fork(after_in_child=_background.cache_clear)


def give_up_at_exit() -> None:
    """A long wait calls this every `POLL_SECONDS`."""
    if _exiting.is_set() and threading.current_thread() is not threading.main_thread():
        raise CancelledError
