"""Puts our code around a graph's node in autograd, and in the place of ATen's random ops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._python_dispatch import TorchDispatchMode

from .autograd import TracedInputs
from .patches import Patch

_RERUNS = Patch(
    "second derivatives",
    loss="a second derivative raises an error",
    needs=(
        "torch._C._autograd:_get_current_graph_task_keep_graph",
        "torch._dispatch.python:enable_python_dispatcher",
    ),
)


def differentiate_with_history(
    traced: TracedInputs,
    forward: Callable[[Any, Sequence[Any], Callable[..., Any]], Any],
    backward: Callable[[Any, Any, Sequence[Any]], Sequence[Any]],
) -> None:
    """`backward(context, kept, gradients)` takes the place of the graph's own whenever grad mode is on.

    `forward(context, inputs, own)` returns what `own(context, *inputs)` does, and what is to be kept.
    """
    if _RERUNS.obstacle or (function := traced.autograd_function()) is None:
        return
    own_forward, own_backward = function.forward, function.backward
    keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph
    backward = torch._dynamo.disable(backward)  # a forward that Dynamo watches may ask for a derivative

    def keeping_forward(context: Any, *inputs: Any) -> Any:
        outputs, context.kept = forward(context, inputs, own_forward)
        return outputs

    def either_backward(context: Any, *arguments: Any) -> Any:
        kept = context.kept
        if not keeps_graph():
            context.kept = None
        if kept is not None and torch.is_grad_enabled():
            is_boxed = len(arguments) == 1 and isinstance(arguments[0], list)  # depends on torch's version
            return tuple(backward(context, kept, arguments[0] if is_boxed else arguments))
        del kept
        return own_backward(context, *arguments)

    function.forward = staticmethod(keeping_forward)
    function.backward = staticmethod(either_backward)
    torch._dynamo.eval_frame.skip_code(either_backward.__code__)


def belongs_to_a_module(value: Any) -> bool:
    """A parameter, or a buffer that Dynamo has seen."""
    is_marked = getattr(value, "_dynamo_static_input_type", None) is not None
    return isinstance(value, torch.nn.Parameter) or (is_marked and not value.requires_grad)


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """How often each has been written to."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def counts_a_write_to(module: GraphModule) -> list[bool]:
    """For each input of a Dynamo graph, whether eager may. Dynamo has run the graph on its examples."""
    examples = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    return [not isinstance(x, torch.Tensor) or x.is_inference() or x._version > 0 for x in examples]


def writes_uncounted(tensors: tuple[torch.Tensor, ...]) -> contextlib.AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tensors)


class _Draws(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, draw: Callable[..., Any]) -> None:
        super().__init__()
        self._draw = draw

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            return self._draw(op, *args, **kwargs or {})
        return op(*args, **kwargs or {})


@contextlib.contextmanager
def draws_made_by(draw: Callable[..., Any]) -> Iterator[None]:
    """`draw(op, *args, **kwargs)` gets the random ops that AOTAutograd sees, such as `native_dropout`."""
    from torch._dispatch.python import enable_python_dispatcher

    with enable_python_dispatcher(), _Draws(draw):
        yield
