"""Lowers the ops that join a tensor from pieces: concatenating, padding, and overwriting a slice."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from agspeed_oss._compiler.ir.index import Index, Window, affine
from agspeed_oss._compiler.ir.program import Buffer, Call, View
from agspeed_oss._compiler.ir.sizes import Size, divide, exact_quotient, provably_at_most
from agspeed_oss._compiler.ir.values import Operand, Value, lift
from agspeed_oss._compiler.lower import library_calls
from agspeed_oss._compiler.lower.layout import dense_strides, memory_order, overlaps_itself
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.lower.site import NO_KERNEL, Declined, Site, lowers
from agspeed_oss._compiler.routine import Candidates, by_torch, register_candidates
from agspeed_oss._compiler.target import TARGETS, target_of
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.gpu.batching import cast_all

from .checks import decline_overflow
from .registry import decompose_as_torch_does

aten = torch.ops.aten

decompose_as_torch_does("repeat")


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
        return _concatenate_in_aten(site, pieces, dim)
    nest = site.nest()
    value: Value | None = None
    start: Size = 0
    for piece in pieces:
        value = _place(nest, piece, _corner(len(nest.sizes), dim, start), value).to(site.traced.dtype.widened)
        start = start + piece.sizes[dim]
    assert value is not None
    return site.store(nest, value)


def _concatenate_in_aten(site: Site, pieces: list[View], dim: int) -> View:
    """Leaves the op to ATen, with a result that is laid out like the first piece."""
    traced, first = site.traced, pieces[0]
    order = memory_order(first.sizes, first.strides) if 1 not in first.sizes[1:] else None
    result = Buffer(traced.dtype, traced.device, traced.sizes, dense_strides(traced.sizes, order))
    return library_calls.call_another(site, aten.cat.default, result, pieces, dim)


@register_candidates(aten.cat.default, on=list(TARGETS))
def _straight_into_the_result(call: Call, _cache: Cache) -> Candidates:
    return {} if call.fallback_reason else {"aten": by_torch(call, aten.cat.out)}


@lowers(aten.stack)
def stack(site: Site, pieces: list[View], dim: int) -> View:
    dim %= len(site.traced.sizes)
    return cat(site, [_unsqueezed(piece, dim) for piece in pieces], dim)


def _unsqueezed(view: View, dim: int) -> View:
    sizes, strides = view.sizes, view.strides
    return replace(view, sizes=(*sizes[:dim], 1, *sizes[dim:]), strides=(*strides[:dim], 1, *strides[dim:]))


@lowers(aten._foreach_copy.default)
def copy_scalars(site: Site, _old: list[View], scalars: list[View], _non_blocking: bool) -> list[View]:
    """On a GPU it is one launch, and each copy is a buffer of its own."""
    kinds = {
        (each.dtype, each.device, each.sizes) for each in [*site.results, *(t for _, t in site.operands)]
    }
    if len(kinds) > 1 or scalars[0].sizes or target_of(scalars[0].buffer.device).is_host:
        raise Declined(NO_KERNEL)
    copies = [Buffer(scalar.dtype, scalar.buffer.device, (), ()) for scalar in scalars]
    site.instructions.append(Call(cast_all, (scalars,), {}, copies, site.origin))
    return [copy.whole for copy in copies]


@lowers(aten.constant_pad_nd)
def pad(site: Site, view: View, padding: list[Size], fill: Operand) -> View:
    decline_overflow(fill, view.dtype)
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
