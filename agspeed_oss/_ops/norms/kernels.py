"""Lowers normalisation layers and their gradients to kernels.

The forward passes of BatchNorm and GroupNorm are decomposed earlier, where the partitioner can choose to
recompute their outputs. Gradients that nobody wants are lowered too, and die before fusion.
"""

from collections.abc import Sequence
from typing import Any

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, exact_quotient
from agspeed_oss._compiler.ir.values import Value, lift
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.lower.site import Declined, Site, lowers

from ..pointwise import rsqrt
from ..reductions import moments

aten = torch.ops.aten


def _load(nest: Nest, view: View | None, like: Value, dims: Sequence[int] | None = None) -> Value:
    """An operand in the type of `like`. A missing weight is 1."""
    return nest.load(view, dims).to(like.dtype) if view else lift(1, like.dtype)


def _trailing(view: View, shape: Sequence[Size]) -> list[int]:
    return list(range(len(view.sizes) - len(shape), len(view.sizes)))


def _input_gradient(nest: Nest, grad: Value, centred: Value, rstd: Value, dims: Sequence[int]) -> Value:
    """Differentiates `centred * rstd`, where the mean and rstd were taken over `dims`."""
    slope = nest.once(nest.mean(grad * centred, dims) * rstd * rstd)
    return (grad - nest.mean(grad, dims) - centred * slope) * rstd


def _gradients(site: Site, nest: Nest, wanted: Sequence[bool], along: Sequence[int], *values: Value) -> Any:
    """Store the gradients of the input, and of a weight and a bias that lie `along` some dimensions."""
    return [
        site.store(nest, value, traced, dims) if want and traced else None
        for want, traced, value, dims in zip(wanted, site.traced, values, (None, along, along), strict=True)
    ]


@lowers(aten.native_layer_norm)
def layer_norm(
    site: Site, view: View, shape: list[Size], weight: View | None, bias: View | None, eps: float
) -> Any:
    nest, dims = site.nest(view), _trailing(view, shape)
    x = nest.load(view)
    mean, variance = moments(nest, x, dims)
    rstd = nest.once(rsqrt(variance + eps))
    scaled = (x - mean) * rstd * _load(nest, weight, x)
    output, saved_mean, saved_rstd = site.traced
    return (
        site.store(nest, scaled + _load(nest, bias, x) if bias else scaled, output),
        site.store(nest, mean, saved_mean, nest.others(dims)),
        site.store(nest, rstd, saved_rstd, nest.others(dims)),
    )


@lowers(aten.native_layer_norm_backward)
def layer_norm_backward(
    site: Site,
    grad: View,
    view: View,
    shape: list[Size],
    mean: View,
    rstd: View,
    weight: View | None,
    _bias: View | None,
    wanted: list[bool],
) -> Any:
    nest, dims = site.nest(view), _trailing(view, shape)
    x = nest.load(view)
    g, centred, r = _load(nest, grad, x), x - _load(nest, mean, x), _load(nest, rstd, x)
    for_input, rows = _input_gradient(nest, g * _load(nest, weight, x), centred, r, dims), nest.others(dims)
    return _gradients(site, nest, wanted, dims, for_input, nest.sum(g * centred * r, rows), nest.sum(g, rows))


@lowers(aten.native_batch_norm_backward)
def batch_norm_backward(
    site: Site,
    grad: View,
    view: View,
    weight: View | None,
    running_mean: View | None,
    running_var: View | None,
    saved_mean: View | None,
    saved_rstd: View | None,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> Any:
    nest, channel = site.nest(view), [1]
    x = nest.load(view)
    g = _load(nest, grad, x)
    if training:
        mean, r = _load(nest, saved_mean, x, channel), _load(nest, saved_rstd, x, channel)
    else:
        mean = _load(nest, running_mean, x, channel)
        r = nest.once(rsqrt(_load(nest, running_var, x, channel) + eps))

    # The sums for the input are those for the weight and bias, so take them once.
    others, centred = nest.others(channel), x - mean
    total, moment = nest.sum(g, others), nest.sum(g * centred, others)
    count = nest.count(others)
    through = g - nest.once(total / count) - centred * nest.once(moment / count * r * r) if training else g
    for_input = through * nest.once(r * _load(nest, weight, x, channel))
    return _gradients(site, nest, wanted, channel, for_input, moment * r, total)


@lowers(aten.native_group_norm_backward)
def group_norm_backward(
    site: Site,
    grad: View,
    view: View,
    mean: View,
    rstd: View,
    weight: View | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    wanted: list[bool],
) -> Any:
    per_group = exact_quotient(channels, groups)
    if per_group is None:
        raise Declined("the number of channels is symbolic")
    view, grad = (site.reshape(v, (batch, groups, per_group, pixels)) for v in (view, grad))
    weight = weight and site.reshape(weight, (groups, per_group))
    nest, channel = site.nest(view), [1, 2]
    x = nest.load(view)
    g, centred, r = _load(nest, grad, x), x - _load(nest, mean, x, [0, 1]), _load(nest, rstd, x, [0, 1])
    for_input, rest = _input_gradient(nest, g * _load(nest, weight, x, channel), centred, r, [2, 3]), [0, 3]
    for_weight, for_bias = nest.sum(g * centred * r, rest), nest.sum(g, rest)
    return _gradients(site, nest, wanted, channel, for_input, for_weight, for_bias)
