"""Tensors made from nothing, and tensors assembled from pieces."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from .._ir.dtypes import DType
from .._ir.index import Index, Window, affine
from .._ir.program import View
from .._ir.sizes import Size, divide, exact_quotient, provably_at_most
from .._ir.values import Operand, Position, Value, lift, where
from . import library
from .layout import overlaps_itself
from .nest import Nest
from .site import Declined, Site, lowers

aten = torch.ops.aten


def _filled(site: Site, number: Operand) -> View:
    nest = site.nest()
    return site.store(nest, lift(number, site.traced.dtype))


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
def zeros(site: Site, *_: Any) -> View:
    return _filled(site, 0)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(site: Site, *_: Any) -> View:
    return _filled(site, 1)


@lowers(aten.scalar_tensor)
def scalar_tensor(site: Site, number: Operand, *_: Any) -> View:
    return _filled(site, number)


@lowers(aten.full.default, aten.full_like, aten.fill.Scalar)
def full(site: Site, _shape: Any, number: Operand, *_: Any) -> View:
    return _filled(site, number)


@lowers(aten.new_full)
def new_full(site: Site, _like: Any, _shape: Any, number: Operand, *_: Any) -> View:
    return _filled(site, number)


@lowers(aten.arange.default)
def arange_to(site: Site, *_: Any) -> View:
    return arange(site, 0, None, 1)


@lowers(aten.arange.start)
def arange_from(site: Site, start: Operand, *_: Any) -> View:
    return arange(site, start, None, 1)


@lowers(aten.arange.start_step)
def arange(site: Site, start: Operand, _end: Any, step: Operand, *_: Any) -> View:
    nest = site.nest()
    count = Position(DType.I32 if site.traced.dtype is DType.I32 else DType.I64, nest.coordinates[0])
    if any(isinstance(number, float) for number in (start, step)):
        return site.store(nest, count.to(DType.F64) * step + start)
    return site.store(nest, count * step if start == 0 else count * step + start)


@lowers(aten.tril, aten.triu)
def triangle(site: Site, matrix: View, diagonal: Size) -> View:
    nest = site.nest()
    row, column = (Position(DType.I64, at) for at in nest.coordinates[-2:])
    kept = column <= row + diagonal if site.node.target is aten.tril.default else column >= row + diagonal
    return site.store(nest, where(kept, nest.load(matrix), 0))


def _place(nest: Nest, piece: View, starts: Sequence[Size], elsewhere: Value | None) -> Value:
    """The piece where it lies, with its corner at `starts`, and `elsewhere` around it."""
    coordinates: list[Index] = []
    for at, start, size, whole in zip(nest.coordinates, starts, piece.sizes, nest.sizes, strict=True):
        fills = start == 0 and size == whole
        coordinates.append(at if fills else Window(affine([(at, 1)], -start), size).index)
    return nest.load_at(piece, coordinates, outside=elsewhere)


def _corner(rank: int, dim: int, start: Size) -> list[Size]:
    return [start if d == dim % rank else 0 for d in range(rank)]


MOST_PIECES = 4  # every element tests every piece


@lowers(aten.cat.default)
def cat(site: Site, pieces: list[View], dim: int) -> View:
    pieces = [piece for piece in pieces if 0 not in piece.sizes]
    if not pieces:
        raise Declined("a tensor is empty")
    if len(pieces) > MOST_PIECES:
        return library.concatenate(site, pieces, dim)
    nest = site.nest()
    value: Value | None = None
    start: Size = 0
    for piece in pieces:
        value = _place(nest, piece, _corner(len(nest.sizes), dim, start), value).to(site.traced.dtype.widened)
        start = start + piece.sizes[dim]
    assert value is not None
    return site.store(nest, value)


@lowers(aten.stack)
def stack(site: Site, pieces: list[View], dim: int) -> View:
    dim %= len(site.traced.sizes)
    return cat(site, [_unsqueezed(piece, dim) for piece in pieces], dim)


def _unsqueezed(view: View, dim: int) -> View:
    sizes, strides = view.sizes, view.strides
    return replace(view, sizes=(*sizes[:dim], 1, *sizes[dim:]), strides=(*strides[:dim], 1, *strides[dim:]))


@lowers(aten.constant_pad_nd)
def pad(site: Site, view: View, padding: list[Size], fill: Operand) -> View:
    nest = site.nest()
    starts = [0] * (len(view.sizes) - len(padding) // 2) + list(padding[::2])[::-1]
    return site.store(nest, _place(nest, view, starts, lift(fill, view.dtype).to(view.dtype.widened)))


def _from_the_front(start: Size, length: Size, whole: Size) -> Size:
    """Where a slice of that length begins. A negative start counts from the end, and is clamped."""
    if provably_at_most(0, start):
        return start
    if not provably_at_most(start, -1):
        raise Declined("the sign of its start is unknown")
    if provably_at_most(-start, whole) or length == -start:
        return start + whole
    if provably_at_most(whole, -start) or length == whole:
        return 0
    raise Declined("its slice may start outside the tensor")


def _embed(site: Site, piece: View, base: View | None, dim: int, start: Size | None, step: Size) -> View:
    """Overwrite a slice of the base, which is all zeros if None."""
    if overlaps_itself(site.traced.sizes, site.traced.strides):
        raise Declined("ATen keeps the overlap of the base, so one write shows in several places")
    nest = site.nest()
    dim %= len(nest.sizes)
    starts = _corner(len(nest.sizes), dim, _from_the_front(start or 0, piece.sizes[dim], nest.sizes[dim]))
    if step != 1 and piece.sizes[dim] != 1:
        # Cut the dimension into rows of `step` elements. The slice is then a part of one column.
        rows = exact_quotient(nest.sizes[dim], step)
        row, column = divide(starts[dim], step)
        if rows is None or not (provably_at_most(0, column) and provably_at_most(column, step - 1)):
            raise Declined("its step does not divide the dimension")
        nest, piece = nest.split(dim, rows, step), _unsqueezed(piece, dim + 1)
        base = base and site.reshape(base, nest.sizes)
        starts[dim : dim + 1] = row, column
    rest = nest.load(base) if base else lift(0, piece.dtype.widened)
    return site.store(nest, _place(nest, piece, starts, rest))


@lowers(aten.slice_scatter)
def slice_scatter(
    site: Site, base: View, piece: View, dim: int, start: Size | None, _end: Any, step: Size
) -> View:
    return _embed(site, piece, base, dim, start, step)


@lowers(aten.slice_backward)
def slice_backward(site: Site, grad: View, _sizes: Any, dim: int, start: Size, _end: Any, step: Size) -> View:
    return _embed(site, grad, None, dim, start, step)


@lowers(aten.select_scatter)
def select_scatter(site: Site, base: View | None, piece: View, dim: int, index: Size) -> View:
    return _embed(site, _unsqueezed(piece, dim % len(site.traced.sizes)), base, dim, index, 1)


@lowers(aten.select_backward)
def select_backward(site: Site, grad: View, _sizes: Any, dim: int, index: Size) -> View:
    return select_scatter(site, None, grad, dim, index)
