"""Locks other processes out of work that one is doing. It only saves time, so a waiter may ignore it."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from . import workers

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 10.0  # after which the holder counts as suspended
LONGEST_WAIT_SECONDS = 120.0  # a holder that sits in a debugger still has a pulse

_given_up: set[Path] = set()


@contextlib.contextmanager
def held_if_possible(path: Path) -> Iterator[None]:
    """Waits for a holder that is at work. One that is not costs a single wait, however often we ask."""
    lock, pulse = FileLock(path, mode=0o600), path.with_name(f"{path.name}.pulse")
    try:
        if _acquire(lock, pulse, 0 if path in _given_up else LONGEST_WAIT_SECONDS):
            _given_up.discard(path)
            with _beating(pulse):
                yield
        else:
            _given_up.add(path)
            yield
    finally:
        lock.release()


def _acquire(lock: BaseFileLock, pulse: Path, patience: float) -> bool:
    # Only changes of the pulse count, since another host's clock may differ from ours.
    began = last_heard = time.monotonic()
    last_beat = None
    while True:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=min(patience, workers.POLL_SECONDS))
            return True
        workers.give_up_at_exit()
        now = time.monotonic()
        with contextlib.suppress(OSError):
            if (beat := pulse.read_bytes()) != last_beat:
                last_beat, last_heard = beat, now
        if now - last_heard > SILENCE_SECONDS or now - began > patience:
            return False


@contextlib.contextmanager
def _beating(pulse: Path) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with contextlib.suppress(OSError):
            while not done.wait(BEAT_SECONDS):
                pulse.write_text(str(time.monotonic()))
            pulse.unlink()

    heart = threading.Thread(target=beat, name="agspeed pulse", daemon=True)
    try:
        heart.start()
        yield
    finally:
        done.set()
    heart.join()
