"""Sends our lines to the log, and shows the user what they are waiting for."""

from __future__ import annotations

import contextlib
import logging
import math
import shutil
import sys
import time
from collections.abc import Iterator

from . import ranks

LEAST_SECONDS_APART = 5  # for progress lines in a log: a model with many graphs would flood it

_main, _progress = logging.getLogger("agspeed_oss"), logging.getLogger("agspeed_oss.progress")
_last_progress = -math.inf


class _UnlessConfigured(logging.Handler):
    """Prints to stderr, unless the application has handlers of its own for our lines to reach.

    On a terminal, progress is one line that is rewritten in place.
    """

    _status_is_shown = False

    @property
    def is_in_charge(self) -> bool:
        return not logging.root.handlers and _main.handlers == [self]

    @property
    def has_terminal(self) -> bool:
        return self.is_in_charge and sys.stderr is not None and sys.stderr.isatty()

    def emit(self, record: logging.LogRecord) -> None:
        self.erase_status()
        line = f"agspeed: {record.getMessage()}"
        if record.name == _progress.name and self.has_terminal:
            print(
                "\r\x1b[K" + line[: shutil.get_terminal_size().columns - 1],
                end="",
                file=sys.stderr,
                flush=True,
            )
            self._status_is_shown = True
        elif self.is_in_charge:
            print(line, file=sys.stderr)

    def erase_status(self) -> None:
        if self._status_is_shown:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._status_is_shown = False


_handler = _UnlessConfigured()


def set_up(level: int | None) -> None:
    if not _main.handlers:
        _main.addHandler(_handler)
    _main.setLevel(level or _main.level or logging.INFO)


def announce(message: str) -> None:
    """Logs a line once for a whole distributed job."""
    _main.log(logging.INFO if ranks.is_first() else logging.DEBUG, "%s", message)


@contextlib.contextmanager
def stage(message: str) -> Iterator[None]:
    """Tells the user what they are waiting for."""
    global _last_progress
    is_due = _handler.has_terminal or time.monotonic() - _last_progress >= LEAST_SECONDS_APART
    if is_due := is_due and ranks.is_first():
        _last_progress = time.monotonic()
    _progress.log(logging.INFO if is_due else logging.DEBUG, "%s ...", message)
    try:
        yield
    finally:
        _handler.erase_status()
