"""Keeps torch from rewinding the process's generators, from which other threads may be drawing."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch

from .patches import Patch


class _StandIn(threading.local):
    """Takes the place of the generator behind `torch.set_rng_state` and its kin, while any thread asks."""

    _lock = threading.Lock()
    _users = 0
    generator = torch.default_generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generator, name)

    @contextlib.contextmanager
    def for_this_thread(self, generator: torch.Generator) -> Iterator[None]:
        earlier, self.generator = self.generator, generator
        self._count(+1)
        try:
            yield
        finally:
            self.generator = earlier
            self._count(-1)

    def _count(self, change: int) -> None:
        with _StandIn._lock:
            _StandIn._users += change
            vars(torch.random)["default_generator"] = self if _StandIn._users else torch.default_generator


_stand_in = _StandIn()


@contextlib.contextmanager
def state_kept_in_a_copy() -> Iterator[torch.Generator]:
    """On this thread, the functions that seed, save and restore the CPU's generator act on a copy of it."""
    copy = _stand_in.generator.clone_state()
    with _stand_in.for_this_thread(copy):
        yield copy


@contextlib.contextmanager
def never_rewound_by_tracing() -> Iterator[None]:
    """Dynamo and AOTAutograd restore every generator after a trace. Yet fake tensors draw nothing.

    The functions that they call stay the same objects, since Dynamo knows them by identity.
    """
    with contextlib.ExitStack() as stack:
        for patch in _GENERATORS, _RESTORE_IN_PYTHON:
            stack.enter_context(patch.applied(required=threading.active_count() > 1))
        if not _GENERATORS.obstacle:
            stack.enter_context(state_kept_in_a_copy())
            if not _RESTORE_IN_PYTHON.is_needed:
                stack.callback(_skip_restore_after_return)
        yield


def _except_on_this_thread(function: Callable[..., None]) -> Callable[..., None]:
    tracer = threading.get_ident()
    return lambda *args, **kwargs: None if threading.get_ident() == tracer else function(*args, **kwargs)


def _without_setstate(module: Any) -> Any:
    return SimpleNamespace(**vars(module) | {"setstate": _except_on_this_thread(module.setstate)})


def _with_examples_drawn_elsewhere(trace_call: Callable[..., Any]) -> Callable[..., Any]:
    """To trace `random.random()`, Dynamo calls it for an example, and keeps it to call in every step."""

    def trace(translator: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if getattr(random, name, None) is not function:
            return trace_call(translator, function, *args, **kwargs)
        source = random.Random(0)
        try:
            return trace_call(translator, lambda *a, **k: getattr(source, name)(*a, **k), *args, **kwargs)
        finally:
            source = random  # type: ignore[assignment]

    return trace


def _skip_restore_after_return() -> None:
    """Dynamo's C++ calls `random.setstate` once its callback has returned. We skip that one call.

    It seems to come from a frame that is on the stack now, and has not moved on. No call of the user's does.
    """

    def place(frame: FrameType) -> tuple[int, int, int]:
        return id(frame), id(frame.f_code), frame.f_lasti  # code that Dynamo wrote may have no hash

    waiting = {place(frame) for frame, _ in traceback.walk_stack(sys._getframe())}
    stock = getattr(random.setstate, "stock", random.setstate)

    def setstate(state: Any) -> None:
        if place(sys._getframe(1)) in waiting:
            vars(random)["setstate"] = stock
        else:
            stock(state)

    vars(setstate)["stock"] = stock
    vars(random)["setstate"] = setstate


_LOSS = "code that is first met while other threads exist runs eagerly, lest their random numbers repeat"
_GENERATORS = Patch(
    "generators",
    loss=_LOSS,
    wraps={
        "torch.cuda.random:_lazy_call": _except_on_this_thread,
        "torch._dynamo.variables.user_defined:call_random_fn(tx, fn)": _with_examples_drawn_elsewhere,
    },
    needs=("torch.random:default_generator",),
)
_RESTORE_IN_PYTHON = Patch(
    "Python's generator",
    loss=_LOSS,
    wraps={"torch._dynamo.convert_frame:random": _without_setstate},
    builds_on=_GENERATORS,
    before=(2, 12),
)
