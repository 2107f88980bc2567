"""Specialises a backward graph for outputs that did not reach the loss.

AOTAutograd would hand it dense zeros for them. That costs a vocabulary-sized tensor in every language
model, and gives an unused head a zero gradient (and so weight decay) where eager gives None.
"""

import copy
from collections.abc import Collection

import torch
from torch.fx import GraphModule, Node

from agspeed_oss import _torch

aten = torch.ops.aten


def without_gradients(backward: GraphModule, absent_inputs: Collection[int]) -> GraphModule:
    """Backward is linear in the incoming gradients, so what depends only on absent ones is absent."""
    graph = copy.deepcopy(backward.graph)
    inputs = graph.find_nodes(op="placeholder")
    absent = {inputs[position] for position in absent_inputs}
    present = {node for node in inputs if is_gradient(node)} - absent

    for node in list(graph.nodes):
        missing = [source for source in node.all_input_nodes if source in absent]
        if node.op == "output":
            node.args = torch.fx.node.map_arg(node.args, lambda result: None if result in absent else result)
        elif not present.isdisjoint(node.all_input_nodes):
            present.add(node)
            for source in missing:
                _drop(source, node)
        elif missing and not isinstance(node.meta.get("val"), torch.SymInt):
            absent.add(node)
        elif missing:
            _drop(missing[0], node)

    for position in absent_inputs:
        inputs[position].meta["val"] = None
    module = _torch.module_of(backward, graph)
    module.graph.eliminate_dead_code()
    return module


def is_gradient(placeholder: Node) -> bool:
    """The gradient of a tensor subclass brings its other parts along, such as a DTensor's mesh."""
    return placeholder.name.startswith("tangents") and isinstance(placeholder.meta["val"], torch.Tensor)


def _drop(source: Node, user: Node) -> None:
    if user.target is aten.add.Tensor and not user.kwargs:
        (other,) = (node for node in user.all_input_nodes if node is not source)
        result, operand = user.meta["val"], other.meta["val"]
        if result.dtype == operand.dtype and list(map(str, result.shape)) == list(map(str, operand.shape)):
            user.target, user.args = aten.clone.default, (other,)
            return
    example = source.meta["val"]
    with user.graph.inserting_before(user):
        sizes = [_size_node(user, size) for size in example.shape]
        zeros = user.graph.call_function(
            aten.zeros.default, (sizes,), {"dtype": example.dtype, "device": example.device}
        )
    zeros.meta["val"] = example
    user.replace_input_with(source, zeros)


def _size_node(user: Node, size: int | torch.SymInt) -> int | Node:
    """Lowering reads a symbolic size from a node's metadata alone, so the node need not compute it."""
    if isinstance(size, int):
        return size
    node = user.graph.call_function(int)
    node.meta["val"] = size
    return node
