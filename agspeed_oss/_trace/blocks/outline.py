"""Finds the module calls that repeat in a Dynamo graph, and outlines them.

Modules only suggest where a block begins and ends. Two are the same block if their nodes are.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from agspeed_oss import _torch
from agspeed_oss._torch.compat.graphs import (
    are_apart,
    example_of,
    is_a_checkpoint,
    is_never_written,
    module_calls_of,
)
from agspeed_oss._trace.linearity import may_bend_gradients

from .calls import BlockCalls

WORTH_OUTLINING_FROM = 8  # nodes; a call takes about as long to trace as five


@dataclass
class _Block:
    module: GraphModule
    nodes: list[Node]  # they follow each other, so random numbers keep their order

    @cached_property
    def inputs(self) -> list[Node]:
        own, sources = set(self.nodes), (source for node in self.nodes for source in node.all_input_nodes)
        return [source for source in dict.fromkeys(sources) if source not in own and source.op != "get_attr"]

    @cached_property
    def outputs(self) -> list[Node]:
        own = set(self.nodes)
        return [node for node in self.nodes if not own.issuperset(node.users)]

    def can_be_one_op(self) -> bool:
        """With one differentiable output, autograd's graph has the same dependencies as with the block."""
        inputs = [x for x in map(example_of, self.inputs) if not isinstance(x, torch.SymInt)]
        outputs = [*map(example_of, self.outputs)]
        return (
            bool(inputs and outputs)
            and all(_torch.is_plain_example(x) and is_never_written(x) for x in (*inputs, *outputs))
            and sum(output.requires_grad for output in outputs) <= 1
            and are_apart(outputs, inputs)
        )

    def size(self) -> int:
        sources = (source for node in self.nodes for source in node.all_input_nodes)
        parts = (_attribute(self.module, source) for source in sources if source.op == "get_attr")
        return len(self.nodes) + sum(len(part.graph.nodes) for part in parts if isinstance(part, GraphModule))

    def signature(self) -> Hashable:
        numbers = {node: number for number, node in enumerate([*self.inputs, *self.nodes])}
        return _spelled(self.module, self.nodes, numbers), *map(numbers.get, self.outputs)

    def body(self) -> GraphModule:
        graph = Graph()
        copies = {source: graph.placeholder(source.name) for source in self.inputs}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, lambda source: copies.get(source) or graph.node_copy(source))
        graph.output([copies[output] for output in self.outputs])
        return _torch.module_of(self.module, graph)


def outline_repeats(module: GraphModule) -> int:
    """Returns how many blocks it has replaced."""
    # The user's own parts of backward may depend on how often they run, and on the parts of a gradient.
    is_plain = not (_torch.hooked_examples(module) or may_bend_gradients(module))
    if not is_plain or any(_torch.opens_transform(part.graph) for part in _torch.graphs_in(module)):
        return 0
    graph = module.graph
    nodes = [node for node in graph.nodes if node.op.startswith("call")]
    if not (repeats := [*_repeats(module, [nodes], _paths(nodes), 0)]):
        return 0
    bodies = [blocks[0].body() for blocks in repeats]
    with graph.inserting_before(nodes[0]):
        calls = graph.call_function(BlockCalls.maker(bodies))
    with graph.inserting_before(graph.output_node()):
        graph.call_method("finish", (calls,))
    replaced: dict[Node, Node] = {}
    position = {node: number for number, node in enumerate(nodes)}
    numbered = ((number, block) for number, blocks in enumerate(repeats) for block in blocks)
    for number, block in sorted(numbered, key=lambda pair: position[pair[1].nodes[0]]):
        with graph.inserting_before(block.nodes[0]):
            call = graph.call_method("run", (calls, number, *(replaced.get(x, x) for x in block.inputs)))
            for index, output in enumerate(block.outputs):
                replaced[output] = graph.call_function(operator.getitem, (call, index))
                output.replace_all_uses_with(replaced[output], propagate_meta=True)
        for node in reversed(block.nodes):
            graph.erase_node(node)
    return sum(map(len, repeats))


def _repeats(
    module: GraphModule, parents: list[list[Node]], paths: dict[Node, tuple[Any, ...]], depth: int
) -> Iterator[list[_Block]]:
    """Yields groups of equal blocks. It looks inside a module only if that does not repeat as a whole."""
    equal, others = defaultdict[Hashable, list[_Block]](list), list[list[Node]]()
    for nodes in parents:
        for call, members in groupby(nodes, key=lambda node: paths[node][depth : depth + 1]):
            if call and (block := _Block(module, [*members])).size() >= WORTH_OUTLINING_FROM:
                if block.can_be_one_op():
                    equal[block.signature()].append(block)
                else:
                    others.append(block.nodes)
    yield from (blocks for blocks in equal.values() if len(blocks) > 1)
    if others := others + [blocks[0].nodes for blocks in equal.values() if len(blocks) == 1]:
        yield from _repeats(module, others, paths, depth + 1)


def _paths(nodes: list[Node]) -> dict[Node, tuple[Any, ...]]:
    """Lists the calls that each node lies in, outermost first. A checkpoint counts as one."""
    paths: dict[Node, tuple[Any, ...]] = {}
    for node in nodes:
        source = node.args[0] if node.target is operator.getitem else None
        if isinstance(source, Node) and is_a_checkpoint(source):
            paths[node] = paths[source]
        else:
            paths[node] = (*module_calls_of(node), *[node] * is_a_checkpoint(node))
    return paths


def _spelled(module: GraphModule, nodes: Sequence[Node], numbers: dict[Node, int]) -> Hashable:
    """Constants go by their text, as in the code that FX generates."""

    def spell(node: Node) -> Hashable:
        sources: list[Hashable] = []

        def note(source: Node) -> Any:
            sources.append(attribute(source) if source.op == "get_attr" else numbers[source])
            return Node

        arguments = repr(map_arg((node.args, node.kwargs), note))
        target = None if node.op in ("placeholder", "get_attr") else node.target
        return node.op, target, arguments, *sources, _torch.source_line(node), repr(node.meta.get("custom"))

    def attribute(node: Node) -> Hashable:
        part = _attribute(module, node)
        # The policy of a selective checkpoint may decide otherwise each time.
        if not isinstance(part, GraphModule) or "_checkpoint_context_fn" in part.meta:
            return "object", id(part)
        return _spelled(part, [*part.graph.nodes], {each: n for n, each in enumerate(part.graph.nodes)})

    return tuple(map(spell, nodes))


def _attribute(module: GraphModule, node: Node) -> Any:
    return operator.attrgetter(str(node.target))(module)
