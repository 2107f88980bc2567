"""Judges from Dynamo's graph, before any time is spent on it, whether it is worth compiling.

A fragment lies between graph breaks. A detector has a dozen that resize images and match boxes.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._support.routes import Reason
from agspeed_oss._torch.compat.graphs import hooked_examples

COMPILATIONS = 2  # of one frame: for its first sizes, and then for any
REPAID_WITHIN = 2000  # calls
# In seconds. They are rough, since the fragments of real models lie far to either side.
START_UP, START_UP_PER_OP = 0.5, 0.01
GAIN_PER_OP, GAIN_PER_BYTE = 2e-6, 1e-10
PASSES_WITH_BACKWARD = 3


def hooks_a_result(module: GraphModule) -> bool:
    results = {id(node.meta.get("example_value")) for node in module.graph.output_node().all_input_nodes}
    return not results.isdisjoint(map(id, hooked_examples(module)))


def refusal(module: GraphModule) -> Reason | None:
    """A fragment with weights gets the benefit of the doubt, unless it is a lone layer or keeps changing."""
    if (fragment := module.meta.get("fragment")) is None:
        return None
    is_late = fragment.earlier_graphs >= COMPILATIONS
    if _has_weights(module):
        return Reason.TOO_SMALL if (is_late or fragment.is_a_layer) and not _repays(module) else None
    # Torch traces anew for a size of 0 or 1, so for each choice of the images that have a single box.
    reason = Reason.TOO_SMALL if not _repays(module) else Reason.KEEPS_CHANGING if is_late else None
    fragment.is_given_up = reason is not None
    return reason


def _has_weights(module: GraphModule) -> bool:
    inputs = (tensor for node in module.graph.find_nodes(op="placeholder") for tensor in _tensors(node))
    return any(isinstance(tensor, torch.nn.Parameter) for tensor in inputs)


def _repays(module: GraphModule) -> bool:
    ops = [node for node in _torch.nodes_in(module) if node.op.startswith("call") and _tensors(node)]
    return REPAID_WITHIN * sum(map(_gain, ops)) >= START_UP + START_UP_PER_OP * len(ops)


def _gain(node: Node) -> float:
    """Fusing an op away saves a call, and a pass over its largest tensor."""
    results = _tensors(node)
    operands = [tensor for source in node.all_input_nodes for tensor in _tensors(source)]
    is_a_view = all(any(_is_a_view_of(operand, tensor) for operand in operands) for tensor in results)
    touched = [] if is_a_view else [t for t in (*results, *operands) if not isinstance(t, torch.nn.Parameter)]
    seconds = GAIN_PER_OP + GAIN_PER_BYTE * max(map(_bytes, touched), default=0)
    return seconds * (PASSES_WITH_BACKWARD if any(tensor.requires_grad for tensor in results) else 1)


def _is_a_view_of(operand: torch.Tensor, result: torch.Tensor) -> bool:
    """The examples of a stored capture share their memory, but know no base."""
    are_dense = operand.layout is result.layout is torch.strided
    return are_dense and result is not operand and result.untyped_storage() is operand.untyped_storage()


def _tensors(node: Node) -> list[Any]:
    return [leaf for leaf in leaves(node.meta.get("example_value")) if isinstance(leaf, torch.Tensor)]


def _bytes(tensor: torch.Tensor) -> int:
    return math.prod(map(_torch.example_size_of, tensor.shape)) * tensor.itemsize
