"""Runs a graph's forward and backward straight from its autograd node, where that has nothing else to do.

AOTAutograd's own node serves aliases, subclasses and side effects, and examines every saved tensor in every
call. We leave on the node what it would, so its backward can still take any pass that is unusual.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._torch.compat.engine import is_batched
from agspeed_oss._torch.compat.state import autocast_disabled, is_plain_tensor
from agspeed_oss._torch.patches import Patch

from .tracing import Boxed, TracedInputs

_METADATA = "torch._functorch._aot_autograd.schemas:ViewAndMutationMeta"
_SAVED_VALUES = Patch(
    "bare nodes",
    loss="each call takes 0.1 ms longer or more",
    needs=(
        f"{_METADATA}.tensors_saved_for_backwards_slice",
        f"{_METADATA}.symints_saved_for_backwards_slice",
        f"{_METADATA}.num_tensors_saved_with_no_vc_check",
        f"{_METADATA}.num_opaque_objects_saved_for_bw",
    ),
)


class BareNode:
    """Its methods take the place of the node's. The two graphs must have no opaque op."""

    def __init__(self, traced: TracedInputs, forward: Boxed, backward: Boxed) -> None:
        meta, self._forward, self._backward = traced.metadata, forward, backward
        self._outputs, self._unsafe_views = len(meta.output_info), meta.unsafe_view_out_indices
        self._tensors = meta.tensors_saved_for_backwards_slice
        self._sizes = meta.symints_saved_for_backwards_slice
        self._differentiable = [n for n, info in enumerate(meta.output_info) if info.requires_grad]
        self._constant = [n for n, info in enumerate(meta.output_info) if not info.requires_grad]
        self._is_deterministic = meta.deterministic

    @staticmethod
    def can_replace(traced: TracedInputs, gradients: int) -> bool:
        """`gradients` is how many of them the backward graph takes."""
        meta = traced.metadata
        return (
            not _SAVED_VALUES.obstacle
            and traced.returns_only_new_tensors
            and gradients == sum(info.requires_grad for info in meta.output_info)
            and not (meta.num_tensors_saved_with_no_vc_check or meta.num_opaque_objects_saved_for_bw)
        )

    def forward(self, node: Any, *inputs: Any) -> tuple[Any, ...]:
        with autocast_disabled():
            values = self._forward(list(inputs))
        node.save_for_backward(*values[self._tensors])
        node.symints, node._tensors_no_vc_check, node.opaque_objects = values[self._sizes], (), ()
        outputs = list(values[: self._outputs])
        for n in self._unsafe_views:
            outputs[n] = torch.ops.aten._unsafe_view.default(outputs[n], outputs[n].shape)
        node.mark_non_differentiable(*(outputs[n] for n in self._constant if isinstance(outputs[n], Tensor)))
        return tuple(outputs)

    def can_differentiate(self, gradients: Sequence[Tensor | None]) -> bool:
        """Torch unwraps other kinds of gradient, and refuses a pass that has since become deterministic."""
        is_plain = all(each is None or (is_plain_tensor(each) and not is_batched(each)) for each in gradients)
        return is_plain and (self._is_deterministic or not torch.are_deterministic_algorithms_enabled())

    def backward(self, node: Any, gradients: list[Tensor | None]) -> Sequence[Tensor | None]:
        """It empties `gradients` and the node, so that each tensor is freed after its last use."""
        inputs = [*node.symints, *node.saved_tensors, *map(gradients.__getitem__, self._differentiable)]
        gradients.clear()
        node.maybe_clear_saved_tensors()
        with autocast_disabled():
            return self._backward(inputs)
