"""Library calls: the ops that we leave to ATen, and the layouts that they get."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from .. import _ops, _torch
from .._ir.dtypes import DType
from .._ir.program import Buffer, Call, Variable, View, leaves, mapped
from .._memory import allocator
from .layout import TORCH_DTYPES, Sizes, Traced, channels_last, dense_strides, has_strides, memory_order
from .site import NO_KERNEL, Declined, Site, lowers

aten = torch.ops.aten

# The ops that belong in a library. A call to any other is reported as a fallback.
_BY_DESIGN = {
    *(f"aten.{name}" for name in ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot")),
    *(f"aten.{name}" for name in ("convolution", "convolution_backward")),
    *(f"aten.{name}" for name in ("embedding", "embedding_dense_backward", "index", "index_put")),
    *(f"aten.{name}" for name in ("index_select", "index_add", "gather", "scatter_add")),
    *(
        f"aten._scaled_dot_product_{kind}{direction}"
        for kind in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
        for direction in ("", "_backward")
    ),
    *(f"agspeed_graph.{name}" for name in ("attention", "attention_backward", "loss_head")),
    *(f"agspeed_graph.{name}" for name in ("resample", "resample_backward")),
}


def call(site: Site, args: Any, kwargs: Any, *, declined: str | None = None, layout: Any = None) -> Any:
    """Call the node's own op. `layout` describes the results where they differ from what was traced."""
    target: Any = site.node.target
    is_known = site.origin.op.startswith(("aten.", "prims.", "agspeed_graph."))
    has_effects = not is_known or torch.Tag.nondeterministic_seeded in target.tags
    makes_tensors = any(isinstance(leaf, Traced | torch.Tensor) for leaf in leaves(site.traced))
    reason = declined if makes_tensors and site.origin.op not in _BY_DESIGN else None
    results = mapped(_variable, site.traced if layout is None else layout)
    if _torch.replays_draws(target) and site.results:
        target = _torch.with_generator_of(site.results[-1].device, target)
    site.steps.append(Call(target, tuple(args), dict(kwargs), results, site.origin, reason, has_effects))
    return mapped(_value, results)


def constant(site: Site, value: Any) -> Any:
    return _produce(site, lambda: value, _variable(site.traced)) if isinstance(value, torch.Tensor) else value


def restride(site: Site, view: View) -> View:
    """Eager's layout, without a kernel: the runtime conforms each result to the strides declared for it."""
    return _produce(site, _same, _variable(site.traced), view)


def clone(site: Site, view: View) -> View:
    copy = Buffer(view.dtype, view.buffer.device, view.sizes, dense_strides(view.sizes))
    return _produce(site, aten.clone.default, copy, view)


def concatenate(site: Site, pieces: list[View], dim: int) -> View:
    """Laid out like the first piece, straight into pooled memory."""
    traced, first = site.traced, pieces[0]
    order = memory_order(first.sizes, first.strides) if 1 not in first.sizes[1:] else None
    result = Buffer(traced.dtype, traced.device, traced.sizes, dense_strides(traced.sizes, order))
    allocate, dtype = allocator(traced.device, large=True), TORCH_DTYPES[traced.dtype]

    def cat(pieces: list[torch.Tensor], sizes: list[int], strides: list[int]) -> torch.Tensor:
        return torch.cat(pieces, dim, out=allocate(sizes, strides, dtype))

    return _produce(site, cat, result, pieces, result.sizes, result.strides)


def _same(tensor: torch.Tensor) -> torch.Tensor:
    return tensor


def _produce(site: Site, function: Any, result: Any, *args: Any) -> Any:
    site.steps.append(Call(function, args, {}, result, site.origin))
    return _value(result)


def _variable(traced: Any) -> Variable | None:
    if isinstance(traced, Traced):
        return Buffer(traced.dtype, traced.device, traced.sizes, traced.strides)
    return None if traced is None else Variable()


def _value(variable: Variable | None) -> Any:
    return variable.whole if isinstance(variable, Buffer) else variable


def _laid_out(traced: Traced | None) -> Traced | None:
    return traced and replace(traced, strides=channels_last(traced.sizes))


def _to_channels_last(site: Site, view: View) -> View:
    return site.restride(view, channels_last(view.sizes))


@lowers(aten.mm.default, aten.bmm.default)
def matrix_product(site: Site, *operands: View) -> Any:
    return call(site, [_as_matrix(site, operand) for operand in operands], {})


def _as_matrix(site: Site, view: View) -> View:
    """BLAS takes either orientation, but one of the two strides must be 1."""
    strides: Sizes = next(traced.strides for operand, traced in site.operands if operand is view)
    return view if 1 in view.strides[-2:] else site.restride(view, strides)


def _require_channels_last_pays(image: View) -> None:
    # oneDNN and tensor cores work in channels-last, and transpose anything else on the way in and out.
    fast = (
        (DType.F16, DType.BF16) if image.buffer.device.type == "cuda" else (DType.F16, DType.BF16, DType.F32)
    )
    if len(image.sizes) not in (4, 5) or image.dtype not in fast:
        raise Declined("it keeps eager's layout")


@lowers(aten.convolution.default)
def convolution(site: Site, image: View, weight: View, *rest: Any) -> Any:
    _require_channels_last_pays(image)
    arguments = [_to_channels_last(site, image), _to_channels_last(site, weight), *rest]
    return call(site, arguments, {}, layout=_laid_out(site.traced))


@lowers(aten.convolution_backward.default)
def convolution_backward(site: Site, grad: View, image: View, weight: View, *rest: Any) -> Any:
    _require_channels_last_pays(image)
    *geometry, (for_image, for_weight, for_bias) = rest
    grad, image = _to_channels_last(site, grad), _to_channels_last(site, image)
    grad_bias = None
    if for_bias:  # as a kernel, it shares a pass with whatever produces `grad`
        nest = site.nest(grad)
        total = nest.sum(nest.load(grad), nest.others([1]))
        grad_bias = site.store(nest, total, site.traced[2], [1])
    if not (for_image or for_weight):
        return None, None, grad_bias
    layout = (_laid_out(site.traced[0]), _laid_out(site.traced[1]), None)
    arguments = [grad, image, _to_channels_last(site, weight), *geometry, [for_image, for_weight, False]]
    return (*call(site, arguments, {}, layout=layout)[:2], grad_bias)


@lowers(
    aten.max_pool2d_with_indices,
    aten.max_pool2d_with_indices_backward,
    aten.avg_pool2d,
    aten.avg_pool2d_backward,
    aten._adaptive_avg_pool2d,
    aten._adaptive_avg_pool2d_backward,
)
def resizing(site: Site, *args: Any) -> Any:
    """Stay in channels-last if an operand already is."""
    images = [arg for arg in args if isinstance(arg, View)]
    if not any(len(image.sizes) > 3 and has_strides(image, channels_last(image.sizes)) for image in images):
        raise Declined(NO_KERNEL)
    arguments = [_to_channels_last(site, arg) if isinstance(arg, View) else arg for arg in args]
    return call(site, arguments, {}, declined=NO_KERNEL, layout=mapped(_laid_out, site.traced))


@lowers(_ops.resample, _ops.resample_backward)
def resample(site: Site, image: View, pixels: Any, mode: str, aligned: bool, scales: Any) -> Any:
    if mode == "nearest" and any(scale % 1 for scale in scales or ()):
        raise Declined("ATen picks other pixels in each layout")
    return resizing(site, image, pixels, mode, aligned, scales)
