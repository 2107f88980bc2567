"""Lowers the ops that write at indices. What is written is scattered, and then joined with the base."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import ZERO, affine
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, product, provably_at_most
from agspeed_oss._compiler.ir.values import Combine, Complaint, Position, Value, apply, lift, lookup, where
from agspeed_oss._compiler.lower.layout import dense_strides
from agspeed_oss._compiler.lower.library_calls import leave_to_the_library
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.lower.site import Declined, Site, lowers

from ..checks import decline_overflow
from . import selection
from .selection import OUT_OF_RANGE, Selection, Subscript, out_of_bounds, position_type

aten = torch.ops.aten

# Where a rule declines.
leave_to_the_library(aten.embedding_dense_backward, aten.index_put, aten.index_add, aten.scatter_add)

_COMBINES: dict[str, Combine] = {"sum": "add", "mean": "add", "amax": "maximum", "amin": "minimum"}
_ZEROS = (aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)


def require_order(nest: Nest, dims: list[int], into: int, eager_keeps_it: bool = False) -> None:
    """A sum of floats may be in any order only where eager's is."""
    is_wanted = eager_keeps_it or torch.are_deterministic_algorithms_enabled()
    if is_wanted and not nest.scatters_in_order(dims, into):
        raise Declined("atomics would add in any order")


class Scatter:
    """Loops over what is selected, behind one more dimension for all the places that it may go to.

    The result is laid out as `like`, by default as the node's.
    """

    def __init__(
        self, site: Site, chosen: Selection, skipped: Size | None = None, like: View | None = None
    ) -> None:
        self._site, self._chosen, self._skipped = site, chosen, skipped
        self._extents = tuple(subscript.extent for subscript in chosen.subscripts)
        self._across = [1 + dim for dim in chosen.indexed_dims]
        order: list[int] = []
        for dim in reversed(site.nest(like).order):
            each = chosen.along[dim]
            order[:0] = [1 + each] if isinstance(each, int) else [] if 0 in order else [*self._across, 0]
        self._order = order

    def values(
        self, combine: Combine, value_in: Callable[[Nest], Value], eager_keeps_order: bool = False
    ) -> View:
        nest = self._nest(self._chosen.sizes)
        value = value_in(nest)
        if combine == "add" and value.dtype.is_float:
            require_order(nest, self._across, 0, eager_keeps_order)
        return self._scattered(nest, combine, value)

    def counts(self) -> View:
        """How many elements go to each place."""
        return self._scattered(self._nest_of_indices(), "add", lift(1, DType.I32))

    def last_sources(self) -> View:
        """For each place, which of the elements that go there is the last. It is negative if none does."""
        nest = self._nest_of_indices()
        steps = dense_strides(tuple(nest.sizes[dim] for dim in self._across))
        number = affine(zip((nest.coordinates[dim] for dim in self._across), steps, strict=True))
        return self._scattered(nest, "maximum", Position(position_type(number.largest), number))

    def _nest(self, sizes: tuple[Size, ...]) -> Nest:
        return self._site.nest_over((product(self._extents), *sizes), self._order)

    def _nest_of_indices(self) -> Nest:
        chosen, rank = self._chosen, len(self._chosen.sizes)
        needed = (
            dim in chosen.indexed_dims or any(each.varies_along(dim - rank) for each in chosen.subscripts)
            for dim in range(rank)
        )
        return self._nest(tuple(size if need else 1 for size, need in zip(chosen.sizes, needed, strict=True)))

    def _scattered(self, nest: Nest, combine: Combine, value: Value) -> View:
        """Returns the scatter's result, with the table's dimensions."""
        position, *others = (subscript.position(nest) for subscript in self._chosen.subscripts)
        for other, extent in zip(others, self._extents[1:], strict=True):
            dtype = position_type(nest.sizes[0])
            position = position.to(dtype) * extent + other.to(dtype)
        if self._skipped is not None:
            position = where(apply("eq", position, self._skipped), -1, position)
        result = nest.scatter(combine, value, position, self._across, into=0)
        steps = iter(dense_strides(self._extents))
        dims = [
            (each.extent, next(steps) * result.strides[0])
            if isinstance(each, Subscript)
            else (result.sizes[1 + each], result.strides[1 + each])
            for each in self._chosen.along
        ]
        return replace(result, sizes=tuple(size for size, _ in dims), strides=tuple(step for _, step in dims))


