"""Common subexpression elimination (CSE): merges the nodes of a graph that compute the same thing.

The partitioner has such a pass, but running it imports all of Inductor, which takes a second.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from agspeed_oss import _torch

_PURE_NAMESPACES = ("aten", "prims", "agspeed_graph")
_RANDOM = torch.Tag.nondeterministic_seeded
CHECKPOINT_TAGS = ("recompute", "ac_graph_id")


def eliminate_common_subexpressions(graph: Graph) -> None:
    # Two results must not come to share their memory.
    owners = {*map(_torch.memory_owner, graph.output_node().all_input_nodes)}
    returned = owners.union(node.all_input_nodes[0] for node in owners if node.target is operator.getitem)
    first: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if is_pure(node) and _torch.memory_owner(node) not in returned:
            tags = tuple(node.meta.get(tag) for tag in CHECKPOINT_TAGS)
            key = computation_of(node), tags
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
                graph.erase_node(node)


def is_pure(node: Node) -> bool:
    target: Any = node.target
    is_known = getattr(target, "namespace", None) in _PURE_NAMESPACES
    is_pure_op = is_known and _RANDOM not in target.tags and not node.is_impure()
    return node.op == "call_function" and (is_pure_op or target is operator.getitem)


def computation_of(node: Node, stand_in: Callable[[Node], Any] | None = None) -> Hashable:
    """Returns a key that pure nodes share if they compute the same. `stand_in` replaces each operand."""
    args, kwargs = map_arg((node.args, node.kwargs), stand_in) if stand_in else (node.args, node.kwargs)
    return node.target, _spelled(args), _spelled(sorted(kwargs.items()))


def _spelled(argument: Any) -> Hashable:
    """Returns a key for an argument. Numbers go by their text, since 1 == 1.0 == True and 0.0 == -0.0."""
    if isinstance(argument, list | tuple):
        return tuple(map(_spelled, argument))
    return argument if isinstance(argument, Node | torch.Tensor) else repr(argument)
