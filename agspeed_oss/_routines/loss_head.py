"""The loss head, a few rows at a time. Rows whose label is ignored are never multiplied."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _ops
from .._memory import empty
from .borrowed import converted

FEWEST_ROWS = 256  # each chunk passes over the whole weight and its gradient, which the products must hide
BLOCK_ELEMENTS = 1 << 20  # of the weight's gradient, which are added up while they are in a cache

Multiply = Callable[..., Tensor]


def loss_head(
    multiply: Multiply,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int,
    mean: bool,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    counted = (_ops.checked_labels(labels, len(weight), ignored) >= 0).nonzero().flatten()
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    sums = [
        empty(shape, torch.float32).zero_() if want else None
        for shape, want in zip(shapes, wanted, strict=True)
    ]
    for_hidden, for_weight, for_bias = sums
    losses = torch.zeros(len(labels), dtype=torch.float32, device=labels.device)
    chunks = len(counted) // max(FEWEST_ROWS, hidden.shape[1])
    for rows in counted.tensor_split(max(chunks, 1)) if len(counted) else ():
        inputs = hidden[rows]
        losses[rows], errors = _losses_and_errors(multiply(inputs, weight.t(), bias), labels[rows])
        if for_bias is not None:
            for_bias += errors.sum(0)
        errors = converted(errors, hidden.dtype)
        if for_hidden is not None:
            for_hidden[rows] = multiply(errors, weight).float()
        if for_weight is not None:
            classes = max(BLOCK_ELEMENTS // weight.shape[1], FEWEST_ROWS)
            for block, share in zip(for_weight.split(classes), errors.t().split(classes), strict=True):
                block += multiply(share, inputs)
        del errors  # before the next chunk takes its memory
    loss = losses.sum() / len(counted) if mean else losses.sum()
    gradients = (None if each is None else converted(each, hidden.dtype) for each in sums)
    return [loss, loss.new_tensor(_ops.loss_divisor(len(counted), mean)), *gradients]


def _losses_and_errors(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and that loss's gradient, which overwrites the logits if they are in fp32."""
    scores, chosen = (
        converted(logits, torch.float32),
        (torch.arange(len(labels), device=labels.device), labels),
    )
    losses = -torch.log_softmax(scores, 1, out=scores)[chosen]
    scores.exp_()[chosen] -= 1
    return losses, scores
