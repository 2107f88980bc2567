"""Autotunes a GPU convolution's layout for MIOpen and grouped convolutions, where channels-last may lose."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Call, mapped
from agspeed_oss._compiler.lower.layout import channels_last, dense_strides, has_strides
from agspeed_oss._compiler.routine import Candidates, by_torch, in_python, register_candidates
from agspeed_oss._support.cache import Cache

aten = torch.ops.aten

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@register_candidates(aten.convolution.default, aten.convolution_backward.default, on="cuda")
def _both_layouts(call: Call, _cache: Cache) -> Candidates:
    image, groups = call.operands[0], call.args[-1 if call.target is aten.convolution.default else -2]
    is_channels_last = len(image.sizes) in _FORMATS and has_strides(image, channels_last(image.sizes))
    may_lose = groups != 1 or torch.version.hip
    if not (is_channels_last and may_lose) or has_strides(image, dense_strides(image.sizes)):
        return {}
    return {
        "channels last": by_torch(call),
        "channels first": in_python(call, partial(_channels_first, call.target)),
    }


def _channels_first(op: Any, *args: Any) -> Any:
    def back(result: Tensor | None) -> Tensor | None:
        is_image = result is not None and result.dim() in _FORMATS
        return result.contiguous(memory_format=_FORMATS[result.dim()]) if is_image else result  # type: ignore[union-attr]

    return mapped(back, op(*(arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args)))
