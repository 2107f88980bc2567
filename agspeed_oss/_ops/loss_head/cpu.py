"""Computes the loss head on a CPU, a few rows at a time. Rows whose label is ignored are skipped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Call
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.routine import Candidates, Routine, filling, register_candidates
from agspeed_oss._ops.gemm import cpu as gemm
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.memory import converted, empty

from ..losses import checked_labels
from . import op

FEWEST_ROWS = 256  # each chunk passes over the whole weight and its gradient, which the GEMMs must hide
BLOCK_ELEMENTS = 1 << 20  # of the weight's gradient, which are added up while they are in a cache

Multiply = Callable[..., Tensor]


@register_candidates(op.loss_head, on="cpu")
def _loss_head_candidates(call: Call, cache: Cache) -> Candidates:
    if not routines.is_worth_autotuning(call):
        return {}
    hidden, weight = call.args[:2]
    name, multiply = "blas", partial(gemm.blas)
    if routines.must_widen(hidden.dtype):
        name += " in fp32"
        multiply = partial(routines.in_fp32, multiply, TORCH_DTYPES[hidden.dtype], [True])
    found: Candidates = {name: filling(call, partial(loss_head, multiply))}
    if routines.is_worth_compiling(routines.elements(hidden) * hint(weight.sizes[0])):
        found |= routines.compiled(gemm.sources_for(hidden.dtype), call, cache, _with_our_gemm)
    return found


def _with_our_gemm(binary: routines.Binary, call: Call) -> Routine:
    return filling(call, partial(loss_head, partial(gemm.multiply, binary)))


def loss_head(
    multiply: Multiply,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ignored: int,
    mean: bool,
    _wanted: Sequence[bool],
    out: Sequence[Any],
) -> None:
    counted = (checked_labels(labels, len(weight), ignored) >= 0).nonzero().flatten()
    loss, divisor, *gradients = out
    sums = [None if each is None else _zeros_to_sum_in(each) for each in gradients]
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
    loss.copy_(losses.sum() / len(counted) if mean else losses.sum())
    divisor.fill_(op.loss_divisor(len(counted), mean))
    for gradient, total in zip(gradients, sums, strict=True):
        if gradient is not total:
            gradient.copy_(total)


def _zeros_to_sum_in(gradient: Tensor) -> Tensor:
    return (gradient if gradient.dtype is torch.float32 else empty(gradient.shape, torch.float32)).zero_()


def _losses_and_errors(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss, and that loss's gradient, which overwrites the logits if they are in fp32."""
    scores = converted(logits, torch.float32)
    chosen = torch.arange(len(labels), device=labels.device), labels
    losses = -torch.log_softmax(scores, 1, out=scores)[chosen]
    scores.exp_()[chosen] -= 1
    return losses, scores
