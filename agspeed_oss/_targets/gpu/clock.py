"""Timing a call with events."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


def device_time(function: Callable[[], Any], device: torch.device) -> float:
    """It starts with a cold L2 cache, as in a real step."""
    with torch.cuda.device(device):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.zeros(_flush_bytes(device), dtype=torch.uint8, device=device)  # also hides the launch's latency
        start.record()
        function()
        end.record()
        end.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def lap(function: Callable[[], Any], device: torch.device) -> tuple[Any, Callable[[], float]]:
    if torch.cuda.is_current_stream_capturing():
        return function(), float
    stream = torch.cuda.current_stream(device)
    start = stream.record_event(torch.cuda.Event(enable_timing=True))
    result = function()
    end = stream.record_event(torch.cuda.Event(enable_timing=True))

    def seconds() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    return result, seconds


@cache
def _flush_bytes(device: torch.device) -> int:
    return max(2 * int(torch.cuda.get_device_properties(device).L2_cache_size), 128 << 20)
