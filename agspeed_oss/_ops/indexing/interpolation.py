"""Lowers linear and cubic interpolation to gathers, or in backward scatters, one dimension at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import affine
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, hint
from agspeed_oss._compiler.ir.values import Position, Value, apply, lift, lookup, where
from agspeed_oss._compiler.lower.site import Site

from . import selection
from .scatters import Scatter, finished

_SHARPNESS = -0.75  # of ATen's cubic


@dataclass(frozen=True)
class Stretch:
    """A stretch is the resampling of one dimension."""

    dim: int
    before: Size
    after: Size
    is_cubic: bool
    aligns_corners: bool
    factor: float | None  # if given, it counts in place of the ratio of the sizes

    @property
    def taps(self) -> int:
        return 4 if self.is_cubic else 2

    def tables(self, site: Site) -> tuple[View, View]:
        """Computes, for each new position and each tap, an old position and its weight."""
        nest, dtype = site.nest_over((self.after, self.taps), [0, 1]), site.traced.dtype.widened
        at, tap = (Position(DType.I32, each).to(dtype) for each in nest.coordinates)
        centre = self._centre(at)
        nearest = apply("minimum", apply("floor", centre), self.before - 1)
        tap = tap - 1 if self.is_cubic else tap
        distance = apply("abs", tap - apply("minimum", centre - nearest, 1))
        position = apply("minimum", apply("maximum", nearest + tap, 0), self.before - 1)
        weight = _cubic(distance) if self.is_cubic else 1 - distance
        return nest.store(position, DType.I32), nest.store(weight, dtype)

    def _centre(self, at: Value) -> Value:
        """Where a new position lies among the old ones, rounded as ATen rounds it."""
        if self.aligns_corners:
            gaps = apply("maximum", lift(self.after - 1, at.dtype), 1)
            return at * (lift(self.before - 1, at.dtype) / gaps)
        step = 1 / self.factor if self.factor else lift(self.before, at.dtype) / self.after
        centre = (at + 0.5) * step - 0.5
        return centre if self.is_cubic else apply("maximum", centre, 0)


def _cubic(x: Value) -> Value:
    a = _SHARPNESS
    return where(x <= 1, ((a + 2) * x - (a + 3)) * x * x + 1, ((a * x - 5 * a) * x + 8 * a) * x - 4 * a)


def interpolated(site: Site, image: View, stretches: Sequence[Stretch]) -> View:
    order = site.nest().order
    for stretch in _in_order(stretches, image, site):
        positions, weights = stretch.tables(site)
        dim = stretch.dim
        nest = site.nest_over((*image.sizes[:dim], stretch.after, *image.sizes[dim + 1 :]), order)
        terms, coordinates = [], nest.coordinates
        for tap in range(stretch.taps):
            entry = [nest.coordinates[dim], affine((), tap)]
            coordinates[dim] = lookup(nest.load_at(positions, entry), stretch.before)
            terms.append(nest.load_at(image, coordinates) * nest.load_at(weights, entry))
        image = nest.store(sum(terms[1:], terms[0]), weights.dtype)
    return finished(site, image)


def gradient(site: Site, grad: View, stretches: Sequence[Stretch]) -> View:
    for stretch in _in_order(stretches, grad, site):
        grad = _scattered(site, grad, stretch)
    return finished(site, grad)


def _scattered(site: Site, grad: View, stretch: Stretch) -> View:
    (positions, weights), dim = stretch.tables(site), stretch.dim
    sizes = (*grad.sizes[:dim], stretch.before, *grad.sizes[dim + 1 :])
    chosen = selection.slices(sizes, dim, positions, None)
    terms = replace(grad, sizes=chosen.sizes, strides=(*grad.strides[: dim + 1], 0, *grad.strides[dim + 1 :]))
    in_both = [dim + 1, dim + 2]  # the scatter's own dimension comes first
    return Scatter(site, chosen).values("add", lambda nest: nest.load(terms) * nest.load(weights, in_both))


def _in_order(stretches: Sequence[Stretch], operand: View, site: Site) -> list[Stretch]:
    """A pass along the last dimension may move one element at a time, so it gets the smaller tensor."""
    grows = hint(site.traced.sizes[-1]) > hint(operand.sizes[-1])
    return sorted(stretches, key=lambda stretch: stretch.dim, reverse=grows)
