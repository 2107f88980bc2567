"""Defines `optimize` and `restore`, and the back end that `torch.compile` finds by name."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from torch import nn
from torch.fx import GraphModule

from agspeed_oss._step.capture.builder import CaptureLevel
from agspeed_oss._support import logs
from agspeed_oss._support.cache import digest
from agspeed_oss._support.options import Options
from agspeed_oss._support.record import Record
from agspeed_oss._torch.dynamo.utils import is_compiled_by_torch

from .attachment import attach, detach
from .backend import compile_graph
from .entry import Entry, Owner
from .headline import outcome
from .search import Caller
from .session import Session

Model = TypeVar("Model", bound=Callable[..., Any])

# Not on the model, which would then save it; and not on its forward, which frameworks wrap.
_sessions: WeakKeyDictionary[Callable[..., Any], Session] = WeakKeyDictionary()


def optimize(
    model: Model, *, backend: str = "auto", strict: bool = False, memory_budget: float = 1.0
) -> Model:
    """Make a model train faster. Kernels are compiled and autotuned during the first steps.

    A module is changed in place and returned: its class, parameters and `state_dict()` stay the same. For a
    function, the result is a new function.

    Args:
        backend: "auto" picks by device, and leaves a graph to eager where that measures faster. "cpp" and
            "triton" always run that back end's kernels.
        strict: Raise if something fails to compile, if the recompile limit is reached, or if nothing is
            captured. Otherwise that code runs eagerly, with one warning.
        memory_budget: The share of the activations to keep for backward. The rest are recomputed.
    """
    target, options = trained_part(model), Options.read(backend, strict, memory_budget)
    if target in _sessions and _sessions[target].options == options:
        return model
    target = trained_part(restore(model))
    name = type(target).__name__ if isinstance(target, nn.Module) else getattr(target, "__name__", "function")
    session = _new_session(name, options, _identity(target))
    if not isinstance(target, nn.Module):
        model = target = cast(Model, _optimized_function(target, session))
    elif not options.disabled:
        attach(target, session)
        session.bypass.start(target, partial(_follow_within, session), partial(session.fall_back, "training"))
    _sessions[target] = session
    _announce(session, "its first steps")
    return model


def follow(caller: Caller, options: Options) -> Record:
    """Optimizes one method of a module that was found in training."""
    if (session := _sessions.get(module := caller.module)) is None:
        session = _sessions[module] = _new_session(type(module).__name__, options, _identity(module))
        _announce(session, "its next steps")
    if not options.disabled:
        _follow_within(session, caller)
    return session.record


def _follow_within(session: Session, caller: Caller) -> None:
    attach(caller.module, session, [caller.method])
    session.shapes.see(caller.shapes)


def _announce(session: Session, when: str) -> None:
    name, options = session.record.name, session.options
    logs.announce(
        f"{name} is left as it is, because AGSPEED_DISABLE is set"
        if options.disabled
        else f"{name} will be compiled and tuned in {when} (backend={options.backend})"
    )


def restore(model: Model) -> Model:
    """Undo `optimize`. A module is changed in place and returned; for a function, the original is."""
    target = trained_part(model)
    if target not in _sessions:
        return model
    if not isinstance(target, nn.Module):
        return cast(Model, vars(target)["__wrapped__"])
    (session := _sessions.pop(target)).end()
    for module in session.modules:
        detach(module, session)
    return model


def optimized_modules() -> list[nn.Module]:
    return [model for model in _sessions if isinstance(model, nn.Module)]


def record_of(model: Callable[..., Any]) -> Record:
    if model not in _sessions and is_compiled_by_torch(model):
        return _shared_record()
    return session_of(model).record


def torch_compile_backend(
    module: GraphModule, inputs: list[Any], *, options: dict[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    """This is `torch.compile(model, backend="agspeed")`. Its `options` are `optimize`'s arguments."""
    arguments = inspect.signature(Options.read).parameters
    if mode or (options or {}).keys() - arguments.keys():
        raise ValueError(f'backend="agspeed" has no mode, and its options are {", ".join(arguments)}')
    session = _shared_session(Options.read(**options or {}))
    if session.options.disabled:
        return module.forward
    graph = compile_graph(session, module, inputs)
    session.confirm_suspicions()
    return graph


@functools.cache
def _shared_record() -> Record:
    """`torch.compile` does not tell a back end which model a graph belongs to."""
    return Record("torch.compile")


@functools.cache
def _shared_session(options: Options) -> Session:
    logs.set_up(options.log_level)
    return Session(replace(options, background=False), _shared_record())  # it does not show us the calls


def _identity(model: Callable[..., Any]) -> str:
    if not isinstance(model, nn.Module):
        code = getattr(model, "__code__", None)
        return f"{code.co_filename} {code.co_name}" if code else type(model).__qualname__
    shapes = [(name, p.shape) for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)]
    return digest(type(model).__qualname__, shapes)


def _new_session(name: str, options: Options, identity: str) -> Session:
    logs.set_up(options.log_level)
    record = Record(name)
    return Session(options, record, lambda: logs.announce(f"{name} is tuned: {outcome(record)}"), identity)


def _optimized_function(plain: Callable[..., Any], session: Session) -> Callable[..., Any]:
    model = getattr(plain, "__self__", None)
    owner = Owner(model) if isinstance(model, nn.Module) else None
    if session.options.memory_budget == 1:  # it takes the partitioner
        session.steps.level = CaptureLevel.EVERYTHING
    entry = plain if session.options.disabled else Entry(plain, session, owner)

    @functools.wraps(plain)
    def optimized(*args: Any, **kwargs: Any) -> Any:  # a real function, so that it can be a method too
        return entry(*args, **kwargs)

    return optimized


def session_of(model: Callable[..., Any]) -> Session:
    if (target := trained_part(model)) not in _sessions:
        raise ValueError(
            f"this {type(model).__name__} was not optimized: use what agspeed_oss.optimize(model) returns"
        )
    return _sessions[target]


def trained_part(model: Callable[..., Any]) -> Callable[..., Any]:
    if not callable(model) or isinstance(model, type):
        raise TypeError(f"model must be a torch.nn.Module or a function, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel):
        raise TypeError("nn.DataParallel's replicas cannot be optimized: use DistributedDataParallel (DDP)")
    return model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
