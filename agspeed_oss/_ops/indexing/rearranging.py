"""Lowers `flip`, `roll` and padding with an image's own pixels, as gathers at computed positions."""

from collections.abc import Callable, Mapping
from functools import partial

import torch

from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, provably_at_most
from agspeed_oss._compiler.ir.values import Position, Value, apply, lookup, where
from agspeed_oss._compiler.lower.site import Declined, Site, lowers

from .scatters import Scatter, finished
from .selection import Selection, Subscript, dimension, position_type

aten = torch.ops.aten

# For some dimensions, where a position of the result lies in the operand.
Sources = Mapping[int, Callable[[Value], Value]]


def _rearranged(site: Site, view: View, sources: Sources) -> View:
    nest = site.nest()
    coordinates = nest.coordinates
    for dim, source in sources.items():
        at = Position(position_type(2 * nest.sizes[dim] + view.sizes[dim]), coordinates[dim])
        coordinates[dim] = lookup(source(at), view.sizes[dim])
    return site.store(nest, nest.load_at(view, coordinates))


def _put_back(site: Site, grad: View, sources: Sources) -> View:
    """The gradient of `_rearranged`."""
    sizes, along = site.traced.sizes, list[int | Subscript](range(len(grad.sizes)))
    for dim, source in sources.items():
        shape = (grad.sizes[dim], *[1] * len(sizes[dim + 1 :]))
        nest = site.nest_over(shape, range(len(shape)))
        at = Position(position_type(2 * shape[0] + sizes[dim]), nest.coordinates[0])
        along[dim] = Subscript(nest.store(source(at), at.dtype), sizes[dim], complaint=None)
    scatter = Scatter(site, Selection(grad.sizes, tuple(along)), like=grad)
    return finished(site, scatter.values("add", lambda nest: nest.load(grad)))


@lowers(aten.flip.default)
def flip(site: Site, view: View, dims: list[int]) -> View:
    flipped = (dimension(view.sizes, dim) for dim in dims)
    return _rearranged(site, view, {dim: partial(apply, "sub", view.sizes[dim] - 1) for dim in flipped})


@lowers(aten.roll.default)
def roll(site: Site, view: View, shifts: list[Size], dims: list[int]) -> View:
    if not dims:
        raise Declined("it rolls the flattened tensor")
    totals: dict[int, Size] = {}
    for dim, shift in zip((dimension(view.sizes, dim) for dim in dims), shifts, strict=True):
        totals[dim] = totals.get(dim, 0) + shift
    return _rearranged(site, view, {dim: _rolled(shift, view.sizes[dim]) for dim, shift in totals.items()})


def _rolled(shift: Size, size: Size) -> Callable[[Value], Value]:
    if isinstance(shift, int) and isinstance(size, int):
        shift %= size
    elif not (provably_at_most(-size, shift) and provably_at_most(shift, size)):
        raise Declined("its shift may exceed the dimension")

    def source(at: Value) -> Value:
        at = at - shift
        return where(at < 0, at + size, where(at >= size, at - size, at))

    return source


def _reflected(before: Size, last: Size, at: Value) -> Value:
    return apply("sub", last, apply("abs", apply("abs", at - before) - last))


def _replicated(before: Size, last: Size, at: Value) -> Value:
    return apply("minimum", apply("maximum", at - before, 0), last)


def _pads(name: str, source: Callable[[Size, Size, Value], Value]) -> None:
    def sources(image: View, padding: list[Size]) -> Sources:
        dims = reversed(range(len(image.sizes)))
        return {d: partial(source, n, image.sizes[d] - 1) for d, n in zip(dims, padding[::2], strict=False)}

    @lowers(*(getattr(aten, f"{name}_pad{rank}d").default for rank in (1, 2, 3)))
    def forward(site: Site, image: View, padding: list[Size]) -> View:
        return _rearranged(site, image, sources(image, padding))

    @lowers(*(getattr(aten, f"{name}_pad{rank}d_backward").default for rank in (1, 2, 3)))
    def backward(site: Site, grad: View, image: View, padding: list[Size]) -> View:
        return _put_back(site, grad, sources(image, padding))


_pads("reflection", _reflected)
_pads("replication", _replicated)