def _spanning(site: Site, source: View | float, chosen: Selection) -> View | float:
    """Broadcasts a tensor to exactly the selected sizes. A number stays as it is."""
    if not isinstance(source, View):
        return source
    rank = len(chosen.sizes)
    sizes = ((1,) * rank + source.sizes)[len(source.sizes) :]
    strides = ((0,) * rank + source.strides)[len(source.sizes) :]
    fits = all(size in (1, wanted) for size, wanted in zip(sizes, chosen.sizes, strict=True))
    if not fits or product(sizes) != product(source.sizes) or source.dtype is not site.traced.dtype:
        raise Declined("its shapes or its types may not agree")
    strides = tuple(0 if size == 1 else stride for size, stride in zip(sizes, strides, strict=True))
    return replace(source, sizes=chosen.sizes, strides=strides)


def _number(nest: Nest, source: View | float, dtype: DType) -> Value:
    """Loads the source in a type that can be accumulated."""
    value = nest.load(source) if isinstance(source, View) else lift(source, dtype)
    return value.to(DType.I32 if dtype is DType.BOOL else dtype.widened)


def finished(site: Site, total: View) -> View:
    if total.dtype is site.traced.dtype:
        return total
    nest = site.nest()
    return site.store(nest, nest.load(total))


def _add(
    site: Site, base: View, chosen: Selection, source: View | float, alpha: Any = 1, in_order: bool = False
) -> View:
    dtype, source = base.dtype, _spanning(site, source, chosen)
    total = Scatter(site, chosen).values("add", lambda nest: _number(nest, source, dtype) * alpha, in_order)
    if site.node.all_input_nodes[0].target in _ZEROS:
        return finished(site, total)
    nest = site.nest()
    return site.store(nest, _number(nest, base, dtype) + nest.load(total))


def _overwrite(site: Site, base: View, chosen: Selection, source: View | float) -> View:
    """Of several elements that go to one place, the last stays. So each place finds that one, and gathers."""
    source, last = _spanning(site, source, chosen), Scatter(site, chosen).last_sources()
    nest = site.nest()
    number = nest.load(last)
    if isinstance(source, View):
        indexed = chosen.indexed_dims
        whole = [(dim, each) for dim, each in enumerate(chosen.along) if isinstance(each, int)]
        place = indexed[0] if indexed else 0
        count = product(chosen.sizes[dim] for dim in indexed)
        source = site.reshape(source, (*chosen.sizes[:place], count, *chosen.sizes[place + len(indexed) :]))
        coordinates = [nest.coordinates[dim] for dim, _ in sorted(whole, key=lambda pair: pair[1])]
        coordinates.insert(place, ZERO if count == 1 else lookup(number, count))
        new = nest.load_at(source, coordinates)
    else:
        new = lift(source, base.dtype).to(base.dtype.widened)
    return site.store(nest, where(number >= 0, new, nest.load(base)))


def _cut_to(source: View | float, indices: View) -> View | float:
    """`scatter` takes a source that is larger than its indices."""
    if not isinstance(source, View):
        return source
    if len(source.sizes) != len(indices.sizes) or not all(map(provably_at_most, indices.sizes, source.sizes)):
        raise Declined("its shapes or its types may not agree")
    return replace(source, sizes=indices.sizes)


def _elements(base: View, dim: int, indices: View) -> Selection:
    chosen = selection.elements(base.sizes, dim, indices)
    if any(chosen.sizes[d] != base.sizes[d] for d in chosen.along if isinstance(d, int)):
        raise Declined("its indices span only part of the tensor")
    return chosen


