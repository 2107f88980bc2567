"""Times work on a GPU with CUDA events."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from agspeed_oss._compiler.target import Stopwatch
from agspeed_oss._torch.compat.cuda_graphs import keep_gpu_busy

SPIN_CYCLES = 400_000  # about 0.2 ms, in which Python enqueues the work


def device_time(function: Callable[[], Any], device: torch.device) -> float:
    """The L2 cache stays warm: a real step has just written most operands, and a flush would need memory."""
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        keep_gpu_busy(SPIN_CYCLES)
        start.record()
        function()
        end.record()
        end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def stopwatch(device: torch.device) -> Stopwatch:
    """Nothing can be timed while a CUDA graph is captured, and that counts as no time."""
    stream = torch.cuda.current_stream(device)

    def now() -> Any:
        is_capturing = torch.cuda.is_current_stream_capturing()
        return None if is_capturing else stream.record_event(torch.cuda.Event(enable_timing=True))

    def seconds(start: Any, end: Any) -> float:
        if start is None or end is None:
            return 0.0
        if not end.query():
            end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    start = now()
    return lambda: partial(seconds, start, now())


def fence(device: torch.device) -> Callable[[], bool]:
    """During a capture, even to ask about an earlier event is an error."""
    is_capturing = torch.cuda.is_current_stream_capturing
    event = None if is_capturing() else torch.cuda.current_stream(device).record_event()
    return lambda: event is not None and not is_capturing() and event.query()
