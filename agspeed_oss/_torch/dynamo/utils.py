"""Holds small helpers around Dynamo: its recompile limit, its exceptions and its garbage."""

from __future__ import annotations

import atexit
import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

_NEVER = 2**30  # as a threshold of the collector


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Where Dynamo meets a call of the result, it makes that call at once, and leaves it out of the graph."""

    def run() -> None:
        function()

    vars(run)["_dynamo_marked_constant"] = True  # `assume_constant_result`, without importing Dynamo
    return run


def traced_frames() -> Iterator[Any]:
    """Yields Dynamo's translator of each frame that this thread is tracing, from the innermost outwards."""
    from torch._dynamo.symbolic_convert import tls

    output: Any = getattr(getattr(tls, "current_tx", None), "output", None)
    tx = output and output.current_tx
    while tx is not None:
        yield tx
        tx = tx.parent


def is_compiled_by_torch(model: object) -> bool:
    return hasattr(model, "_torchdynamo_orig_callable") or "_orig_mod" in getattr(model, "_modules", ())


def objects_are_frozen() -> bool:
    """Python 3.12 counts its 375 immortal objects as frozen, and even a bare interpreter has 4,000 others."""
    return gc.get_freeze_count() > 2000


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Tracing makes enough objects to set off full collections, which would walk all of torch's each time."""
    young, middle, old = gc.get_threshold()
    # An enclosing block shows in the threshold, which spares a slow count. The user's freeze must stay too.
    if old == _NEVER or objects_are_frozen():
        yield
        return
    gc.freeze()
    gc.set_threshold(young, middle, _NEVER)  # nor need they walk the growing graphs again and again
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
        gc.collect()  # of new objects only. Tracing leaves cycles that hold the model.
        gc.unfreeze()


@functools.cache
def exit_quietly() -> None:
    """Dynamo tidies up after each code object that dies, and fails once Python has emptied its modules."""
    with contextlib.suppress(AttributeError):
        atexit.register(torch._dynamo.utils.CleanupManager.instance.clear)


def summary(error: BaseException) -> str:
    error = getattr(error, "inner_exception", error)  # Dynamo wraps what a back end raises
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def is_restart(error: BaseException) -> bool:
    """Whether the exception is Dynamo's way of tracing a frame again, and so must get through."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)
