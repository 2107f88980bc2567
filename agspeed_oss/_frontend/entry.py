"""The callable that takes the place of `model.forward`, of `training_step`, or of a plain function."""

from __future__ import annotations

import copy
import functools
import inspect
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch

from agspeed_oss import _torch
from agspeed_oss._torch.compat.state import under_ddp
from agspeed_oss._torch.dynamo.argument_checks import is_a_failed_argument_check
from agspeed_oss._torch.dynamo.direct_calls import DirectCalls
from agspeed_oss._torch.dynamo.utils import run_while_tracing

from . import graph
from .dynamic_shapes import padded_lengths
from .evaluation import Evaluation
from .routing import Route, Router, tensors_in
from .session import Session, this_thread


class Owner:
    """The model that some entries belong to. It holds them, so they hold it weakly."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._class = type(model)
        self.get: Callable[[], Any] = weakref.ref(model)
        if hasattr(model, "__del__"):  # it would run for the heir too
            self.get = lambda: model

    def bequeath(self, attributes: dict[str, Any]) -> None:
        """An entry may outlive its model, as in `optimize(Net()).forward(x)`. It then runs on an heir."""
        if self.get() is None:
            heir = object.__new__(self._class)
            vars(heir).update(attributes)
            self.get = lambda: heir


class Entry:
    """It keeps the signature, which `Trainer` reads, and has no `__func__`, which Accelerate would rebind.

    It pickles and deep-copies as the plain method, so a copy of the model is an ordinary model.
    """

    def __init__(self, target: Callable[..., Any] | str, session: Session, owner: Owner | None) -> None:
        """`target` is a callable, or the name of a method of the owner's class."""
        self.method = target if isinstance(target, str) else None
        self.session = session
        self._target, self._owner = target, owner
        self.__name__, self.__doc__ = getattr(self.plain, "__name__", "forward"), self.plain.__doc__
        self._router = Router(session.options)
        self._evaluation = Evaluation(session)
        self._captured: dict[bool, Callable[..., Any]] = {}
        self._shortcuts: DirectCalls | None = None
        self._graphs_in_shortcuts = 0
        self._note_while_tracing = run_while_tracing(session.bypass.note_reached)

    @property
    def plain(self) -> Callable[..., Any]:
        if not isinstance(self._target, str):
            return self._target
        model = self._model()
        return getattr(type(model), self._target).__get__(model)

    __wrapped__ = plain

    def __getattr__(self, name: str) -> Any:
        if name == "__code__":  # `torch.export` reads it
            return self.plain.__code__
        raise AttributeError(
            f"an optimized method has no {name}. For TorchScript, call agspeed_oss.restore(model) first"
        )

    def _model(self) -> Any:
        return self._owner.get() if self._owner else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # an enclosing model is being captured, and takes us along
            self._note_while_tracing()
            if self.method:  # in torch 2.11, binding it would break the graph
                return getattr(type(owner := self._model()), self.method)(owner, *args, **kwargs)
            return self.plain(*args, **kwargs)
        session = self.session
        # After `restore`, a framework's wrapper may still call us.
        if session.is_over or this_thread.is_paused:
            return self.plain(*args, **kwargs)
        try:
            return self._optimized(args, kwargs)
        except RuntimeError as error:
            if is_a_failed_argument_check(error):
                raise ValueError(str(error)) from None
            raise

    def _optimized(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session = self.session
        if session.must_capture_anew:
            session.must_capture_anew, self._captured, self._shortcuts = False, {}, None
            self._graphs_in_shortcuts = 0
            session.record.graphs.clear()
        session.bypass.note_reached()
        # If one autocast block holds the whole training loop, its cached casts predate the last update.
        torch.clear_autocast_cache()
        if self._shortcuts and not (_torch.another_tracer_is_active() or under_ddp()):
            plain = self.plain
            if shortcut := self._shortcuts.find(plain, args, kwargs):
                self._router.note_usual_call()
                return shortcut(plain, *args, **kwargs)
        model = self._model()
        route = self._router.route(model, args, kwargs, is_verified=session.observer is not None)
        if route is Route.EAGER:
            return self.plain(*args, **kwargs)
        if route is Route.EVALUATION:
            return self._evaluation(model, self.plain, args, kwargs)
        if not self._captured:
            session.sizes.guesses = padded_lengths(tensors_in(args, kwargs))

        record, start = session.record, time.perf_counter()
        compiled_calls, graphs = session.compiled_calls, len(record.graphs)
        eager_frames = session.steps.eager_frames.count
        session.suspected.clear()
        try:
            result = self._under_dynamo()(self.plain, *args, **kwargs)
        finally:
            if len(record.graphs) > graphs:
                record.start_up_seconds += time.perf_counter() - start
        session.confirm_suspicions()
        if not record.graphs and not record.fallbacks:
            session.fall_back(self.__name__, "Dynamo captured no graph; TORCH_LOGS=graph_breaks shows why")
        elif (
            session.compiled_calls == compiled_calls
            and session.steps.eager_frames.count == eager_frames
            and any(g.eager_because for g in record.graphs)
        ):
            self._router.note_faster_in_eager(model, args, kwargs)
        session.announce_if_tuned()
        if self._graphs_in_shortcuts != len(record.graphs) and record.tuning_done and not under_ddp():
            # Where a graph lost its race, the router has the shorter way.
            self._graphs_in_shortcuts, has_losers = (
                len(record.graphs),
                any(g.eager_because for g in record.graphs),
            )
            self._shortcuts = None if has_losers else DirectCalls(self._under_dynamo())
        return result

    def _under_dynamo(self) -> Callable[..., Any]:
        """Under DDP, Dynamo splits the graph so that all-reduces overlap backward. That needs a new trace."""
        distributed = under_ddp()
        if distributed not in self._captured:
            self._captured[distributed] = graph.capture(self.session)
        return self._captured[distributed]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.plain, memo)

    def __reduce__(self) -> Any:
        return self.plain.__reduce__() if inspect.ismethod(self.plain) else (functools.partial, (self.plain,))
