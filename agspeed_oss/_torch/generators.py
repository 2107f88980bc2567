"""Keeps torch from rewinding the process's generators, from which other threads may be drawing."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch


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
    from torch._dynamo import convert_frame
    from torch._dynamo.variables import user_defined

    tracer = threading.get_ident()

    def unless_tracer(function: Callable[..., None]) -> Callable[..., None]:
        return lambda *args, **kwargs: None if threading.get_ident() == tracer else function(*args, **kwargs)

    with contextlib.ExitStack() as stack:

        def patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
            if hasattr(owner, name):
                stack.enter_context(mock.patch.object(owner, name, wrap(getattr(owner, name))))

        stack.enter_context(state_kept_in_a_copy())
        patch(torch.cuda.random, "_lazy_call", unless_tracer)
        patch(user_defined, "call_random_fn", _with_examples_drawn_elsewhere)
        if "setstate" in convert_frame.preserve_global_state(print).__code__.co_names:  # in older versions
            kept = SimpleNamespace(**vars(random) | {"setstate": unless_tracer(random.setstate)})
            patch(convert_frame, "random", lambda _: kept)
        else:
            stack.callback(_skip_restore_after_return)
        yield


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
    waiting = {(id(frame), frame.f_code, frame.f_lasti) for frame, _ in traceback.walk_stack(sys._getframe())}
    stock = getattr(random.setstate, "stock", random.setstate)

    def setstate(state: Any) -> None:
        caller = sys._getframe(1)
        if (id(caller), caller.f_code, caller.f_lasti) in waiting:
            vars(random)["setstate"] = stock
        else:
            stock(state)

    vars(setstate)["stock"] = stock
    vars(random)["setstate"] = setstate
