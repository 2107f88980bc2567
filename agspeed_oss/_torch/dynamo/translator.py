"""Hooks Dynamo's bytecode translator, so that we may answer a call or an attribute read in its place."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from agspeed_oss._torch.patches import Patch, torch_version

from .eager_frames import HANDED_BACK
from .node_watch import BREAK_GRAPH

_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_VARIABLES = "torch._dynamo.variables"
_TENSOR = f"{_VARIABLES}.tensor:TensorVariable"

Method = Callable[..., Any]

_listeners: list[Any] = []  # the last is that of the frame which is being traced


def function_of(variable: Any) -> Any:
    """Returns the Python function that one of Dynamo's variables stands for, if any."""
    fields = vars(variable := variable.realize())
    return fields["fn"] if "fn" in fields else fields.get("value", getattr(type(variable), "_fn", None))


def _on_attribute(stock: Method, listener: Any) -> Method:
    def load(tx: Any, attribute: Any) -> None:
        def stock_answer() -> Any:
            tx.push(owner)
            stock(tx, attribute)
            return tx.pop()

        owner, name = tx.pop(), getattr(attribute, "argval", attribute)
        answer = listener.attribute(tx, owner, name, stock_answer) if tx.output.is_root_tracer() else None
        tx.push(stock_answer() if answer is None else answer)

    return load


def _on_call(stock: Method, *handlers: Method) -> Method:
    """The first `handler(tx, fn, args, kwargs)` that returns a variable answers the call for Dynamo."""

    def call(tx: Any, fn: Any, args: Any, kwargs: Any) -> None:
        for handler in _ask_the_listener, *handlers:
            if (answer := handler(tx, fn, args, kwargs)) is not None:
                return tx.push(answer)
        return stock(tx, fn, args, kwargs)

    return call


def _ask_the_listener(tx: Any, fn: Any, args: Any, kwargs: Any) -> Any:
    is_ours = _listeners and tx.output.is_root_tracer()
    return _listeners[-1].function(tx, function_of(fn), args, kwargs) if is_ours else None


def _on_method(stock: Method, listener: Any) -> Method:
    def call(tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        is_ours = name == "backward" and tx.output.is_root_tracer()
        answer = listener.backward(tx, tensor, *args, **kwargs) if is_ours else None
        return stock(tensor, tx, name, args, kwargs) if answer is None else answer

    return call


def _on_gradient(stock: Method, listener: Any) -> Method:
    """Before torch 2.12, `grad` is read by the method for all attributes, which takes a name."""

    def read(tensor: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
        if all(name == "grad" for name in (*args, *kwargs.values())):
            listener.note_other_read(tx, tensor)
        return stock(tensor, tx, *args, **kwargs)

    return read


def _except_in_a_step(stock: Method, listener: Any) -> Method:
    """Dynamo takes an integer in a global or on a module for a constant, even a step counter."""
    return lambda *args: not listener.has_met_a_step and stock(*args)


CALLS = Patch(
    "calls",
    loss="the graph breaks at some assertions and at a strided `out=`, a loop over chunks is compiled for "
    "each size, a graph with a `nested_compile_region` runs eagerly, and `torch.seed()` in a model acts only "
    "once",
    wraps={f"{_TRANSLATOR}.call_function(self, fn, args, kwargs)": _on_call},
    needs=(BREAK_GRAPH,),
)
_GRAD = "method_attr_grad(self, tx)" if torch_version() >= (2, 12) else "var_getattr(self, tx, name)"
STEPS = Patch(
    "whole steps",
    loss="in an optimized function, backward and the optimizer break the graph",
    wraps={
        f"{_TRANSLATOR}._load_attr": _on_attribute,
        f"{_VARIABLES}.builder:is_int_specialization_case(value, source)": _except_in_a_step,
        f"{_TENSOR}.call_method(self, tx, name, args, kwargs)": _on_method,
        f"{_TENSOR}.{_GRAD}": _on_gradient,
    },
    needs=(
        "torch._dynamo.guards:install_guard",
        "torch._dynamo.side_effects:SideEffects.is_modified(self, item)",
        "torch._dynamo.utils:proxy_args_kwargs(args, kwargs)",
        f"{_VARIABLES}.builder:wrap_fx_proxy(tx, proxy, example_value)",
        f"{_VARIABLES}.lazy:LazyVariableTracker.peek_value",
        f"{_VARIABLES}.misc:DebuggingVariable(value)",
        f"{_VARIABLES}.misc:LambdaVariable(fn)",
    ),
    builds_on=(CALLS, HANDED_BACK),
)


@contextlib.contextmanager
def listened_to_by(listener: Any) -> Iterator[None]:
    _listeners.append(listener)
    try:
        with STEPS.applied(listener):
            yield
    finally:
        _listeners.pop()


def is_capturing_a_step() -> bool:
    return bool(_listeners) and _listeners[-1].is_capturing
