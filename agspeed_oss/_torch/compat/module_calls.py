"""Sees which modules one thread calls. A global hook would make every thread's models recompile."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from torch import nn


@contextlib.contextmanager
def modules_shown_to(visit: Callable[[nn.Module], None]) -> Iterator[None]:
    """`visit` gets each module just before it runs. A profiler of this thread is paused meanwhile."""
    module_call = nn.Module._call_impl.__code__

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code is module_call:
            visit(frame.f_locals["self"])

    profiler: Any = sys.getprofile()
    sys.setprofile(watch)
    try:
        yield
    finally:
        if hasattr(profiler, "enable"):  # cProfile's is no function
            profiler.enable()
        else:
            sys.setprofile(profiler)
