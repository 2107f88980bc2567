"""Finds the modules that are really trained, and the methods through which training calls them.

While a search is on, a global hook sees each layer that is called outside every entry, and notes the modules'
methods on the stack. The finding counts once a gradient comes back through that layer.
"""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._torch.compat import engine

from . import eager_checkpoints
from .dynamic_shapes import Shapes, shapes_in


@dataclass(frozen=True)
class Caller:
    """A method of a module that was on the stack above a layer."""

    module: nn.Module
    method: str
    shapes: Shapes = field(compare=False)  # of its arguments, if it was the module itself that was called


OnFound = Callable[[Caller], None]

searches: list[OnFound] = []
_hook: RemovableHandle | None = None
_pauses = 0
_lock = threading.RLock()


def start(on_found: OnFound) -> None:
    """`on_found` is called during backward, once for each layer that leads to its method."""
    with _changing():
        if on_found not in searches:
            searches.append(on_found)


def stop(on_found: OnFound) -> None:
    with _changing():
        if on_found in searches:
            searches.remove(on_found)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Dynamo guards on the global hooks, so ours must be gone whenever an entry runs."""
    global _pauses
    with _changing():
        _pauses += 1
    try:
        yield
    finally:
        with _changing():
            _pauses -= 1


@contextlib.contextmanager
def _changing() -> Iterator[None]:
    global _hook
    with _lock:
        yield
        if searches and not _pauses:
            _hook = _hook or nn.modules.module.register_module_forward_hook(_see_layer)
        elif _hook:
            _hook.remove()
            _hook = None


def _see_layer(layer: nn.Module, _inputs: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled() or not _has_weights(layer):
        return
    if engine.backward_is_running() or _torch.another_tracer_is_active():  # a checkpoint reruns only a part
        return
    eager_checkpoints.note_eager_layer()
    nodes = (getattr(value, "grad_fn", None) for value in leaves(output))
    # A Python node may be a compiled graph's, whose backward a hook would split.
    if node := next((node for node in nodes if node and not engine.is_a_python_function(node)), None):
        callers = [*_callers(inspect.currentframe())]
        node.register_prehook(partial(_see_gradient, callers, threading.get_ident()))


def _see_gradient(callers: list[Caller], thread: int, _gradients: Any) -> None:
    """A method that is still running holds the training loop, or the call of backward, and is passed over."""
    running = set(_callers(sys._current_frames().get(thread)))
    finished = [caller for caller in reversed(callers) if caller not in running]
    callers.clear()
    if finished:
        # Wrappers add nothing but Python, so the innermost module that holds all the same layers is taken.
        layers = _layers_in(finished[0].module)
        module = [caller.module for caller in finished if _layers_in(caller.module) == layers][-1]
        for on_found in [*searches]:
            on_found(next(caller for caller in finished if caller.module is module))


def _callers(frame: FrameType | None) -> Iterator[Caller]:
    """Yields the methods of modules that are on the stack, the innermost first."""
    while frame:
        if frame.f_code.co_argcount and frame.f_code.co_varnames[0] == "self":
            module, args, kwargs = _locals_of(frame, "self", "args", "kwargs")
            if isinstance(module, nn.Module) and (method := _method_with(frame.f_code, module)):
                is_the_call = (
                    frame.f_code is nn.Module.__call__.__code__
                )  # other code may assign to its arguments
                yield Caller(module, method, shapes_in(args, kwargs) if is_the_call else {})
        frame = frame.f_back


def _locals_of(frame: FrameType, *names: str) -> list[Any]:
    """Before Python 3.13, the frame keeps the copy of its locals that we read, and so all that they were."""
    variables, code = frame.f_locals, frame.f_code
    found = [*map(variables.get, names)]
    if type(variables) is dict and sys.getrefcount(variables) == 3:  # the frame, we and this call hold it
        for name in *code.co_varnames, *code.co_cellvars, *code.co_freevars:
            variables.pop(name, None)
    return found


def _method_with(code: CodeType, module: nn.Module) -> str | None:
    if code is nn.Module.__call__.__code__:
        return "forward"
    for name in code.co_name, "forward":
        method = inspect.getattr_static(module, name, None)
        if callable(method) and getattr(inspect.unwrap(method), "__code__", None) is code:
            return None if name.startswith(("__", "_call_impl")) else name
    return None


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(recurse=False), None) is not None


def _layers_in(module: nn.Module) -> set[nn.Module]:
    return set(filter(_has_weights, module.modules()))
