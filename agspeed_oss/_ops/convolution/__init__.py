"""Convolutions. They run in channels-last where the device prefers that, and their neighbours follow."""

from typing import Any

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.lower.layout import channels_last
from agspeed_oss._compiler.lower.library_calls import call, in_channels_last, leave_to_the_library
from agspeed_oss._compiler.lower.site import Declined, Site, lowers
from agspeed_oss._compiler.target import target_of

aten = torch.ops.aten

leave_to_the_library(aten.convolution, aten.convolution_backward)


def _channels_last_pays(image: View) -> bool:
    # oneDNN and tensor cores work in it, and transpose anything else. In one dimension, only our routines do.
    ranks = (3, 4, 5) if image.buffer.device.type == "cpu" else (4, 5)
    return len(image.sizes) in ranks and image.dtype in target_of(image.buffer.device).channels_last_dtypes


@lowers(aten.convolution.default)
def convolution(site: Site, image: View, weight: View, bias: View | None, *geometry: Any) -> Any:
    if _channels_last_pays(image):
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
    if not _channels_last_pays(image):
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
    layout = [
        in_channels_last(traced) if want else None for traced, want in zip(site.traced, wanted, strict=True)
    ]
    return (*call(site, [grad, image, weight, *geometry, wanted], {}, layout=layout)[:2], grad_bias)
