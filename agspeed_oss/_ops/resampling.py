"""Keeps interpolation one op, which is lowered to kernels or left to ATen.

Traced as it is, it becomes a gather and a scatter for each tap, leaves channels-last, and picks other pixels.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import hint, provably_at_most
from agspeed_oss._compiler.lower.library_calls import follow_channels_last, leave_to_the_library
from agspeed_oss._compiler.lower.site import Declined, Site, lowers
from agspeed_oss._compiler.target import target_of

from .indexing import interpolation
from .registry import define, differentiate, replace_within, replaces

Sizes = Sequence[int]

WIDE_PIXEL = 32  # from so many adjacent channels, ATen's one pass on a CPU beats our one for each dimension

# ATen's op for each of `F.interpolate`'s modes, by the number of dimensions that it resamples.
RESAMPLERS = {
    **{("nearest", rank): f"upsample_nearest{rank}d" for rank in (1, 2, 3)},
    **{("nearest-exact", rank): f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)},
    ("linear", 1): "upsample_linear1d",
    ("bilinear", 2): "upsample_bilinear2d",
    ("bicubic", 2): "upsample_bicubic2d",
    ("trilinear", 3): "upsample_trilinear3d",
}


def _run(suffix: str, tensor: Tensor, shapes: list[Sizes], mode: str, aligned: bool, scales: Any) -> Tensor:
    routine = getattr(torch.ops.aten, RESAMPLERS[mode, tensor.dim() - 2] + suffix).default
    corners = [] if mode.startswith("nearest") else [aligned]
    return routine(tensor, *shapes, *corners, *(scales or ()))


def _like(tensor: Tensor, pixels: Sizes, *_: Any) -> Tensor:
    shape, layout = (*tensor.shape[:2], *pixels), _torch.memory_format_of(tensor)
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=layout)


_SETTINGS = "SymInt[] pixels, str mode, bool aligned, float[]? scales"
resample = define(
    f"resample(Tensor image, {_SETTINGS}) -> Tensor",
    lambda image, pixels, *rest: _run("", image, [pixels], *rest),
    _like,
)
resample_backward = define(
    f"resample_backward(Tensor grad, {_SETTINGS}) -> Tensor",
    lambda grad, pixels, *rest: _run("_backward", grad, [grad.shape[2:], [*grad.shape[:2], *pixels]], *rest),
    _like,
)


def _keep_settings(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.settings = inputs[0].shape[2:], *inputs[2:]


differentiate(resample, lambda ctx, g: (resample_backward(g, *ctx.settings), *[None] * 4), _keep_settings)
differentiate(resample_backward, lambda ctx, g: (resample(g, *ctx.settings), *[None] * 4), _keep_settings)
leave_to_the_library(resample, resample_backward)


@replaces(F.interpolate, corrects_torch=True)
def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    rank = input.dim() - 2
    sizes, factors = (list(x) if isinstance(x, Sequence) else [x] * rank for x in (size, scale_factor))
    is_covered = (
        (mode, rank) in RESAMPLERS
        and input.numel()
        and not antialias
        and not any(isinstance(each, Tensor) for each in (*sizes, *factors))
        # There eager takes the gathers too, since ATen's backward adds in any order.
        and (input.is_cpu or "nearest" in mode or not torch.are_deterministic_algorithms_enabled())
    )
    if not is_covered:
        return F.interpolate(
            input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
        )
    if input.is_cuda and torch.is_autocast_enabled("cuda") and input.dtype in (torch.float16, torch.bfloat16):
        input = input.float()
    if mode == "nearest" and all(factor in (1, 2, 4, 8) for factor in factors):
        return _with_pixels_repeated(input, factors)  # with other factors, torch's rounding decides which
    if size is None:
        sizes = [
            extent * int(factor) if factor % 1 == 0 else torch.sym_int(extent * factor)
            for extent, factor in zip(input.shape[2:], factors, strict=True)
        ]
    scales = [*map(float, factors)] if size is None and not recompute_scale_factor else None
    return resample(input, sizes, mode, bool(align_corners), scales)


def _with_pixels_repeated(input: Tensor, factors: Sequence[float]) -> Tensor:
    pixels = input.movedim(1, -1)
    repeated, enlarged = [input.shape[0]], [input.shape[0]]
    for dim, (extent, factor) in enumerate(zip(input.shape[2:], factors, strict=True)):
        pixels = pixels.unsqueeze(2 * dim + 2)
        repeated += [extent, int(factor)]
        enlarged.append(extent * int(factor))
    pixels = pixels.expand(*repeated, -1).reshape(*enlarged, input.shape[1])
    return pixels.movedim(-1, 1).clone(memory_format=_torch.memory_format_of(input))


replace_within([F.upsample, F.upsample_nearest, F.upsample_bilinear], F.interpolate)


@lowers(resample, resample_backward)
def _lower(site: Site, image: View, pixels: Any, mode: str, aligned: bool, scales: Any) -> Any:
    if mode == "nearest" and any(scale % 1 for scale in scales or ()):
        raise Declined("ATen picks other pixels in each layout")
    is_forward = site.node.target is resample
    before, after = (image.sizes, site.traced.sizes) if is_forward else (site.traced.sizes, image.sizes)
    stretches = [
        interpolation.Stretch(dim, before[dim], after[dim], mode == "bicubic", aligned, factor)
        for dim, factor in enumerate(scales or [None] * len(pixels), start=2)
    ]
    # If a factor leaves a size as it is, some of ATen's routines copy and some interpolate.
    grown = (stretch for stretch in stretches if 1 < (stretch.factor or 1) < 2)
    is_unclear = not all(provably_at_most(stretch.before + 1, stretch.after) for stretch in grown)
    stretches = [stretch for stretch in stretches if stretch.before != stretch.after]
    if not (stretches or is_unclear):
        nest = site.nest()
        return site.store(nest, nest.load(image))
    is_host = target_of(site.traced.device).is_host
    is_wide = is_host and image.strides[1] == 1 and hint(image.sizes[1]) >= WIDE_PIXEL
    if "nearest" in mode or is_unclear or is_wide or not image.dtype.is_float:
        return follow_channels_last(site, image, pixels, mode, aligned, scales)
    return (interpolation.interpolated if is_forward else interpolation.gradient)(site, image, stretches)
