"""Losses, and the bounds check on class labels."""

from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._compiler.ir.values import Checked, apply, where
from agspeed_oss._compiler.lower.site import Site, lowers

from .registry import along_channels, decompose_as_torch_does, decomposes, define, widened

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # ATen's codes for how a loss is reduced
_COMPLAINT = "Target {} is out of bounds."

decompose_as_torch_does("""
    mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss huber_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
""")


def _checked_labels(labels: Tensor, classes: int, ignored: int) -> Tensor:
    invalid = labels[(labels != ignored) & ((labels < 0) | (labels >= classes))]
    if invalid.numel():
        raise IndexError(_COMPLAINT.format(int(invalid[0])))
    return labels.to(torch.int32).masked_fill(labels == ignored, -1)


# The labels in 32 bits, with -1 for the ignored ones. One that is out of range raises, as it does in eager.
checked_labels = define(
    "checked_labels(Tensor labels, SymInt classes, SymInt ignored) -> Tensor",
    _checked_labels,
    lambda labels, *_: torch.empty_like(labels, dtype=torch.int32),
)


@lowers(checked_labels)
def _lower_check(site: Site, labels: View, classes: Size, ignored: Size) -> View:
    nest = site.nest()
    label = nest.load(labels).to(DType.I64)
    is_ignored = apply("eq", label, ignored)
    label = Checked(DType.I64, label, is_ignored | ((label >= 0) & (label < classes)), _COMPLAINT)
    return site.store(nest, where(is_ignored, -1, label))


@decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """In pieces, so that backward can recompute the result from the logits and two numbers per row."""
    if x.numel() == 0:
        return NotImplemented
    wide = widened(x)
    shifted = wide - wide.amax(dim, keepdim=True)
    result = (shifted - shifted.exp().sum(dim, keepdim=True).log()).contiguous()  # callers may `view` it
    return result if half_to_float else result.to(x.dtype)


def _is_usual_loss(scores: Tensor, labels: Tensor) -> bool:
    """Anything else is left to ATen, which raises where our formulas would broadcast or convert."""
    return (
        scores.dim() >= 2
        and scores.numel() > 0
        and labels.dtype is torch.int64
        and labels.shape == (scores.shape[0], *scores.shape[2:])
    )


def _label_weights(
    scores: Tensor, labels: Tensor, weight: Tensor | None, ignored: int
) -> tuple[Tensor, Tensor]:
    """A one-hot mask over the scores, and what each label counts for.

    Picking by comparison, not by address, lets the loss share a pass with the softmax before it.
    """
    classes = scores.shape[1]
    labels = checked_labels(labels, classes, ignored).unsqueeze(1)
    every_class = torch.arange(classes, dtype=torch.int32, device=scores.device)
    counted = labels >= 0
    counts_for = (
        counted.to(scores.dtype) if weight is None else torch.where(counted, weight[labels.clamp(min=0)], 0)
    )
    return along_channels(every_class, scores.dim()) == labels, counts_for


@decomposes(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if not _is_usual_loss(scores, labels):
        return NotImplemented
    chosen, counts_for = _label_weights(scores, labels, weight, ignored)
    losses = -torch.where(chosen, widened(scores), 0).sum(1, keepdim=True) * counts_for
    if reduction == _NONE:
        return losses.squeeze(1).to(scores.dtype), scores.new_zeros(())
    total, count = losses.sum(), widened(counts_for).sum()
    return (total / count if reduction == _MEAN else total).to(scores.dtype), count.to(scores.dtype)


@decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    grad: Tensor,
    scores: Tensor,
    labels: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    count: Tensor,
) -> Any:
    if not _is_usual_loss(scores, labels):
        return NotImplemented
    chosen, counts_for = _label_weights(scores, labels, weight, ignored)
    grad = grad.unsqueeze(1) if reduction == _NONE else grad / count if reduction == _MEAN else grad
    return torch.where(chosen, -grad * counts_for, 0)
