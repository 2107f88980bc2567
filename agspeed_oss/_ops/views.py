"""Lowers views, which cost nothing: they edit sizes, strides and offsets."""

from dataclasses import replace
from typing import Any

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, exact_quotient
from agspeed_oss._compiler.lower.layout import Traced
from agspeed_oss._compiler.lower.site import Declined, Site, lowers

aten = torch.ops.aten


@lowers(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.alias, aten.detach)
@lowers(aten.reshape.default)
def reshape(site: Site, view: View, *_: Any) -> View:
    return site.reshape(view, site.traced.sizes)


@lowers(aten.permute)
def permute(site: Site, view: View, dims: list[int]) -> View:
    return replace(view, sizes=site.traced.sizes, strides=tuple(view.strides[dim] for dim in dims))


@lowers(aten.transpose.int, aten.t)
def transpose(site: Site, view: View, first: int = 0, second: int = -1) -> View:
    dims = list(range(len(view.sizes)))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return permute(site, view, dims)


@lowers(aten.expand)
def expand(site: Site, view: View, *_: Any) -> View:
    sizes = site.traced.sizes
    kept = tuple(0 if size == 1 else stride for size, stride in zip(view.sizes, view.strides, strict=True))
    return replace(view, sizes=sizes, strides=(0,) * (len(sizes) - len(kept)) + kept)


@lowers(aten.slice.Tensor)
def slice_(site: Site, view: View, dim: int, _start: Any, _end: Any, step: Size) -> View:
    return _piece(site, view, dim, site.traced, step)


@lowers(aten.split.Tensor, aten.split_with_sizes)
def split(site: Site, view: View, _sizes: Any, dim: int) -> list[View]:
    return [_piece(site, view, dim, piece) for piece in site.traced]


@lowers(aten.select.int)
def select(site: Site, view: View, dim: int, _index: Any) -> View:
    return _piece(site, view, dim, site.traced)


@lowers(aten.unbind.int)
def unbind(site: Site, view: View, dim: int) -> list[View]:
    return [_piece(site, view, dim, piece) for piece in site.traced]


def _piece(site: Site, view: View, dim: int, piece: Traced, step: Size = 1) -> View:
    # The traced offset says where the piece starts, with negative and excessive bounds already resolved.
    _, whole = site.operands[0]
    shift = piece.offset - whole.offset
    start = 0 if shift == 0 else exact_quotient(shift, whole.strides[dim])
    if start is None:
        raise Declined("its start is not a polynomial in the sizes")
    strides = list(view.strides)
    if len(piece.sizes) < len(strides):
        del strides[dim]
    else:
        strides[dim] = strides[dim] * step
    return View(view.buffer, piece.sizes, tuple(strides), view.offset + start * view.strides[dim])


@lowers(aten.as_strided, aten.diagonal.default, aten.unfold)
def restrided(site: Site, view: View, *_: Any) -> View:
    source = site.operands[0][1]
    shift = site.traced.offset - source.offset
    view = site.restride(view, source.strides)
    return View(view.buffer, site.traced.sizes, site.traced.strides, view.offset + shift)