def _slices(site: Site, dim: int, indices: View, complaint: Complaint, source: Any = None) -> Selection:
    indices = site.reshape(indices, (product(indices.sizes),))
    chosen = selection.slices(site.traced.sizes, dim, indices, complaint)
    if source and source.sizes != chosen.sizes:
        raise Declined("its shapes or its types may not agree")
    return chosen


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    site: Site, grad: View, indices: View, _rows: Size, padding: Size, by_frequency: bool
) -> View:
    if grad.dtype is not grad.dtype.widened:
        raise Declined("its sums would take a second table, in 32 bits")
    chosen = selection.slices(site.traced.sizes, 0, indices, None)
    scatter = Scatter(site, chosen, skipped=None if padding == -1 else padding)
    total = scatter.values("add", lambda nest: nest.load(grad), eager_keeps_order=True)
    if not by_frequency:
        return total
    counts, nest = scatter.counts(), site.nest()
    return site.store(nest, nest.load(total) / apply("maximum", nest.load(counts), 1).to(total.dtype))


@lowers(aten.index_add.default)
def index_add(site: Site, base: View, dim: int, indices: View, source: View, alpha: Any) -> View:
    dim = selection.dimension(base.sizes, dim)
    complaint = out_of_bounds(RuntimeError, dim, base.sizes[dim]) if base.sizes[1:] else OUT_OF_RANGE
    return _add(site, base, _slices(site, dim, indices, complaint, source), source, alpha)


@lowers(aten.index_copy.default)
def index_copy(site: Site, base: View, dim: int, indices: View, source: View) -> View:
    dim = selection.dimension(base.sizes, dim)
    complaint = out_of_bounds(IndexError, dim, base.sizes[dim])
    complaint = replace(complaint, text=f"index_copy_(): {complaint.text}")
    return _overwrite(site, base, _slices(site, dim, indices, complaint, source), source)


@lowers(aten.index_fill.int_Scalar)
def index_fill(site: Site, base: View, dim: int, indices: View, number: float) -> View:
    decline_overflow(number, base.dtype)
    dim = selection.dimension(base.sizes, dim)
    indices = site.reshape(indices, (product(indices.sizes),))
    complaint = out_of_bounds(IndexError, dim, base.sizes[dim])
    return _overwrite(site, base, selection.slices(base.sizes, dim, indices, complaint, wraps=True), number)


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(site: Site, base: View, indices: list[View | None], source: View, accumulates: bool) -> View:
    chosen = selection.subscripted(base.sizes, indices)
    if accumulates:
        return _add(site, base, chosen, source, in_order=True)
    return _overwrite(site, base, chosen, source)


@lowers(aten.scatter.src, aten.scatter.value)
def scatter(site: Site, base: View, dim: int, indices: View, source: View | float) -> View:
    decline_overflow(source, base.dtype)
    return _overwrite(site, base, _elements(base, dim, indices), _cut_to(source, indices))


@lowers(aten.scatter_add.default)
def scatter_add(site: Site, base: View, dim: int, indices: View, source: View) -> View:
    return _add(site, base, _elements(base, dim, indices), _cut_to(source, indices))


@lowers(aten.scatter_reduce.two)
def scatter_reduce(
    site: Site, base: View, dim: int, indices: View, source: View, how: str, includes_base: bool
) -> View:
    if how not in _COMBINES or (how == "mean" and not base.dtype.is_float):
        raise Declined("it has no kernel for products, or for means of integers")
    chosen = _elements(base, dim, indices)
    terms, scatter = _spanning(site, _cut_to(source, indices), chosen), Scatter(site, chosen)
    total = scatter.values(_COMBINES[how], lambda nest: _number(nest, terms, base.dtype))
    counts, nest = scatter.counts(), site.nest()
    old, new, count = _number(nest, base, base.dtype), nest.load(total), nest.load(counts)
    if includes_base:
        new, count = apply(_COMBINES[how], old, new), count + 1
    new = new / count.to(new.dtype) if how == "mean" else new
    return site.store(nest, new if includes_base else where(count > 0, new, old))
