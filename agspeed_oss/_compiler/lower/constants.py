"""Constant folding: library calls that depend on no input, as in attention masks, run at compile time."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..ir.program import leaves
from ..target import TARGETS

LARGEST = 1 << 20  # elements; a constant stays in memory for good


class Constants:
    def __init__(self) -> None:
        self._nodes: set[Node] = set()
        self._values: dict[Node, Any] = {}

    def consider(self, node: Node) -> None:
        """Call this on each node in order."""
        target: Any = node.target
        is_pure = target is operator.getitem or (
            getattr(target, "namespace", None) in ("aten", "prims")
            and torch.Tag.nondeterministic_seeded not in target.tags
        )
        if is_pure and self._nodes.issuperset(node.all_input_nodes) and _is_small(node.meta.get("val")):
            self._nodes.add(node)

    def value(self, node: Node) -> torch.Tensor | None:
        """The node's tensor, if it is the same in every step."""
        if node not in self._nodes or not isinstance(node.meta["val"], torch.Tensor):
            return None
        target = TARGETS.get(node.meta["val"].device.type)
        if target and not target.is_present():  # a graph that is only being inspected
            return node.meta["val"]
        return self._evaluate(node)

    def _evaluate(self, node: Node) -> Any:
        if node not in self._values:
            args, kwargs = map_arg((node.args, node.kwargs), self._evaluate)
            target: Any = node.target
            self._values[node] = target(*args, **kwargs)
        return self._values[node]


def _is_small(example: Any) -> bool:
    sizes = (leaf.numel() if isinstance(leaf, torch.Tensor) else None for leaf in leaves(example))
    return all(isinstance(size, int) and size <= LARGEST for size in sizes)
