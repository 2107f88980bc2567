"""Keeps each RNG op in the pass and the order in which eager runs it, even if its result is unused."""

from __future__ import annotations

from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from agspeed_oss import _torch
from agspeed_oss._ops.rng import RANDOM, is_rng_op
from agspeed_oss._support.errors import CompileError


def pin_rng_ops(joint: Graph) -> None:
    """The partitioner may otherwise draw a mask again in backward, or draw backward's in forward."""
    for node in filter(is_rng_op, joint.nodes):
        if _torch.is_in_backward(node):
            node.meta["partitioner_tag"] = "must_be_in_backward"
        else:
            node.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def order_rng_ops(joint: Graph, forward: Graph, backward: Graph) -> None:
    """Drops the copies of RNG ops that the partitioner leaves in backward, and checks the others' order."""
    in_backward = [node.name for node in joint.nodes if is_rng_op(node) and _torch.is_in_backward(node)]
    in_forward = [node for node in joint.nodes if is_rng_op(node) and not _torch.is_in_backward(node)]

    def must_stay(node: Node) -> bool:
        is_random = RANDOM in getattr(node.target, "tags", ()) or _torch.is_rng_wrapper(node.target)
        return node.name in in_backward if is_random else node.is_impure()

    backward.eliminate_dead_code(must_stay)
    drawn = [[node.name for node in half.nodes if is_rng_op(node)] for half in (forward, backward)]
    if len(drawn[0]) != len(in_forward) or drawn[1] != in_backward:
        raise CompileError("its random numbers would be drawn in another order than eager's")
