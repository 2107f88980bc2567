"""Starts collectives on an accelerator under NCCL's rules, from the threads of several process sets.

NCCL allows one thread at a time to launch on a device, and needs its communicators used in one order on all
ranks. Both follow if a process set launches only while every one of its ranks holds its process's lock.
"""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_turn = threading.Lock()
_patience = random.Random()  # so that two process sets do not collide again
_MOST_SECONDS = 0.005


def has_streams(kind: str | None) -> bool:
    accelerator = torch.accelerator.current_accelerator()
    return accelerator is not None and kind == accelerator.type


def mark_ready(payload: Tensor | None) -> Any:
    """Returns an event for what the caller has queued so far. A transfer need not wait for later work."""
    if payload is None or not has_streams(payload.device.type):
        return None
    return torch.get_device_module(payload.device).current_stream(payload.device).record_event()


def hand_over(received: Tensor) -> None:
    """Keeps a received tensor, which a launcher's stream may own, until the caller's stream is done."""
    if has_streams(received.device.type):
        received.record_stream(torch.get_device_module(received.device).current_stream(received.device))


@contextlib.contextmanager
def own_turn(control: dist.ProcessGroup) -> Iterator[None]:
    """Holds the lock on all ranks at once. A rank that cannot lets go, so process sets never deadlock."""
    while True:
        has_it = _turn.acquire(timeout=_patience.uniform(0, _MOST_SECONDS))
        try:
            all_have_it = torch.tensor(int(has_it), device="cpu")
            dist.all_reduce(all_have_it, dist.ReduceOp.MIN, control)
            if all_have_it:
                yield
                return
        finally:
            if has_it:
                _turn.release()


class Launcher:
    """Keeps one thread's stream on each device."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, Any] = {}

    @contextlib.contextmanager
    def on(self, device: torch.device, ready: Any = None) -> Iterator[None]:
        if not has_streams(device.type):
            yield
            return
        runtime = torch.get_device_module(device)
        runtime.set_device(device)  # a new thread is on device 0, and would open a context there
        if device not in self._streams:
            self._streams[device] = runtime.Stream(device)
        if ready is not None:
            self._streams[device].wait_event(ready)
        with runtime.stream(self._streams[device]):
            yield
