"""Has the backward of a custom autograd function captured, where that function broke the graph.

Dynamo then compiles its forward as a frame of its own. But the engine calls its backward, outside every call.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._torch.compat import engine

Function = Callable[..., Any]


class CustomFunctions:
    def __init__(self) -> None:
        # Keyed by the class of a function's nodes.
        self._backwards: dict[type, Function | None] = {}

    def note(self, node: Any) -> None:
        """Dynamo has met a frame that was given this node as its context."""
        self._backwards.setdefault(type(node), None)

    def follow(self, results: Any, oldest: int, optimized: Callable[[Function], Function]) -> None:
        """Redirects the nodes behind a call's results, from that sequence number on."""
        for node in engine.nodes_since(oldest, leaves(results)) if self._backwards else ():
            if type(node) in self._backwards and engine.may_unpack_twice(node):  # a guard unpacks too
                backward = self._backwards[type(node)] or optimized(engine.backward_of(node))
                self._backwards[type(node)] = backward
                node.apply = partial(_apply, backward, weakref.ref(node))


def _apply(backward: Function, node: Callable[[], Any], *gradients: Any) -> Any:
    context = node()
    is_usual = not torch.is_grad_enabled() and not any(
        map(engine.is_batched, filter(torch.is_tensor, gradients))
    )
    return (backward if is_usual else type(context).apply)(context, *gradients)
