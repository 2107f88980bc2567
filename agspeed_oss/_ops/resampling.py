"""Interpolation as ATen's own routines. Traced as it is, it becomes a gather and a scatter for each tap."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .library import LIBRARY, define

Sizes = Sequence[int]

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
    return torch.empty(
        (*tensor.shape[:2], *pixels),
        dtype=tensor.dtype,
        device=tensor.device,
        memory_format=_torch.memory_format_of(tensor),
    )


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


torch.library.register_autograd(
    resample,
    lambda ctx, grad: (resample_backward(grad, *ctx.settings), *[None] * 4),
    setup_context=_keep_settings,
    lib=LIBRARY,
)
