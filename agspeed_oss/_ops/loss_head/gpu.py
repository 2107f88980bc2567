"""The loss head on a GPU, a chunk of rows at a time. It is traced, so each chunk's softmax is one kernel.

Unlike a CPU's, it multiplies the rows whose label is ignored too: counting them would wait for the host.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agspeed_oss import _torch

from ..losses import checked_labels

CHUNK_BYTES = 128 << 20  # of logits
MOST_CHUNKS = 8  # each passes over the weight and its gradient
CLASS_UNIT = 64  # with other widths, rows are not aligned for wide loads or for tensor cores


class ChunkedLossHead(torch.autograd.Function):
    """Forward finds the gradients while it has the logits, and backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        ignored: int,
        mean: bool,
    ) -> Tensor:
        with _torch.autocast_disabled():
            labels = checked_labels(labels, len(weight), ignored)
            losses, *gradients = _losses_and_gradients(hidden, weight, bias, labels, ctx.needs_input_grad)
            count = (labels >= 0).sum() if mean else losses.new_ones(())
            ctx.dtype = hidden.dtype
            ctx.save_for_backward(count.clamp(min=1), *gradients)
            return losses.sum() / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        count, *gradients = ctx.saved_tensors
        scaled = (None if g is None else (g.float() * (grad / count)).to(ctx.dtype) for g in gradients)
        return *scaled, None, None, None


def _losses_and_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, wanted: Any
) -> Any:
    rows, classes = hidden.shape[0], len(weight)
    extra = -classes % CLASS_UNIT
    weight, bias = F.pad(weight, (0, 0, 0, extra)), None if bias is None else F.pad(bias, (0, extra))
    every_class = torch.arange(classes + extra, dtype=torch.int32, device=hidden.device)
    size = _torch.example_size_of(rows) * classes * hidden.itemsize
    chunks = min(-(-size // CHUNK_BYTES), MOST_CHUNKS, _torch.example_size_of(rows) // 2) or 1
    height = rows // chunks

    losses, for_hidden, for_weight, for_bias = [], [], None, None
    for chunk in range(chunks):
        length = height if chunk < chunks - 1 else rows - chunk * height
        inputs, label = (tensor.narrow(0, chunk * height, length) for tensor in (hidden, labels[:, None]))
        scores = torch.where(every_class < classes, F.linear(inputs, weight, bias).float(), -torch.inf)
        chosen, largest = every_class == label, scores.amax(1, keepdim=True)
        logarithm = (scores - largest).exp().sum(1, keepdim=True).log()
        picked = torch.where(chosen, scores, 0).sum(1, keepdim=True)
        losses.append(torch.where(label >= 0, logarithm - (picked - largest), 0).sum())
        errors = (scores - largest - logarithm).exp() - chosen.float()
        errors = torch.where(label >= 0, errors, 0).to(hidden.dtype)
        if wanted[0]:
            for_hidden.append(errors @ weight)
        if wanted[1]:
            for_weight = errors.t() @ inputs if for_weight is None else for_weight.addmm(errors.t(), inputs)
        if wanted[2]:
            for_bias = errors.sum(0, dtype=torch.float32) + (0 if for_bias is None else for_bias)
    unpadded = (None if each is None else each[:classes] for each in (for_weight, for_bias))
    return torch.stack(losses), torch.cat(for_hidden) if for_hidden else None, *unpadded
