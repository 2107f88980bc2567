"""Decomposes normalisation layers while they are traced."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from agspeed_oss import _torch
from agspeed_oss._torch.aot.tracing import expose_miopens_writes

from .. import registry
from ..registry import along_channels, decomposes, is_narrow_on_a_cpu, replaces, widened

aten = torch.ops.aten

SHORT_GROUP = 32  # channels

registry.decompose_as_torch_does("""
    cudnn_batch_norm cudnn_batch_norm_backward miopen_batch_norm_backward _fused_rms_norm_backward
""")


def expose_hidden_writes(module: fx.GraphModule) -> None:
    if torch.version.hip or any("miopen" in str(node.target) for node in module.graph.nodes):
        expose_miopens_writes()


def _affine(normed: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    if weight is not None:
        normed = normed * along_channels(weight, normed.dim())
    return normed if bias is None else normed + along_channels(bias, normed.dim())


@decomposes(aten._native_batch_norm_legit_functional.default)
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
    """Splits the op, so that backward can recompute the activation's input instead of saving it."""
    if x.numel() == 0:
        return NotImplemented
    wide = widened(x)
    if training:
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        if running_mean is not None and running_var is not None:
            count = x.numel() // x.shape[1]
            running_mean = _blend(running_mean, mean, momentum)
            running_var = _blend(running_var, variance * count / (count - 1), momentum)
    else:
        assert running_mean is not None and running_var is not None
        # The mean is a copy, which backward can save and which is not the op's own input.
        variance, mean = widened(running_var), widened(running_mean).clone()
    rstd = (variance + eps).rsqrt()
    scale = rstd if weight is None else rstd * weight
    output = _affine(wide - along_channels(mean, x.dim()), scale, bias).to(x.dtype)
    return output, mean, rstd, running_mean, running_var


@decomposes(aten.native_batch_norm_backward.default)
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Any, running_mean: Any, running_var: Any, *rest: Any
) -> Any:
    """In training it does not read the running statistics, so they need not be saved."""
    _mean, _rstd, training, *_ = rest
    if not training or (running_mean is None and running_var is None):
        return NotImplemented
    return aten.native_batch_norm_backward.default(grad, x, weight, None, None, *rest)


def _blend(running: Tensor, latest: Tensor, momentum: float) -> Tensor:
    return (latest * momentum).add(running, alpha=1 - momentum).to(running.dtype)


@decomposes(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    return _first_three(batch_norm(x, weight, bias, None, None, *rest))


@decomposes(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_evaluation(
    x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *rest: float
) -> Any:
    return _first_three(batch_norm(x, weight, bias, mean, variance, False, *rest))


def _first_three(results: Any) -> Any:
    return results if results is NotImplemented else results[:3]


@decomposes(aten.native_layer_norm.default)
def layer_norm(
    x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Any:
    """With fp32 weights, a CPU keeps a 16-bit input's statistics in fp32. Tracing alone would round them."""
    if not x.is_cpu or weight is None or weight.dtype is not torch.float32 or x.element_size() != 2:
        return NotImplemented
    output, *statistics = aten.native_layer_norm.default(x.float(), shape, weight, bias, eps)
    return output.to(x.dtype), *statistics


@decomposes(aten.native_group_norm.default)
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
    wide = widened(x)
    if _has_short_groups(x, groups):
        moments = torch.var_mean(wide, _pixels(x), correction=0)
        variances, means = (each.view(batch, groups, -1) for each in moments)
        between, mean = torch.var_mean(means, 2, correction=0, keepdim=True)
        rstd = (variances.mean(2, keepdim=True) + between + eps).rsqrt()
        scale = _affine(_for_each_channel(rstd, x), weight, None)
        output = _affine((wide - _for_each_channel(mean, x)) * scale, None, bias).to(x.dtype)
    else:
        grouped = wide.reshape(batch, groups, channels // groups, pixels)
        variance, mean = torch.var_mean(grouped, [2, 3], correction=0, keepdim=True)
        rstd = (variance + eps).rsqrt()
        output = _affine(((grouped - mean) * rstd).reshape(x.shape), weight, bias).to(x.dtype)
    layout = _torch.memory_format_of(x) if x.is_cpu else torch.contiguous_format
    return output.contiguous(memory_format=layout), mean.view(batch, groups), rstd.view(batch, groups)


@decomposes(aten.native_group_norm_backward.default)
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

    wide, rstd = widened(grad), _for_each_channel(widened(rstd), x)
    centred = widened(x) - _for_each_channel(widened(mean), x)
    total, moment = (each.sum(_pixels(x), keepdim=True) for each in (wide, wide * centred))
    shift, slope = mean_of_group(total) * rstd, mean_of_group(moment) * (rstd * rstd * rstd)
    for_input = (wide * _affine(rstd, weight, None) - shift - centred * slope).to(x.dtype)
    dtype = x.dtype if weight is None else weight.dtype
    gradients = for_input, *(each.sum(0).view(channels).to(dtype) for each in (moment * rstd, total))
    return tuple(gradient if want else None for gradient, want in zip(gradients, wanted, strict=True))


def _has_short_groups(x: Tensor, groups: int) -> bool:
    """Short groups fill no vector in channels-last, where an image may end up, so channels reduce first."""
    return x.dim() > 3 and 1 < x.shape[1] // groups < SHORT_GROUP


def _pixels(x: Tensor) -> list[int]:
    return list(range(2, x.dim()))


def _for_each_channel(by_group: Tensor, x: Tensor) -> Tensor:
    batch, groups = by_group.shape[:2]
    repeated = by_group.reshape(batch, groups, 1).expand(batch, groups, x.shape[1] // groups)
    return repeated.reshape(*x.shape[:2], *[1] * (x.dim() - 2))


@decomposes(aten._fused_rms_norm.default)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Any:
    wide = widened(x)
    mean_square = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    rstd = (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * rstd if weight is None else wide * rstd * weight).to(x.dtype), rstd


@replaces(F.instance_norm, where=is_narrow_on_a_cpu)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Computes it as a group norm, since ATen's would take an image out of channels-last."""
    if running_mean is not None or running_var is not None or not use_input_stats or not input.numel():
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return torch.group_norm(input, input.shape[1], weight, bias, eps).contiguous()
