"""Puts our code around the node that AOTAutograd makes of a graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from .tracing import TracedInputs

Backward = Callable[[Any, list[Any], Callable[[list[Any]], Any]], Sequence[Any]]


def intercept_node(
    traced: TracedInputs,
    forward: Callable[[Any, Sequence[Any], Callable[..., Any]], Any],
    backward: Backward,
) -> None:
    """`forward(node, inputs, own)` and `backward(node, gradients, own)` take the place of the node's own.

    They may call `own(node, *inputs)` and `own(gradients)`.
    """
    function = traced.autograd_function()
    own_forward = function.forward
    function.forward = staticmethod(lambda node, *inputs: forward(node, inputs, own_forward))
    # A forward that Dynamo watches may ask for a derivative.
    intercept_backward(function, torch._dynamo.disable(backward))


def intercept_backward(function: Any, backward: Backward) -> None:
    own_backward = function.backward

    def our_backward(node: Any, *arguments: Any) -> Any:
        if len(arguments) == 1 and isinstance(arguments[0], list):  # some versions of torch box them
            return tuple(backward(node, arguments[0], lambda gradients: own_backward(node, gradients)))
        return tuple(backward(node, list(arguments), lambda gradients: own_backward(node, *gradients)))

    function.backward = staticmethod(our_backward)
    hide_from_dynamo(our_backward)


def keep_absent_gradients_absent(traced: TracedInputs) -> None:
    """Autograd will pass None, and not zeros, for an output that gets no gradient."""

    def forward(node: Any, inputs: Sequence[Any], own: Callable[..., Any]) -> Any:
        node.set_materialize_grads(False)
        return own(node, *inputs)

    if traced.autograd_function():
        intercept_node(traced, forward, lambda _node, gradients, own: own(gradients))


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    torch._dynamo.eval_frame.skip_code(function.__code__)


def saved_values_of(node: Any) -> list[Any]:
    """Returns what the node's backward graph takes ahead of the gradients."""
    unchecked, opaque = (getattr(node, name, ()) for name in ("_tensors_no_vc_check", "opaque_objects"))
    return [*node.symints, *node.saved_tensors, *unchecked, *opaque]


def take_saved_values(node: Any, outputs: Sequence[Any]) -> list[Any]:
    """Takes the saved values from a node while its forward runs, so that none of them gets a history."""
    unchecked, opaque = (getattr(node, name, ()) for name in ("_tensors_no_vc_check", "opaque_objects"))
    returned = set(map(id, outputs))
    saved = [tensor.detach() if id(tensor) in returned else tensor for tensor in node.to_save or ()]
    node.save_for_backward()
    return [*node.symints, *saved, *unchecked, *opaque]


def belongs_to_a_module(value: Any) -> bool:
    """Whether the value is a parameter, or a buffer that Dynamo has seen."""
    is_marked = getattr(value, "_dynamo_static_input_type", None) is not None
    return isinstance(value, torch.nn.Parameter) or (is_marked and not value.requires_grad)


def versions_of(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Returns how often each tensor has been written to."""
    try:
        return [tensor._version for tensor in tensors]
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def counts_a_write_to(module: GraphModule) -> list[bool]:
    """Says for each input of a Dynamo graph whether eager may bump its version, as its example shows."""
    examples = (node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder"))
    return [not isinstance(x, torch.Tensor) or x.is_inference() or x._version > 0 for x in examples]


def writes_uncounted(tensors: tuple[torch.Tensor, ...]) -> contextlib.AbstractContextManager[None]:
    return torch.autograd._unsafe_preserve_version_counter(tensors)
