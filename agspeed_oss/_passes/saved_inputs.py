"""Finds the inputs that eager's backward reads. The user may overwrite any other before backward.

The partitioner would save such an input and recompute from it. No version counter shows a write through
NumPy or `.data`, so forward must save a copy.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from agspeed_oss import _torch
from agspeed_oss._ops.attention.op import attention_backward

aten = torch.ops.aten


@dataclass(frozen=True)
class SavedInputs:
    """The tensors that eager saves for backward, by the names of their nodes."""

    # Eager saves that input or output, or a view of it, and it is no input that forward writes to.
    memory: frozenset[str] = frozenset()
    objects: frozenset[str] = frozenset()  # it saves the tensor itself, and so follows `x.data = other`

    @staticmethod
    def of(joint: Graph, written: list[Node]) -> SavedInputs:
        """Call this before equal nodes are merged, which would mix forward's with backward's."""
        read = {
            source for node in filter(_reads_as_eager_does, joint.nodes) for source in node.all_input_nodes
        }
        inputs = set(joint.find_nodes(op="placeholder")).difference(written)
        outputs = map(_torch.memory_owner, joint.output_node().all_input_nodes)
        memory = inputs.union(outputs).difference(written).intersection(map(_torch.memory_owner, read))
        return SavedInputs(*(frozenset(node.name for node in nodes) for nodes in (memory, inputs & read)))

    def volatile_in(self, forward: Graph) -> set[str]:
        return {node.name for node in forward.find_nodes(op="placeholder")} - self.memory


def _reads_as_eager_does(node: Node) -> bool:
    """A checkpoint reads its block's inputs again. Our attention saves operands that ATen's does not."""
    policy = node.meta.get("recompute")
    is_recomputed = policy in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)
    return (_torch.is_in_backward(node) or is_recomputed) and node.target is not attention_backward


def save_frozen_statistics(joint: Graph) -> None:
    """Saves what an eval-mode BatchNorm makes of its running statistics, which may move before backward."""
    for backward in joint.find_nodes(op="call_function", target=aten.native_batch_norm_backward.default):
        for statistic in backward.args[3:5]:
            for reader in statistic.users if isinstance(statistic, Node) else ():
                if not _torch.is_in_backward(reader) and reader.op != "output":
                    reader.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)
