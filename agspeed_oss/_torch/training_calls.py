"""The calls of a training step, as nodes of a Dynamo graph. Running one does what eager does."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

DERIVATIVES = (torch.autograd.backward, torch.autograd.grad)


def gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad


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


_FUNCTIONS = (*DERIVATIVES, clip_grad_norm_, clip_grad_value_, gradient_of, set_gradient)


def is_training_call(node: Node) -> bool:
    return isinstance(node.target, ObjectCall) or node.target in _FUNCTIONS


def is_a_step(graph: Graph) -> bool:
    return any(map(is_training_call, graph.nodes))


def has_derivatives(graph: Graph) -> bool:
    return any(node.target in DERIVATIVES for node in graph.nodes)


def keeps_history(node: Node) -> bool:
    """Whether it takes a derivative that may be differentiated again."""
    return node.target in DERIVATIVES and bool(node.kwargs.get("create_graph"))


def hook_tables(leaf: Tensor) -> tuple[Any, Any]:
    return leaf._backward_hooks, leaf._post_accumulate_grad_hooks


def history_of(tensors: list[Tensor], stops: Any = ()) -> set[Any]:
    """The nodes of autograd's graph that backward would reach from these tensors."""
    pending: list[Any] = [torch.autograd.graph.get_gradient_edge(t).node for t in tensors if t.requires_grad]
    reached: set[Any] = set()
    while pending:
        if (node := pending.pop()) is not None and node not in reached and node not in stops:
            reached.add(node)
            pending += (earlier for earlier, _ in node.next_functions)
    return reached


def saves_tensors(node: Any) -> bool:
    """A backward pass frees those, and then no second one can pass the node."""
    return any(name.startswith("_raw_saved_") for name in dir(node))


def as_spent(tensor: Tensor) -> Tensor:
    """It requires a gradient, as eager's loss does, and a second backward pass fails as it does there."""
    return _SECOND_TIME(tensor.detach().requires_grad_())


_SECOND_TIME = torch._C._functions.DelayedError(
    "Trying to backward through the graph a second time: the step that returned this tensor has freed it", 1
)
