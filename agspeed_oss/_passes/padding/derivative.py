"""Finds whether a Dynamo graph's backward is the derivative of its forward.

Only then does a row that reaches no result get a gradient of zero. The joint graph cannot tell, since a write
that autograd has not seen looks there like any other op.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch.fx import Graph, GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._torch.compat.graphs import (
    calls_a_stock_function,
    example_of,
    is_a_checkpoint,
    is_never_written,
)

_DETACHING = ("detach", "detach.default", "detach_", "_get_data_attr")


def has_its_true_derivative(module: GraphModule) -> bool:
    inputs = map(example_of, module.graph.find_nodes(op="placeholder"))
    has_a_subclass = any(torch.is_tensor(x) and not _torch.is_fake(x) for x in inputs)
    return (
        not has_a_subclass
        and all(map(_is_torchs_own, _torch.nodes_in(module)))
        and not _hides_a_write(module)
    )


def _is_torchs_own(node: Node) -> bool:
    if node.op != "call_function" or is_a_checkpoint(node):
        return node.op != "call_module" and _name_of(node) != "register_hook"
    return calls_a_stock_function(node)  # any other may hold a custom function or a hook, unseen by Dynamo


def _hides_a_write(module: GraphModule) -> bool:
    """As `x.data.masked_fill_(mask, 0)` does, whose gradient passes through to the masked elements."""
    tracked = {x.untyped_storage() for x in _tensors_of(_torch.nodes_in(module)) if x.requires_grad}
    untracked = (node for part in _torch.graphs_in(module) for node in _out_of_autograds_sight(part.graph))
    return not all(is_never_written(x) for x in _tensors_of(untracked) if x.untyped_storage() in tracked)


def _out_of_autograds_sight(graph: Graph) -> Iterator[Node]:
    is_recording = True
    for node in graph.nodes:
        if _name_of(node) == "_set_grad_enabled":
            is_recording = bool(node.args[0])
        elif not is_recording or _name_of(node) in _DETACHING:
            yield from (node, *node.all_input_nodes)


def _tensors_of(nodes: Iterable[Node]) -> Iterator[torch.Tensor]:
    return (x for node in nodes for x in leaves(example_of(node)) if _torch.is_plain_example(x))


def _name_of(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))
