"""Finds whether the user's own parts of backward, custom functions and hooks, are linear in their gradients.

Torch's derivatives are. Only then does a gradient that is absent give nothing, and only then may a gradient
be taken in parts.
"""

from __future__ import annotations

import re

import torch
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._torch.dynamo.eager_graphs import users_backwards

# Ops go by their bare names, which are the same for a function, a method and an operator.
_SUMS = {"add", "sub", "iadd", "isub"}
_JOINS = {"cat", "stack"}
_PRODUCTS = {"mul", "imul", "matmul", "mm", "bmm", "einsum"}
_LINEAR_IN_THE_FIRST = {
    *("neg", "div", "truediv", "itruediv", "sum", "mean", "getitem", "chunk", "split", "unbind", "flip"),
    *("view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "expand", "expand_as", "narrow"),
    *("t", "transpose", "permute", "contiguous", "clone", "detach", "to", "type_as", "float", "double"),
    *("half", "bfloat16"),
}
_DRAWS = re.compile("rand|bernoulli|dropout|normal|uniform|multinomial|poisson|exponential|cauchy|geometric")


def may_bend_gradients(module: GraphModule) -> bool:
    """Whether one of a Dynamo graph's custom functions or hooks may not be linear, as one that clips is not.

    One that calls a custom op, a collective or a Triton kernel is taken to be a true derivative.
    """
    bodies = users_backwards(module)
    return not all(_is_linear(body, gradients) or _torch.has_opaque_ops(body) for body, gradients in bodies)


def takes_zeros(module: GraphModule) -> bool:
    """Whether backward needs zeros for an output that got no gradient, as a custom function may."""
    bodies = users_backwards(module)
    return any(gradients > 1 or not _is_linear(body, gradients) for body, gradients in bodies)


def _is_linear(body: GraphModule, gradients: int) -> bool:
    linear = set(body.graph.find_nodes(op="placeholder")[:gradients])
    for node in body.graph.nodes:
        is_a_size = isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size)
        if _DRAWS.search(_name(node)):  # each part of a gradient would get numbers of its own
            return False
        if node.op != "output" and not is_a_size and not linear.isdisjoint(node.all_input_nodes):
            if not _keeps_linear(node, linear):
                return False
            linear.add(node)
    return linear.issuperset(body.graph.output_node().all_input_nodes)


def _keeps_linear(node: Node, linear: set[Node]) -> bool:
    name, operands = _name(node), list[object]()
    torch.fx.node.map_aggregate((node.args, node.kwargs), operands.append)
    count = sum(isinstance(operand, Node) and operand in linear for operand in operands)
    if _is_a_tensor(node) and not node.meta["example_value"].is_floating_point():
        return False
    if name in _SUMS:
        return count == 2
    if name in _JOINS:
        return all(source in linear for source in node.all_input_nodes if _is_a_tensor(source))
    is_first = name in _LINEAR_IN_THE_FIRST and operands[0] in linear and "rounding_mode" not in node.kwargs
    return count == 1 and (is_first or name in _PRODUCTS)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).strip("_") if node.op.startswith("call") else ""


def _is_a_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), torch.Tensor)
