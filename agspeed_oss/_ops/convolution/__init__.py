"""Lowers convolutions, in channels-last where the device prefers that. Their neighbours follow."""

from collections.abc import Sequence
from typing import Any

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, provably_at_most
from agspeed_oss._compiler.lower.layout import channels_last
from agspeed_oss._compiler.lower.library_calls import call, in_channels_last, leave_to_the_library
from agspeed_oss._compiler.lower.site import Declined, Site, lowers
from agspeed_oss._compiler.target import target_of

aten = torch.ops.aten

leave_to_the_library(aten.convolution, aten.convolution_backward)


def _runs_in_channels_last(image: View, weight: View, output: Sequence[Size], *geometry: Any) -> bool:
    """oneDNN and tensor cores work in it, and transpose any other. In one dimension, only our routines do.

    In that layout, oneDNN can crash on a window that sees only padding, so such a call keeps eager's.
    """
    if image.dtype not in target_of(image.buffer.device).channels_last_dtypes:
        return False
    if image.buffer.device.type != "cpu":
        return len(image.sizes) in (4, 5)
    if not 3 <= len(image.sizes) == len(weight.sizes) <= 5:
        return False
    _, padding, dilation, transposed, *_ = geometry
    sizes = (output if transposed else image.sizes)[2:]
    settings = (each * (len(sizes) // len(each)) for each in (padding, dilation))
    return all(map(_every_window_sees_a_pixel, sizes, weight.sizes[2:], *settings))


def _every_window_sees_a_pixel(size: Size, taps: Size, padding: Size, dilation: Size) -> bool:
    """Whether that is certain along one dimension, where a window may lie beside the image or straddle it."""
    span = (taps - 1) * dilation
    if not provably_at_most(padding, span):
        return False
    # Whatever the size, one tap stays on the image if it starts at the first pixel and not past the middle.
    is_aligned = isinstance(padding, int) and isinstance(dilation, int) and padding % dilation == 0
    return provably_at_most(dilation, size) or (is_aligned and provably_at_most(2 * padding, span))


@lowers(aten.convolution.default)
def convolution(site: Site, image: View, weight: View, bias: View | None, *geometry: Any) -> Any:
    if _runs_in_channels_last(image, weight, site.traced.sizes, *geometry):
        image = site.restride(image, channels_last(image.sizes))
        weight = site.restride_for_good(weight, channels_last(weight.sizes))
        layout = in_channels_last(site.traced)
    else:
        image, weight, layout = site.as_in_eager(image), site.as_in_eager(weight), None
    if bias is None or target_of(image.buffer.device).is_host or len(image.sizes) != len(weight.sizes):
        return call(site, [image, weight, bias and site.restride(bias, (1,)), *geometry], {}, layout=layout)
    # On a GPU, ATen adds the bias in a pass of its own. As our kernel, that fuses with what follows.
    unbiased = call(site, [image, weight, None, *geometry], {}, layout=layout)
    nest = site.nest(unbiased)
    return site.store(nest, nest.load(unbiased) + nest.load(bias, [1]))


@lowers(aten.convolution_backward.default)
def convolution_backward(site: Site, grad: View, image: View, weight: View, *rest: Any) -> Any:
    if not _runs_in_channels_last(image, weight, grad.sizes, *rest[1:]):
        raise Declined("it keeps eager's layout")
    *geometry, (for_image, for_weight, for_bias) = rest
    grad, image, weight = (site.restride(view, channels_last(view.sizes)) for view in (grad, image, weight))
    grad_bias = None
    if for_bias:  # as a kernel, it shares a pass with whatever produces `grad`
        nest = site.nest(grad)
        total = nest.sum(nest.load(grad), nest.others([1]))
        grad_bias = site.store(nest, total, site.traced[2], [1])
    if not (for_image or for_weight):
        return None, None, grad_bias
    wanted = [for_image, for_weight, False]
    layout = [in_channels_last(t) if want else None for t, want in zip(site.traced, wanted, strict=True)]
    return (*call(site, [grad, image, weight, *geometry, wanted], {}, layout=layout)[:2], grad_bias)
