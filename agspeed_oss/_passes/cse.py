"""Common subexpression elimination (CSE): merges the nodes of a graph that compute the same thing.

The partitioner has such a pass, but running it imports all of Inductor, which takes a second.
"""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch.fx import Graph, Node

from agspeed_oss import _torch

_PURE_NAMESPACES = ("aten", "prims", "agspeed_graph")
_RANDOM = torch.Tag.nondeterministic_seeded
_CHECKPOINT_TAGS = ("recompute", "ac_graph_id")


def eliminate_common_subexpressions(graph: Graph) -> None:
    # Two results must not come to share their memory.
    owners = {*map(_torch.memory_owner, graph.output_node().all_input_nodes)}
    returned = owners.union(node.all_input_nodes[0] for node in owners if node.target is operator.getitem)
    first: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if _is_pure(node) and _torch.memory_owner(node) not in returned:
            tags = tuple(node.meta.get(tag) for tag in _CHECKPOINT_TAGS)
            key = node.target, _spelled(node.args), _spelled(sorted(node.kwargs.items())), tags
            if first.setdefault(key, node) is not node:
                node.replace_all_uses_with(first[key])
                graph.erase_node(node)


def _is_pure(node: Node) -> bool:
    target: Any = node.target
    is_known = getattr(target, "namespace", None) in _PURE_NAMESPACES
    is_pure = is_known and _RANDOM not in target.tags and not node.is_impure()
    return node.op == "call_function" and (is_pure or target is operator.getitem)


def _spelled(argument: Any) -> Hashable:
    """Returns a key for an argument. Numbers go by their text, since 1 == 1.0 == True and 0.0 == -0.0."""
    if isinstance(argument, list | tuple):
        return tuple(map(_spelled, argument))
    return argument if isinstance(argument, Node | torch.Tensor) else repr(argument)
