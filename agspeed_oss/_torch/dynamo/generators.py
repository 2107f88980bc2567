"""Keeps torch's tracers from rewinding the process's RNGs, from which other threads may be drawing."""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch

from agspeed_oss._torch.patches import Patch, torch_version


class _ThreadsGenerator(threading.local):
    """Takes the place of the generator behind `torch.set_rng_state` and its kin, while any thread asks."""

    generator = torch.default_generator

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generator, name)


_default, _lock, _users = _ThreadsGenerator(), threading.Lock(), 0


def _use(generator: torch.Generator, change: int) -> None:
    global _users
    with _lock:
        _default.generator, _users = generator, _users + change
        vars(torch.random)["default_generator"] = _default if _users else torch.default_generator


@contextlib.contextmanager
def state_kept_in_a_copy() -> Iterator[torch.Generator]:
    """On this thread, the functions that seed, save and restore the CPU's generator act on a copy of it."""
    earlier = _default.generator
    _use(copy := earlier.clone_state(), +1)
    try:
        yield copy
    finally:
        _use(earlier, -1)


@contextlib.contextmanager
def never_rewound_by_tracing(in_dynamo: bool = True) -> Iterator[None]:
    """Dynamo and AOTAutograd restore every generator after a trace. Yet fake tensors draw nothing.

    The functions that they call stay the same objects, since Dynamo knows them by identity.
    """
    with _GENERATORS.applied(required=threading.active_count() > 1), contextlib.ExitStack() as stack:
        if not _GENERATORS.obstacle:
            stack.enter_context(state_kept_in_a_copy())
            if in_dynamo and not _RESTORES_IN_PYTHON:
                stack.callback(_keep_pythons_state, random.getstate())
        yield


def _except_on_this_thread(function: Callable[..., None]) -> Callable[..., None]:
    tracer = threading.get_ident()
    return lambda *args, **kwargs: None if threading.get_ident() == tracer else function(*args, **kwargs)


def _without_setstate(module: Any) -> Any:
    return SimpleNamespace(**vars(module) | {"setstate": _except_on_this_thread(module.setstate)})


def _keep_pythons_state(before: object) -> None:
    """Dynamo's C++ calls `random.setstate` after its callback. We skip that call, unless it is harmless."""
    if threading.active_count() == 1 and random.getstate() == before:  # another thread may yet draw
        return
    tracer, stock = threading.get_ident(), random.setstate

    def setstate(state: Any) -> None:
        if threading.get_ident() == tracer:
            vars(random)["setstate"] = stock
        else:
            stock(state)

    vars(random)["setstate"] = setstate


_RESTORES_IN_PYTHON = torch_version() < (2, 12)
_GENERATORS = Patch(
    "generators",
    loss="code that is first met while other threads exist runs eagerly, lest their random numbers repeat",
    wraps={
        "torch.cuda.random:_lazy_call": _except_on_this_thread,
        **({"torch._dynamo.convert_frame:random": _without_setstate} if _RESTORES_IN_PYTHON else {}),
    },
    needs=("torch.random:default_generator",),
)
