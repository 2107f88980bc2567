"""Has the backward of a custom autograd function captured, where that function broke the graph.

Dynamo then compiles its forward as a frame of its own. But the engine calls backward, outside every call.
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
        # By the class of a function's nodes: its backward as the user wrote it, and as an entry.
        self._backwards: dict[type, tuple[Function, Function | None]] = {}

    def note(self, node: Any) -> None:
        """Dynamo has met a frame that was given this node as its context."""
        self._backwards.setdefault(type(node), (engine.backward_of(node), None))

    def follow(self, results: Any, oldest: int, entry_for: Callable[[Function], Function]) -> None:
        """Redirects the nodes behind a call's results, from that sequence number on."""
        for node in engine.nodes_since(oldest, leaves(results)) if self._backwards else ():
            if type(node) in self._backwards:
                plain, entry = self._backwards[type(node)]
                self._backwards[type(node)] = plain, (entry := entry or entry_for(plain))
                node.apply = partial(_apply, plain, entry, weakref.ref(node))


def _apply(plain: Function, entry: Function, node: Callable[[], Any], *gradients: Any) -> Any:
    context = node()
    is_usual = (
        engine.backward_of(context) == plain
        and not torch.is_grad_enabled()
        and not any(map(engine.is_batched, filter(torch.is_tensor, gradients)))
        and engine.may_unpack_twice(context)  # a guard unpacks too
    )
    return (entry if is_usual else type(context).apply)(context, *gradients)
