"""Backward, clipping and the optimizer as nodes of a step graph. Running one does what eager does."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

DERIVATIVES = (torch.autograd.backward, torch.autograd.grad)
_UNFORESEEN = "it looks at a gradient that backward or the optimizer has left otherwise than foreseen"


def gradient_of(tensor: Tensor) -> Tensor:
    if tensor.grad is None:
        raise NotImplementedError(_UNFORESEEN)
    return tensor.grad


def confirm_gradient(tensor: Tensor, foreseen: Tensor | None) -> None:
    """Dynamo has taken the user's branches on what it foresaw, and only a real backward pass can tell."""
    if tensor.grad is not foreseen:
        raise NotImplementedError(_UNFORESEEN)


def set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = gradient


def set_option(optimizer: torch.optim.Optimizer, group: int, name: str, value: Any) -> None:
    optimizer.param_groups[group][name] = value


class ObjectCall:
    """A method, or a function, whose first arguments are the user's optimizer or scaler.

    Dynamo keeps its graphs for long, so they are held weakly. Its guards see to it that they are alive.
    """

    def __init__(self, action: str | Callable[..., Any], *objects: Any) -> None:
        self.action, self._objects = action, [*map(weakref.ref, objects)]
        self.__name__ = f"{type(objects[0]).__name__}_{getattr(action, '__name__', action)}".lower()

    @property
    def objects(self) -> list[Any]:
        return [reference() for reference in self._objects]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.on(*self.objects, *args, **kwargs)

    def on(self, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self.action, str):
            return getattr(owner, self.action)(*args, **kwargs)
        return self.action(owner, *args, **kwargs)


_FUNCTIONS = (*DERIVATIVES, clip_grad_norm_, clip_grad_value_, gradient_of, confirm_gradient, set_gradient)


def is_training_call(node: Node) -> bool:
    return isinstance(node.target, ObjectCall) or node.target in _FUNCTIONS


def is_a_step(graph: Graph) -> bool:
    return any(map(is_training_call, graph.nodes))


def has_derivatives(graph: Graph) -> bool:
    return any(node.target in DERIVATIVES for node in graph.nodes)


def keeps_history(node: Node) -> bool:
    """Whether the node takes a derivative that may be differentiated again."""
    return node.target in DERIVATIVES and bool(node.kwargs.get("create_graph"))


def hook_tables(leaf: Tensor) -> tuple[Any, Any]:
    return leaf._backward_hooks, leaf._post_accumulate_grad_hooks


def history_of(tensors: list[Tensor], stops: Any = ()) -> set[Any]:
    """Returns the nodes of autograd's graph that backward would reach from these tensors."""
    pending = [*map(_node_of, tensors)]
    reached: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in reached and node not in stops:
            reached.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return reached


def freed_by_backward(reached: set[Any], wanted: list[Tensor]) -> set[Any]:
    """Returns the nodes that no second pass gets through. Only those that lead to any `wanted` run."""
    if wanted:
        later = defaultdict[Any, list[Any]](list)
        for node in reached:
            for earlier, _ in node.next_functions:
                later[earlier].append(node)
        pending, reached = [node for tensor in wanted for node in later[_node_of(tensor)]], set()
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                pending += later[node]
    return set(filter(_saves_tensors, reached))


def are_spent(results: list[Tensor], freed: set[Any]) -> bool:
    """Whether every derivative of these fails, be it by a leaf or by another of them."""
    ends = {*map(_node_of, results)}
    for node in history_of(results, stops=freed):
        earlier = {each for each, _ in node.next_functions if each is not None}
        if not earlier or earlier & ends:
            return False
    return True


def _node_of(tensor: Tensor) -> Any:
    return torch.autograd.graph.get_gradient_edge(tensor).node if tensor.requires_grad else None


def _saves_tensors(node: Any) -> bool:
    """A custom function's node has room for saved tensors, even if it saves none."""
    saved = (getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_"))
    return any(each is not None and each != () for each in saved)


def as_spent(tensor: Tensor) -> Tensor:
    """Returns the tensor as eager leaves a loss: it requires a gradient, but a second backward fails."""
    return _SECOND_TIME(tensor.detach().requires_grad_())


_SECOND_TIME = torch._C._functions.DelayedError(
    "Trying to backward through the graph a second time: the step that returned this tensor has freed it", 1
)
