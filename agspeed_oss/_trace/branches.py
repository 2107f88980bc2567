"""Groups a backward graph's saved tensors and gradients by which of forward's outputs lead to them.

In eager, a pass from one head neither visits another head's weights nor frees its saved tensors. A graph can
do the same if each such group has a node of its own in autograd's graph.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._ops.rng import is_rng_op

Sources = frozenset[int]  # some of the gradients that backward is given, by their order


@dataclass(frozen=True)
class Branch:
    """A branch is the ops of backward that exactly these gradients reach."""

    sources: Sources
    saved: tuple[int, ...]  # the positions of what those ops read, among backward's inputs
    inputs: tuple[int, ...]  # those of forward whose gradients they finish
    further: tuple[int, ...]  # the branches that they lead to


@dataclass(frozen=True)
class Branches:
    branches: list[Branch]  # each comes after those that it leads to
    first: list[tuple[int, ...]]  # for each gradient, the branches that it reaches first


def branches_of(backward: GraphModule) -> Branches | None:
    """Returns None if one node does as well, as for a loss and its logits, or if an op must always run."""
    graph = backward.graph
    placeholders = graph.find_nodes(op="placeholder")
    gradients = list(filter(_torch.is_gradient, placeholders))
    if len(gradients) < 2 or _torch.has_opaque_ops(backward) or any(map(is_rng_op, graph.nodes)):
        return None
    sources = {node: frozenset([number]) for number, node in enumerate(gradients)}
    saved_behind = {node: {position} for position, node in enumerate(placeholders) if _is_data(node)}
    saved, further, inputs = (defaultdict[Sources, set[Any]](set) for _ in range(3))
    for node in filter(_is_data, graph.nodes):
        if node.op not in ("placeholder", "output"):
            earlier = {sources[operand] for operand in node.all_input_nodes if operand in sources}
            fixed = (operand for operand in node.all_input_nodes if operand not in sources)
            read = set[int]().union(*(saved_behind.get(operand, ()) for operand in fixed))
            if not earlier:
                saved_behind[node] = read
                continue
            sources[node] = here = frozenset[int]().union(*earlier)
            saved[here] |= read
            for fewer in earlier - {here}:
                further[fewer].add(here)
    outputs: Any = graph.output_node().args[0]
    for position, gradient in enumerate(outputs):
        if gradient is not None:
            if gradient not in sources:
                return None
            inputs[sources[gradient]].add(position)
    everything = frozenset(range(len(gradients)))
    if set(inputs) == {everything} and saved[everything]:
        return None

    branches, nearest = list[Branch](), dict[Sources, set[int]]()
    for here in sorted(dict.fromkeys(sources.values()), key=len, reverse=True):
        nearest[here] = set[int]().union(*(nearest[more] for more in further[here]))
        if saved[here] or inputs[here]:
            parts = (tuple(sorted(part)) for part in (saved[here], inputs[here], nearest[here]))
            branches.append(Branch(here, *parts))
            nearest[here] = {len(branches) - 1}
    return Branches(branches, [tuple(sorted(nearest[sources[gradient]])) for gradient in gradients])


def _is_data(node: Node) -> bool:
    """Lowering gets a size from the program's symbols, and not from the tensor that it was read off."""
    return not isinstance(node.meta.get("val"), torch.SymInt)
