"""Gives deep recursion a stack that does not keep growing and shrinking.

From 3.11 on, CPython keeps frames in chunks of 16 KB, and maps and unmaps one when a call crosses an edge.
Tracing crosses them all the time, which took a fifth of its time in page faults.
"""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# A frame of just over 512 KB gets a chunk of 1 MB, and the calls that it makes get the rest.
_SLOTS = 66_000


def on_a_large_stack(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(function)
    def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return function(*args, **kwargs)

    call.__code__ = call.__code__.replace(co_stacksize=_SLOTS)  # type: ignore[attr-defined]
    return call
