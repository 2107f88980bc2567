"""Breaks the graph wherever Python code uses a random number generator, so that the call is made as in eager.

Dynamo imitates some of these calls, and none exactly. It replays `shuffle` and a `random.Random` from the
state that it traced, draws NumPy's numbers from torch, and treats `random.random()` as a tensor, which is
promoted by other rules. So a graph's only RNG is that of torch's ops on the default generator.
"""

from __future__ import annotations

import inspect
import random
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from agspeed_oss._torch.patches import Patch

from .node_watch import break_graph
from .translator import function_of

_SEEDING_MODULES = ("torch.random", "torch.cuda.random")


def _break(*_: Any, **__: Any) -> NoReturn:
    """Should torch change how a graph is broken, this still raises, and the frame runs eagerly."""
    break_graph("A random number generator is used from Python")


def _only_existing(stock: Callable[..., None]) -> Callable[..., None]:
    """A generator that is made while tracing has no source. One that exists may be passed along."""

    def init(*args: Any, **kwargs: Any) -> None:
        return stock(*args, **kwargs) if kwargs.get("source") else _break()

    return init


def break_at_generators(_tx: Any, fn: Any, _args: Any, _kwargs: Any) -> None:
    """A call handler that breaks the graph at seeding, and at a generator's methods."""
    function = function_of(fn)
    if inspect.isroutine(function) and getattr(function, "__module__", None) in _SEEDING_MODULES:
        _break()
    if inspect.isbuiltin(function) and isinstance(function.__self__, random.Random | torch.Generator):
        _break()


LEFT_TO_PYTHON = Patch(
    "RNG in Python",
    loss="every model runs eagerly, since Python's and NumPy's random numbers could differ from eager's",
    wraps={
        "torch._dynamo.variables.user_defined:call_random_fn(tx, fn)": lambda _: _break,
        "torch._dynamo.variables:RandomVariable.call_method": lambda _: _break,
        "torch._dynamo.variables:RandomVariable.__init__": _only_existing,
    },
    settings={"torch._dynamo.config:use_numpy_random_stream": True},
)
