"""Lowers sums, extremes, variance and softmax."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.values import Combine, Value, apply, lift, where
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.lower.site import Site, lowers

from .pointwise import exp, maximum, sqrt
from .registry import decompose_as_torch_does

aten = torch.ops.aten

decompose_as_torch_does("logsumexp linalg_vector_norm")

Dims = Sequence[int] | int | None


def _dims(view: View, dims: Dims) -> list[int]:
    rank = len(view.sizes)
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return [dim % rank for dim in listed] if rank else []


def _plain(combine: Combine, over_all: Sequence[Any], over_some: Sequence[Any]) -> None:
    @lowers(*over_some)
    def rule(site: Site, view: View, dims: Dims, *_: Any) -> View:
        nest, dims, dtype = site.nest(view), _dims(view, dims), site.traced.dtype
        value = nest.load(view).to(dtype).to(DType.I32 if dtype is DType.BOOL else dtype.widened)
        return site.store(nest, nest.reduce(combine, value, dims), dims=nest.others(dims))

    lowers(*over_all)(lambda site, view, *_: rule(site, view, None))


_plain("add", [aten.sum.default], [aten.sum.dim_IntList])
_plain("maximum", [aten.max.default], [aten.amax])
_plain("minimum", [aten.min.default], [aten.amin])


@lowers(aten.any.default, aten.any.dim, aten.any.dims, aten.all.default, aten.all.dim, aten.all.dims)
def any_or_all(site: Site, view: View, dim: Dims = None, *_: Any) -> View:
    nest, dims = site.nest(view), [] if dim == [] else _dims(view, dim)  # to `sum`, no dimension means all
    truth = nest.load(view).to(DType.BOOL).to(DType.I32)
    value = nest.reduce("maximum" if site.origin.op == "aten.any" else "minimum", truth, dims)
    return site.store(nest, value, dims=nest.others(dims))


@lowers(aten.mean.dim)
def mean(site: Site, view: View, dims: Dims, *_: Any) -> View:
    nest, dims = site.nest(view), _dims(view, dims)
    value = nest.load(view).to(site.traced.dtype.widened)
    return site.store(nest, nest.mean(value, dims), dims=nest.others(dims))


lowers(aten.mean.default)(lambda site, view, _dtype: mean(site, view, None))


def moments(nest: Nest, x: Value, dims: Sequence[int], correction: float = 0) -> tuple[Value, Value]:
    """Returns the mean and the variance."""
    centre, squares = nest.moments(x, dims)
    count = lift(nest.count(dims), x.dtype)
    return centre, nest.once(squares / (maximum(count - correction, 0) if correction else count))


@lowers(aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
def variance(site: Site, view: View, dims: Dims, correction: float | None, _keepdim: bool) -> Any:
    nest, dims = site.nest(view), _dims(view, dims)
    centre, spread = moments(nest, nest.load(view), dims, 1 if correction is None else correction)
    values = [sqrt(spread) if "std" in site.origin.op else spread, centre]
    results = [site.store(nest, v, r, nest.others(dims)) for v, r in zip(values, site.results, strict=False)]
    return results if len(results) > 1 else results[0]


@lowers(aten._softmax, aten._safe_softmax)
def softmax(site: Site, view: View, dim: int, *_: Any) -> View:
    nest, dims, dtype = site.nest(view), _dims(view, dim), site.traced.dtype
    x = nest.load(view).to(dtype).to(dtype.widened)
    largest = nest.reduce("maximum", x, dims)
    weight = exp(x - largest)
    share = weight * nest.once(1 / nest.sum(weight, dims))
    if site.node.target is aten._safe_softmax.default:  # a row that may see nothing gives zeros
        share = where(apply("eq", largest, -math.inf), 0, share)
    return site.store(nest, share)


@lowers(aten._softmax_backward_data)
def softmax_backward(site: Site, grad: View, output: View, dim: int, _input_dtype: Any) -> View:
    nest = site.nest(output)
    g, y = nest.load(grad), nest.load(output)
    return site.store(nest, y * (g - nest.sum(g * y, _dims(output, dim))))


@lowers(aten._log_softmax_backward_data)
def log_softmax_backward(site: Site, grad: View, output: View, dim: int, _input_dtype: Any) -> View:
    nest = site.nest(output)
    g = nest.load(grad)
    return site.store(nest, g - exp(nest.load(output)) * nest.sum(g, _dims(output, dim)))
