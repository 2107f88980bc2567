"""The callable that takes the place of `model.forward`, of `training_step`, or of a plain function."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import _torch
from .graph import compile_graph
from .routing import Router
from .session import Session

_entry_numbers = itertools.count()


class Entry:
    """It keeps the signature, which `Trainer` reads, and has no `__func__`, which Accelerate would rebind.

    It pickles and deep-copies as the plain method, so a copy of the model is an ordinary model.
    """

    def __init__(self, plain: Callable[..., Any], session: Session, model: torch.nn.Module | None) -> None:
        self.plain = self.__wrapped__ = plain
        self.session = session
        self.__name__, self.__doc__ = getattr(plain, "__name__", "forward"), plain.__doc__
        self._router = Router(session.options, model)
        self._captured: dict[bool, Callable[..., Any]] = {}
        self._note_while_tracing = _torch.run_while_tracing(session.bypass.note_reached)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # an enclosing model is being captured, and takes us along
            self._note_while_tracing()
            return self.plain(*args, **kwargs)
        session = self.session
        if (
            session.is_over or session.all_are_paused
        ):  # after `restore`, a framework's wrapper may still call us
            return self.plain(*args, **kwargs)
        session.bypass.note_reached()
        # If one autocast block holds the whole training loop, its cached casts predate the last update.
        torch.clear_autocast_cache()
        if self._router.stays_eager(args, kwargs, is_verified=session.observer is not None):
            return self.plain(*args, **kwargs)

        record, start = session.record, time.perf_counter()
        compiled_calls, graphs = session.compiled_calls, len(record.graphs)
        session.suspected.clear()
        result = self._under_dynamo()(*args, **kwargs)
        if len(record.graphs) > graphs:
            record.start_up_seconds += time.perf_counter() - start
        session.confirm_suspicions()
        if not record.graphs and not record.fallbacks:
            session.fall_back(self.__name__, "Dynamo captured no graph; TORCH_LOGS=graph_breaks shows why")
        elif session.compiled_calls == compiled_calls and any(g.eager_because for g in record.graphs):
            self._router.note_faster_in_eager(args, kwargs)
        session.announce_if_tuned()
        return result

    def _under_dynamo(self) -> Callable[..., Any]:
        """Under DDP, Dynamo splits the graph so that all-reduces overlap backward. That needs a new trace."""
        distributed = _torch.under_ddp()
        if distributed not in self._captured:
            backend = functools.partial(compile_graph, self.session)
            self._captured[distributed] = _torch.capture(_with_own_code(self.plain), backend, self.session)
        return self._captured[distributed]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.plain, memo)

    def __reduce__(self) -> Any:
        return self.plain.__reduce__() if inspect.ismethod(self.plain) else (functools.partial, (self.plain,))


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps graphs, recompile counts and seen sizes by code object, and skips torch.nn's."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"forward_{next(_entry_numbers)}")
    return types.FunctionType(code, entry.__globals__, closure=entry.__closure__)
