"""Splits a GPU step's host arithmetic off, so that the rest can be replayed as one CUDA graph.

Learning rates and step counts live on the host. A small graph does their arithmetic there, and hands the
device one vector of each type.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from agspeed_oss import _torch

aten = torch.ops.aten


@dataclass
class Scalars:
    """From the step's inputs, the graph gives the new values of those `written`, and then the vectors."""

    module: GraphModule
    written: list[int]


def split_off_scalars(module: GraphModule, device: torch.device) -> Scalars | None:
    """Makes the vectors further inputs of the step. Returns None if it needs a scalar on the host itself."""
    graph = module.graph
    inputs = graph.find_nodes(op="placeholder")
    scalars = scalars_on_the_host(graph)
    writes = [node for node in scalars if _torch.overwrites_an_input(node)]
    handed = defaultdict[torch.dtype, list[Node]](list)
    for node in scalars:
        if users := [user for user in node.users if user not in scalars]:
            if any(_device_of(user) != device or _torch.overwrites_an_input(user) for user in users):
                return None
            handed[node.meta["val"].dtype].append(node)

    host, copies = Graph(), dict[Node, Node]()
    for node in graph.nodes:
        if node.op == "placeholder" or (node in scalars and node not in writes):
            copies[node] = host.node_copy(node, copies.__getitem__)
    end = host.output(())
    end.meta["val"] = inputs[-1].meta["val"]
    vectors = []
    for nodes in handed.values():
        elements = [_torch.insert(end, aten.view.default, copies[node], [1]) for node in nodes]
        vectors.append(_torch.insert(end, aten.cat.default, elements))
    end.args = ([*(copies[node.all_input_nodes[-1]] for node in writes), *vectors],)
    split = Scalars(_torch.module_of(module, host), [inputs.index(node.args[0]) for node in writes])

    start = inputs[-1].next
    for vector, nodes in zip(vectors, handed.values(), strict=True):
        with graph.inserting_before(start):
            staged = graph.placeholder(f"staged_{vector.name}")
        with vector.meta["val"].fake_mode:
            staged.meta["val"] = torch.empty_like(vector.meta["val"], device=device)
        hand_out(staged, {node: number for number, node in enumerate(nodes)}, lambda u: u not in scalars)
    for node in reversed(scalars):
        if node.op != "placeholder":
            graph.erase_node(node)
    return split


def hand_out(vector: Node, positions: Mapping[Node, int], is_served: Callable[[Node], bool]) -> None:
    """Gives some users of each scalar its element of the vector instead.

    The elements are copied out together. Read in place, each would put its offset into its kernel, and every
    parameter's update would be another kernel to compile.
    """
    first = min(user for node in positions for user in node.users if is_served(user))
    elements = [_torch.insert(first, aten.select.int, vector, 0, position) for position in positions.values()]
    copies = _torch.insert(first, aten._foreach_copy.default, elements, elements)
    for number, node in enumerate(positions):
        node.replace_all_uses_with(_torch.insert(first, operator.getitem, copies, number), is_served)


def _device_of(node: Node) -> torch.device | None:
    return getattr(node.meta.get("val"), "device", None)


def scalars_on_the_host(graph: Graph) -> dict[Node, None]:
    numbers = graph.find_nodes(op="placeholder")[-1]
    found = {numbers: None}
    for node in graph.nodes:
        value = node.meta.get("val")
        is_scalar = isinstance(value, Tensor) and not value.dim() and value.device == _device_of(numbers)
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if is_scalar and not is_random and all(source in found for source in node.all_input_nodes):
            found[node] = None
    return found
