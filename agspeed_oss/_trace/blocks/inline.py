"""Replaces each repeat in a joint graph by a copy of the traced block, and removes the boundaries."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import torch
from torch.fx import Graph, Node

from agspeed_oss import _torch
from agspeed_oss._torch.compat.graphs import layout_of

from .calls import NotRepeatable, Role, boundary

aten = torch.ops.aten

_KNOWN_NAMESPACES = ("aten", "prims", "agspeed_graph")
_READ_STORAGE = (aten.as_strided.default, aten.as_strided_scatter.default)
_CHECKPOINT = "ac_graph_id"  # the partitioner tells checkpoints apart by it, and expects it to rise


def inline_repeats(graph: Graph) -> None:
    if not (boundaries := graph.find_nodes(op="call_function", target=boundary)):
        return
    if any(node.target in _READ_STORAGE for node in graph.nodes):
        raise NotRepeatable("a boundary hides where a tensor lies in its storage")
    if any(node.args[2] == Role.WITHOUT_GRADIENT for node in boundaries):
        raise NotRepeatable("a gradient is absent")
    position = {node: number for number, node in enumerate(graph.nodes)}
    by_place = {(node.args[2], node.args[3], node.args[5]): node for node in boundaries}
    copies = defaultdict[Any, dict[Node, Node]](dict)  # by call; backward reads what forward has made
    for node in boundaries:
        tensors: Any
        tensors, _, role, call, first, in_backward = node.args
        if role != Role.REPEAT:
            continue
        ends = [by_place.get((end, first, in_backward)) for end in (Role.ENTER, Role.LEAVE)]
        start, end = reversed(ends) if in_backward else ends
        if start is None or end is None:
            raise NotRepeatable("the block that was traced has no backward")
        with graph.inserting_before(node):
            node.update_arg(0, _Copier(copies[call], position, node, call).copy_between(start, end, tensors))
    for node in boundaries:  # each now passes its tensors on
        node.update_arg(1, [])
    for node in boundaries:
        for index, result in _results_of(node):
            source = node.args[0][index]
            with graph.inserting_before(result):
                is_only_returned = node.args[5] and all(user.op == "output" for user in result.users)
                result.replace_all_uses_with(source if is_only_returned else _laid_out_as(result, source))
            graph.erase_node(result)
        graph.erase_node(node)
    graph.eliminate_dead_code()
    numbers: dict[Any, int] = {}
    for node in graph.nodes:
        if _CHECKPOINT in node.meta:
            node.meta[_CHECKPOINT] = numbers.setdefault(node.meta[_CHECKPOINT], len(numbers) + 1)


class _Copier:
    def __init__(self, copies: dict[Node, Node], position: dict[Node, int], repeat: Node, call: Any) -> None:
        self._copies, self._position, self._repeat, self._call = copies, position, repeat, call

    def copy_between(self, start: Node, end: Node, inputs: list[Node]) -> list[Node]:
        for index, result in _results_of(start):
            self._copies[result] = _laid_out_as(result, inputs[index])
        for node in takewhile(lambda node: node is not end, _after(start)):
            if node not in self._copies:
                self._copy(node)
        return [*map(self._counterpart, end.args[0])]  # type: ignore[arg-type]

    def _copy(self, node: Node) -> Node:
        if getattr(node.target, "namespace", "aten") not in _KNOWN_NAMESPACES or node.target is boundary:
            raise NotRepeatable(f"{node.target} may do more than its schema says")
        copy = self._copies[node] = node.graph.node_copy(node, self._counterpart)
        if _CHECKPOINT in copy.meta:
            copy.meta[_CHECKPOINT] = self._call, copy.meta[_CHECKPOINT]
        return copy

    def _counterpart(self, node: Node) -> Node:
        """All calls of a kind have the same sizes, which the tracer computes where it first needs them."""
        if copy := self._copies.get(node):
            return copy
        if not _torch.is_symbolic(node.meta.get("val")):
            raise NotRepeatable(f"it reads {node.name}, which is none of its inputs")
        return node if self._position[node] < self._position[self._repeat] else self._copy(node)


def _after(node: Node) -> Iterator[Node]:
    while True:
        yield (node := node.next)


def _results_of(node: Node) -> list[tuple[Any, Node]]:
    return [(user.args[1], user) for user in node.users if user.target is operator.getitem]


def _laid_out_as(expected: Node, source: Node) -> Node:
    """The readers of `expected` were traced for its layout. A copy that is not needed will be fused away."""
    if layout_of(source.meta["val"]) == layout_of(expected.meta["val"]):
        return source
    copy = source.graph.call_function(aten.clone.default, (source,))
    copy.meta.update(expected.meta)
    return copy
