"""Takes the place of `forward`, of `training_step` or of a function, and runs each call as dispatched."""

from __future__ import annotations

import copy
import functools
import inspect
import time
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from agspeed_oss._support.routes import Decision, Reason, Route
from agspeed_oss._torch.compat import engine
from agspeed_oss._torch.compat.state import torchscript_is_compiling
from agspeed_oss._torch.dynamo.argument_checks import is_a_failed_argument_check
from agspeed_oss._torch.dynamo.utils import run_while_tracing

from . import search, step_timer
from .backend import capture
from .call import Call
from .dispatch import dispatch_call
from .history import CallHistory
from .session import Session, this_thread

_UNCOUNTED = (Reason.INSIDE_EAGER, Reason.RESTORED)
_EVALUATING = (Reason.EVALUATION, Reason.EVALUATION_PAYS)
# TorchScript and `torch.export` read these.
_AS_THE_PLAIN_METHODS = ("__self__", "__qualname__", "__code__", "__globals__", "__closure__", "__defaults__")


class Owner:
    """It refers to the model that some entries belong to. The model holds them, so they hold it weakly."""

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
        self._history = CallHistory(session, capture)
        self._note_while_tracing = run_while_tracing(session.bypass.note_reached)

    @property
    def plain(self) -> Callable[..., Any]:
        if not isinstance(self._target, str):
            return self._target
        model = self._model()
        return getattr(type(model), self._target).__get__(model)

    __wrapped__ = plain

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """TorchScript finds the source of functions alone."""
        return FunctionType if torchscript_is_compiling() else type(self)

    def __getattr__(self, name: str) -> Any:
        if name in _AS_THE_PLAIN_METHODS:
            return getattr(self.plain, name)
        raise AttributeError(f"an optimized method has no {name}")

    def _model(self) -> Any:
        return self._owner.get() if self._owner else None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # an enclosing model is being captured, and takes us along
            self._note_while_tracing()
            if self.method:  # in torch 2.11, binding it would break the graph
                return getattr(type(owner := self._model()), self.method)(owner, *args, **kwargs)
            return self.plain(*args, **kwargs)
        try:
            call = Call(self._model(), self.plain, args, kwargs)
            if not search.searches:
                return self._dispatch(call)
            with search.paused():
                return self._dispatch(call)
        except RuntimeError as error:
            if is_a_failed_argument_check(error):
                raise ValueError(str(error)) from None
            raise

    def _dispatch(self, call: Call) -> Any:
        session, history = self.session, self._history
        if session.must_capture_anew and not this_thread.is_paused:
            session.must_capture_anew = False
            session.record.graphs.clear()
            history.forget_graphs()
        route, reason, run = dispatch_call(history, call)
        if reason not in _UNCOUNTED:
            if torch.is_grad_enabled() and not session.observer:
                step_timer.note_call(session.record)
            session.note(session.record, route, reason)
            session.bypass.note_reached()
            # If one autocast block holds the whole training loop, its cached casts predate the last update.
            torch.clear_autocast_cache()
        if reason in _EVALUATING:
            with history.evaluation.accounted():
                return run(*call.args, **call.kwargs)
        return self._under_dynamo(run, call) if route is Route.DYNAMO else run(*call.args, **call.kwargs)

    def _under_dynamo(self, run: Callable[..., Any], call: Call) -> Any:
        """Runs the call, and learns from how its graphs were dispatched."""
        session, record = self.session, self.session.record
        graphs, start, oldest = len(record.graphs), time.perf_counter(), engine.next_sequence_number()
        spent = record.start_up_seconds
        try:
            with session.collecting_decisions() as decisions:
                result = run(*call.args, **call.kwargs)
        except BaseException:  # eager has failed too, so the fault lay in the input
            session.suspected.clear()
            raise
        finally:
            session.is_setting_up = False
            if len(record.graphs) > graphs:
                record.start_up_seconds = spent + time.perf_counter() - start
        session.confirm_suspicions()
        session.custom_functions.follow(result, oldest, lambda backward: Entry(backward, session, None))
        if not (record.graphs or record.fallbacks or decisions):
            session.fall_back(self.__name__, "Dynamo captured no graph; TORCH_LOGS=graph_breaks shows why")
        elif all(map(_is_eager_for_good, decisions)) and record.has_eager_graphs:
            self._history.unprofitable.add(call.signature())
        session.announce_if_tuned()
        self._history.update_direct()
        return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return copy.deepcopy(self.plain, memo)

    def __reduce__(self) -> Any:
        return self.plain.__reduce__() if inspect.ismethod(self.plain) else (functools.partial, (self.plain,))


def _is_eager_for_good(decision: Decision) -> bool:
    route, reason = decision
    return route is Route.FX_GRAPH and reason not in (Reason.RERUNS_ARE_USUAL, Reason.BUILDING)
