"""Decomposes losses so that they fuse, and keeps the checks on their labels and targets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Graph, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._compiler.ir.values import Checked, Complaint, apply, where
from agspeed_oss._compiler.lower.site import Site, lowers
from agspeed_oss._torch.aot.tracing import stock_decompositions
from agspeed_oss._torch.dynamo.fake_impls import register_fake_impl

from .checks import assert_between
from .registry import along_channels, decompose_as_torch_does, decomposes, define, replaces, widened

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # ATen's codes for how a loss is reduced
_COMPLAINT = Complaint(IndexError, "Target {} is out of bounds.")

decompose_as_torch_does("""
    mse_loss mse_loss_backward smooth_l1_loss_backward huber_loss huber_loss_backward
    binary_cross_entropy_backward binary_cross_entropy_with_logits
""")


def _as_torch_does(name: str, *args: Any) -> Any:
    return stock_decompositions([name])[getattr(aten, name).default](*args)


@decomposes(aten.binary_cross_entropy.default)
def binary_cross_entropy(input: Tensor, target: Tensor, *rest: Any) -> Any:
    """torch's decomposition drops ATen's checks, and would learn from a target of 255."""
    if input.dtype is not target.dtype:
        return NotImplemented  # ATen raises
    assert_between(input, 0, 1, "all elements of input should be between 0 and 1")
    assert_between(target, 0, 1, "all elements of target should be between 0 and 1")
    return _as_torch_does("binary_cross_entropy", input, target, *rest)


@decomposes(aten.smooth_l1_loss.default)
def smooth_l1_loss(input: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Any:
    if beta < 0:
        return NotImplemented  # ATen raises
    return _as_torch_does("smooth_l1_loss", input, target, reduction, beta)


# torch traces the margin losses with no check of their labels, and with shape [1] for an unbatched sample.


@replaces(F.multi_margin_loss, corrects_torch=True)
def multi_margin_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    assert_between(target, 0, _classes(input) - 1, "target out of range")
    loss = F.multi_margin_loss(input, target, *args, **kwargs)
    return loss if target.dim() else loss.view(())


@replaces(F.multilabel_margin_loss, corrects_torch=True)
def multilabel_margin_loss(input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    assert_between(target, -1, _classes(input) - 1, "argument #2 'target' is out of range")
    loss = F.multilabel_margin_loss(input, target, *args, **kwargs)
    return loss if input.dim() > 1 else loss.view(())


def _classes(scores: Tensor) -> int:
    return scores.shape[-1] if scores.dim() else 1


register_fake_impl(F.multi_margin_loss, lambda _, *args, **kw: multi_margin_loss(*args, **kw))
register_fake_impl(F.multilabel_margin_loss, lambda _, *args, **kw: multilabel_margin_loss(*args, **kw))


def _checked_labels(labels: Tensor, classes: int, ignored: int) -> Tensor:
    invalid = labels[(labels != ignored) & ((labels < 0) | (labels >= classes))]
    if invalid.numel():
        raise IndexError(_COMPLAINT.text.format(int(invalid[0])))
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
    """Splits the op, so that backward can recompute the result from the logits and two numbers per row."""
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
    worth = (
        counted.to(scores.dtype) if weight is None else torch.where(counted, weight[labels.clamp(min=0)], 0)
    )
    return along_channels(every_class, scores.dim()) == labels, worth


@decomposes(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if not _is_usual_loss(scores, labels):
        return NotImplemented
    chosen, counts_for = _label_weights(scores, labels, weight, ignored)
    picked = torch.where(chosen, widened(scores), 0).sum(1, keepdim=True)
    losses = -torch.where(labels.unsqueeze(1) != ignored, picked, 0) * counts_for
    if reduction == _NONE:
        return losses.squeeze(1).to(scores.dtype).contiguous(), scores.new_zeros(())  # callers may `view` it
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


def pick_before_normalising(joint: Graph) -> None:
    """The label's logit is picked in the softmax's first pass, and its log-probability follows from that."""
    for total in joint.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        choice: Any = total.args[0]
        is_pick = total.args[1:] == ([1], True) and choice.target is aten.where.self
        if not (is_pick and _is_one_hot(choice.args[0])):
            continue
        steps, node = [], choice.args[1]
        while node.target is aten._to_copy.default or (
            node.target is aten.sub.Tensor and _is_by_row(node.args[1])
        ):
            steps.append(node)
            node = node.args[0]
        while steps and steps[-1].target is not aten.sub.Tensor:  # the sum stays in the softmax's type
            node = steps.pop()
        if steps and node.meta["val"].dim() == choice.meta["val"].dim() and _feeds_only_counted_rows(total):
            picked = _torch.insert(total, aten.where.self, choice.args[0], node, choice.args[2])
            picked = _torch.insert(total, total.target, picked, *total.args[1:])
            for step in reversed(steps):
                picked = _torch.insert(total, step.target, picked, *step.args[1:], **step.kwargs)
            total.replace_all_uses_with(picked)


def _is_one_hot(mask: Any) -> bool:
    """Whether the mask is one that `_label_weights` made."""
    labels: Any = mask.args[1] if mask.target is aten.eq.Tensor else None
    is_column = getattr(labels, "target", None) is aten.unsqueeze.default
    return is_column and labels.args[0].target is checked_labels


def _feeds_only_counted_rows(picked: Node) -> bool:
    """A row whose label is ignored has nothing to pick, and the result for it changes."""
    return all(user.target is aten.where.self and user.args[1] is picked for user in picked.users)


def _is_by_row(operand: Any) -> bool:
    shape: Any = operand.meta["val"].shape if isinstance(operand, Node) else ()
    return len(shape) >= 2 and isinstance(shape[1], int) and shape[1] == 1
