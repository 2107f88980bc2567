"""Finds how a graph's differentiable results depend on each other and on its inputs in autograd.

One node of autograd's graph has no inside. Yet a caller may ask for the gradient of one result by another,
or differentiate each in a pass of its own. This is read off the graph that autograd builds during tracing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from agspeed_oss import _torch
from agspeed_oss._ops.result_gradients import gradient_of_result
from agspeed_oss._torch.compat import engine
from agspeed_oss._torch.compat.engine import Edge

from .linearity import may_bend_gradients

Bits = int  # a set of small integers


@dataclass(frozen=True)
class Result:
    """A result is an output that has a history in autograd, or an input that has a new one."""

    number: int
    position: int  # among the graph's inputs, followed by its outputs
    parents: tuple[int, ...]  # the numbers of the results that its gradient reaches first
    inputs: tuple[int, ...]  # the inputs that it reaches without passing a result
    is_base: bool = False  # it is the base of the view at that position, and has that view's number

    def tensor_among(self, values: Sequence[Any]) -> Tensor:
        return _torch.base_of(values[self.position]) if self.is_base else values[self.position]


@dataclass
class Results:
    """The differentiable results of a graph. A lone result depends on no other, and is not listed."""

    results: list[Result] = field(default_factory=list)  # parents come first
    # Two results lead to a custom function or a hook that may need the sum of their gradients.
    share_a_nonlinear_node: bool = False

    def bases_of(self, views: Iterable[Sequence[int]]) -> list[Result]:
        """Returns a base for each group of views. A write to one view gives all the history of their base."""
        firsts = ((group[0], [r for r in self.results if r.position in group]) for group in views)
        return [replace(found[0], position=position, is_base=True) for position, found in firsts if found]

    def inputs_reached_from(self, positions: Collection[int]) -> set[int]:
        reached, inputs = set[int](), set[int]()
        for result in reversed(self.results):
            if result.position in positions or result.number in reached:
                reached.update(result.parents)
                inputs.update(result.inputs)
        return inputs


def note_results(module: GraphModule) -> Results:
    """Returns `Results` that tracing the module will fill in. Backward then marks their gradients."""
    found, graph = Results(), module.graph
    inputs, end = graph.find_nodes(op="placeholder"), graph.output_node()
    before: list[Edge | None] = []
    has_hooks, may_bend = bool(_torch.hooked_examples(module)), may_bend_gradients(module)

    def note_inputs(*values: Any) -> None:
        before[:] = map(engine.edge_of, values)

    def note_outputs(*values: Any) -> None:
        edges: dict[Edge, int] = {}
        for position, edge in enumerate(map(engine.edge_of, values)):
            if edge and edge not in before and values[position].grad_fn:
                edges.setdefault(edge, position)
        if len(edges) > 1:
            found.results, shared = _dependencies(edges, before)
            is_users = (has_hooks or engine.is_a_python_function(node) for node in shared)
            found.share_a_nonlinear_node = may_bend and any(is_users)
            _mark_gradients([values[result.position] for result in found.results])
        before.clear()

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        graph.call_function(note_inputs, tuple(inputs))
    with graph.inserting_before(end):
        graph.call_function(note_outputs, (*inputs, *end.args[0]))  # type: ignore[misc]
    module.recompile()
    return found


def _mark_gradients(results: Sequence[Tensor]) -> None:
    def mark(number: int, gradient: Tensor | None) -> Tensor | None:
        is_plain = gradient is not None and gradient.layout is torch.strided
        return gradient_of_result(gradient, number) if is_plain else None

    if not any(map(is_traceable_wrapper_subclass, results)):
        for number, result in enumerate(results):
            result.register_hook(partial(mark, number))


def _dependencies(positions: dict[Edge, int], given: Sequence[Edge | None]) -> tuple[list[Result], list[Any]]:
    """Returns the results, and the nodes that several of them lead to without passing another."""
    inputs = {edge: position for position, edge in enumerate(given) if edge}
    nodes = engine.nodes_in_order(positions, stops=inputs)
    order = {node: number for number, node in enumerate(nodes)}
    numbers = {edge: number for number, edge in enumerate(sorted(positions, key=lambda edge: order[edge[0]]))}
    parents, reached = dict.fromkeys(nodes, 0), dict.fromkeys(nodes, 0)
    for node in nodes:
        for edge in node.next_functions:
            if edge in inputs:
                reached[node] |= 1 << inputs[edge]
            elif edge in numbers:
                parents[node] |= 1 << numbers[edge]
            elif edge[0] in order:
                parents[node] |= parents[edge[0]]
                reached[node] |= reached[edge[0]]
    results = [
        Result(number, positions[edge], _members(parents[edge[0]]), _members(reached[edge[0]]))
        for edge, number in numbers.items()
    ]
    return results, _shared_nodes(nodes, numbers)


def _shared_nodes(nodes: Sequence[Any], results: dict[Edge, int]) -> list[Any]:
    above = dict.fromkeys(nodes, 0)
    for (node, _), number in results.items():
        above[node] |= 1 << number
    for node in reversed(nodes):
        for edge in node.next_functions:
            if edge[0] in above and edge not in results:
                above[edge[0]] |= above[node]
    return [node for node in nodes if above[node].bit_count() > 1]


def _members(bits: Bits) -> tuple[int, ...]:
    return tuple(member for member in range(bits.bit_length()) if bits >> member & 1)
