"""Swaps out, before autograd, the ops that on a CPU would save or move far more than they need to.

ATen's attention with dropout builds and saves every score. Its max pooling saves eight bytes for each result,
and cannot fuse with the activation before it. Its instance norm and its traced upsampling would take an image
out of channels-last.
"""

from __future__ import annotations

import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from .. import _ops, _torch

MOST_POOLED_TAPS = 9  # each is unrolled


def swap_in_cpu_ops(module: fx.GraphModule) -> None:
    """Rewrites a Dynamo graph in place, checkpointed blocks included."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule) and sum(map(_swap, part.graph.nodes)):
            part.recompile()


def _swap(node: fx.Node) -> bool:
    if node.op != "call_function" or node.target not in _REPLACEMENTS:
        return False
    examples = [source.meta.get("example_value") for source in node.all_input_nodes]
    tensors: list[Any] = [example for example in examples if example is None or isinstance(example, Tensor)]
    if not all(map(_torch.is_plain_example, tensors)):
        return False
    if node.target not in _RESIZERS and not all(t.is_cpu and t.dtype is not torch.float64 for t in tensors):
        return False
    node.target = _REPLACEMENTS[node.target]
    return True


# AOTAutograd traces through these. Each takes torch's arguments, and leaves to torch what it does not cover.


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    autocast = torch.is_autocast_enabled("cpu")  # which knows nothing of our op
    dtype = torch.get_autocast_dtype("cpu") if autocast else query.dtype
    is_covered = (
        isinstance(dropout_p, float)
        and 0 < dropout_p < 1
        and isinstance(scale, int | float | None)
        and all(tensor.dim() == 4 and tensor.numel() for tensor in (query, key, value))
        and (query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3])
        and query.shape[1] % key.shape[1] == 0
        # Without autocast, a mask keeps its fp32 precision beside 16-bit queries.
        and (
            attn_mask is None
            or (not attn_mask.requires_grad and (autocast or attn_mask.dtype in (torch.bool, dtype)))
        )
    )
    if not is_covered:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=dtype).masked_fill(~attn_mask, -math.inf)
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    mask = None if attn_mask is None else attn_mask.to(dtype)
    seed = _ops.fresh_seed(query.detach())
    return _ops.attention(query, key, value, mask, seed, dropout_p, bool(is_causal), scale).contiguous()


def _calling_ours(function: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A copy of a function in torch.nn.functional that Dynamo does not look into."""
    names = {**vars(F), replacement.__name__: replacement}
    copy = names[function.__name__] = types.FunctionType(
        function.__code__, names, argdefs=function.__defaults__
    )
    copy.__module__, copy.__kwdefaults__ = __name__, function.__kwdefaults__
    return copy


multi_head_attention_forward = _calling_ours(F.multi_head_attention_forward, scaled_dot_product_attention)


def _max_pool(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    def for_each_dimension(setting: Any) -> list[Any]:
        listed = list(setting) if isinstance(setting, Sequence) else [setting]
        return listed * rank if len(listed) == 1 else listed

    window, steps, pads, spreads = map(
        for_each_dimension, (kernel_size, stride or kernel_size, padding, dilation)
    )
    is_covered = (
        (input.dim(), input.requires_grad, ceil_mode, return_indices) == (rank + 2, True, False, False)
        and all(type(number) is int for number in (*input.shape[2:], *window, *steps, *pads, *spreads))
        and set(spreads) == {1}
        and input.numel()
        and math.prod(window) <= MOST_POOLED_TAPS
        and _ops.tap_radix(window, steps) ** rank <= torch.iinfo(torch.int8).max
    )
    if not is_covered:
        pool: Any = F.max_pool2d if rank == 2 else F.max_pool3d
        return pool(
            input, kernel_size, stride, padding, dilation, ceil_mode=ceil_mode, return_indices=return_indices
        )
    is_widened = rank == 3 and torch.is_autocast_enabled("cpu")  # autocast runs max_pool3d in fp32
    return _ops.max_pool(input.float() if is_widened else input, window, steps, pads)[0]


def max_pool2d(*args: Any, **kwargs: Any) -> Any:
    return _max_pool(2, *args, **kwargs)


def max_pool3d(*args: Any, **kwargs: Any) -> Any:
    return _max_pool(3, *args, **kwargs)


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
    if running_mean is not None or running_var is not None or not use_input_stats or not input.numel():
        return F.instance_norm(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return torch.group_norm(input, input.shape[1], weight, bias, eps).contiguous()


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
    sizes, factors = (
        list(each) if isinstance(each, Sequence) else [each] * rank for each in (size, scale_factor)
    )
    is_covered = (
        (mode, rank) in _ops.RESAMPLERS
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
    return _ops.resample(input, sizes, mode, bool(align_corners), scales)


def _with_pixels_repeated(input: Tensor, factors: Sequence[float]) -> Tensor:
    pixels = input.movedim(1, -1)
    repeated, enlarged = [input.shape[0]], [input.shape[0]]
    for dim, (extent, factor) in enumerate(zip(input.shape[2:], factors, strict=True)):
        pixels = pixels.unsqueeze(2 * dim + 2)
        repeated += [extent, int(factor)]
        enlarged.append(extent * int(factor))
    pixels = pixels.expand(*repeated, -1).reshape(*enlarged, input.shape[1])
    return pixels.movedim(-1, 1).clone(memory_format=_torch.memory_format_of(input))


upsample, upsample_nearest, upsample_bilinear = (
    _calling_ours(function, interpolate) for function in (F.upsample, F.upsample_nearest, F.upsample_bilinear)
)

# On every device and in every type, since torch's traced version picks other pixels than ATen.
_RESIZERS: dict[Any, Callable[..., Any]] = {
    F.interpolate: interpolate,
    F.upsample: upsample,
    F.upsample_nearest: upsample_nearest,
    F.upsample_bilinear: upsample_bilinear,
}
_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    F.scaled_dot_product_attention: scaled_dot_product_attention,
    F.multi_head_attention_forward: multi_head_attention_forward,
    F.max_pool2d: max_pool2d,
    F.max_pool3d: max_pool3d,
    F.instance_norm: instance_norm,
    **_RESIZERS,
}
