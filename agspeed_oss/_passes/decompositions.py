"""Decompositions, applied while AOTAutograd traces.

Tracing is the slow part of start-up, so most composite ops stay whole and are lowered directly. An op is
decomposed here if the partitioner should see inside it, or if it is rare and torch already knows how.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .. import _ops, _torch
from .eager_layouts import with_eager_layouts

aten = torch.ops.aten

_FROM_TORCH = """
    elu elu_backward celu glu_backward glu hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward softplus softplus_backward
    log_sigmoid_backward threshold _prelu_kernel _prelu_kernel_backward lerp nan_to_num isinf xlogy
    logsumexp mse_loss mse_loss_backward smooth_l1_loss smooth_l1_loss_backward huber_loss
    huber_loss_backward binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    linalg_vector_norm native_dropout_backward _fused_rms_norm_backward cudnn_batch_norm_backward
    miopen_batch_norm_backward cudnn_batch_norm repeat log_sigmoid_forward logit
    logit_backward
"""

_OURS: dict[Any, Callable[..., Any]] = {}
_NONE, _MEAN = 0, 1  # ATen's codes for how a loss is reduced
SHORT_GROUP = 32  # channels


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    return with_eager_layouts(_torch.stock_decompositions(_FROM_TORCH.split()) | _OURS)


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _along_channels(vector: Tensor, rank: int) -> Tensor:
    return vector.view(-1, *[1] * (rank - 2))


def _affine(normed: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        normed = normed * _along_channels(weight, normed.dim())
    return normed if bias is None else normed + _along_channels(bias, normed.dim())


@_decomposes(aten.native_dropout.default)
def dropout(x: Tensor, probability: float, train: bool | None) -> Any:
    if train is False or not 0 < probability < 1:
        return NotImplemented
    kept = _ops.seeded_mask(x, _ops.fresh_seed(x), probability)
    return x * kept * (1 / (1 - probability)), kept


@_decomposes(aten._log_softmax.default)
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    """In pieces, so that backward can recompute the result from the logits and two numbers per row."""
    if x.numel() == 0:
        return NotImplemented
    wide = _widened(x)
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
    labels = _ops.checked_labels(labels, classes, ignored).unsqueeze(1)
    every_class = torch.arange(classes, dtype=torch.int32, device=scores.device)
    counted = labels >= 0
    counts_for = (
        counted.to(scores.dtype) if weight is None else torch.where(counted, weight[labels.clamp(min=0)], 0)
    )
    return _along_channels(every_class, scores.dim()) == labels, counts_for


@_decomposes(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(scores: Tensor, labels: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    if not _is_usual_loss(scores, labels):
        return NotImplemented
    chosen, counts_for = _label_weights(scores, labels, weight, ignored)
    losses = -torch.where(chosen, _widened(scores), 0).sum(1, keepdim=True) * counts_for
    if reduction == _NONE:
        return losses.squeeze(1).to(scores.dtype), scores.new_zeros(())
    total, count = losses.sum(), _widened(counts_for).sum()
    return (total / count if reduction == _MEAN else total).to(scores.dtype), count.to(scores.dtype)


@_decomposes(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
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


@_decomposes(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """In pieces, so that backward can recompute the activation's input instead of saving it."""
    if x.numel() == 0:
        return NotImplemented
    wide = _widened(x)
    if training:
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            running_mean = _blend(running_mean, mean, momentum)
            running_var = _blend(running_var, variance * count / (count - 1), momentum)
    else:
        assert running_mean is not None and running_var is not None
        variance, mean = _widened(running_var), _widened(running_mean)
    rstd = (variance + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight
    output = _affine(wide - _along_channels(mean, x.dim()), scale, bias).to(x.dtype)
    # Copies, since in evaluation these would otherwise be the op's own inputs.
    saved = (mean, rstd) if training else (mean.clone(), rstd)
    return output, *saved, running_mean, running_var


def _blend(running: Tensor, latest: Tensor, momentum: float) -> Tensor:
    return (latest * momentum).add(running, alpha=1 - momentum).to(running.dtype)


@_decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    return _first_three(batch_norm(x, weight, bias, None, None, *rest))


@_decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_evaluation(*args: Any) -> Any:
    *tensors, momentum, eps = args
    return _first_three(batch_norm(*tensors, False, momentum, eps))


def _first_three(results: Any) -> Any:
    return results if results is NotImplemented else results[:3]


@_decomposes(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    """With fp32 weights, a CPU keeps a 16-bit input's statistics in fp32. Tracing alone would round them."""
    if not x.is_cpu or weight is None or weight.dtype is not torch.float32 or x.element_size() != 2:
        return NotImplemented
    output, *statistics = aten.native_layer_norm.default(x.float(), shape, weight, bias, eps)
    return output.to(x.dtype), *statistics


@_decomposes(aten.native_group_norm.default)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Any:
    if x.numel() == 0:
        return NotImplemented
    wide = _widened(x)
    if _has_short_groups(x, groups):
        variances, means = (
            each.view(batch, groups, -1) for each in torch.var_mean(wide, _pixels(x), correction=0)
        )
        between, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
        rstd = (variances.mean(2, keepdim=True) + between + eps).rsqrt()
        scale = _affine(_for_each_channel(rstd, x), weight, None)
        output = _affine((wide - _for_each_channel(mean, x)) * scale, None, bias).to(x.dtype)
    else:
        grouped = wide.reshape(batch, groups, channels // groups, pixels)
        variance, mean = torch.var_mean(grouped, [2, 3], correction=0, keepdim=True)
        rstd = (variance + eps).rsqrt()
        output = _affine(((grouped - mean) * rstd).reshape(x.shape), weight, bias).to(x.dtype)
    output = output.contiguous(
        memory_format=_torch.memory_format_of(x) if x.is_cpu else torch.contiguous_format
    )
    return output, mean.view(batch, groups), rstd.view(batch, groups)


@_decomposes(aten.native_group_norm_backward.default)
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    rstd: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    pixels: int,
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    if x.numel() == 0 or not _has_short_groups(x, groups):
        return NotImplemented

    def mean_of_group(sums: Tensor) -> Tensor:
        weighted = _affine(sums, weight, None).view(batch, groups, -1)
        return _for_each_channel(weighted.mean(2) / pixels, x)

    wide, rstd = _widened(grad), _for_each_channel(_widened(rstd), x)
    centred = _widened(x) - _for_each_channel(_widened(mean), x)
    total, moment = (each.sum(_pixels(x), keepdim=True) for each in (wide, wide * centred))
    shift, slope = mean_of_group(total) * rstd, mean_of_group(moment) * (rstd * rstd * rstd)
    for_input = (wide * _affine(rstd, weight, None) - shift - centred * slope).to(x.dtype)
    dtype = x.dtype if weight is None else weight.dtype
    gradients = for_input, *(each.sum(0).view(channels).to(dtype) for each in (moment * rstd, total))
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


def _has_short_groups(x: Tensor, groups: int) -> bool:
    """In channels-last, where an image may end up, they fill no vector. So channels are reduced first."""
    return x.dim() > 3 and 1 < x.shape[1] // groups < SHORT_GROUP


def _pixels(x: Tensor) -> list[int]:
    return list(range(2, x.dim()))


def _for_each_channel(by_group: Tensor, x: Tensor) -> Tensor:
    batch, groups = by_group.shape[:2]
    repeated = by_group.reshape(batch, groups, 1).expand(batch, groups, x.shape[1] // groups)
    return repeated.reshape(*x.shape[:2], *[1] * (x.dim() - 2))


@_decomposes(aten._fused_rms_norm.default)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    wide = _widened(x)
    mean_square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    rstd = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * rstd if weight is None else wide * rstd * weight).to(x.dtype), rstd
