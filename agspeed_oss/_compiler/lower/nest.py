"""The vocabulary in which lowering rules are written: load, compute, reduce, scan, scatter, store."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from ..ir.dtypes import DType
from ..ir.index import ZERO, Axis, Index, affine, points, row_major
from ..ir.kernel import Kernel, Partial, Scatter, Store, canonical
from ..ir.program import Buffer, View
from ..ir.sizes import Size, hint, product, provably_at_most
from ..ir.values import (
    Combine,
    Load,
    Operand,
    Parameter,
    Position,
    Reduce,
    Rewrite,
    Running,
    Scan,
    Value,
    apply,
    identity,
    inside,
    where,
)
from ..target import target_of
from .cut import TOO_FEW, Cut
from .layout import Sizes, dense_strides

Emit = Callable[[Kernel, tuple[Buffer, ...]], None]

SHORT_COLUMN = 32  # up to here, partial sums would cost more than they save
CHUNK_ROWS = (16, 1024)  # fewer make the partial sums too large; more lose precision in one running sum
LONG_ROW, SHORTEST_PIECE = 16384, 1024
FEW_SOURCES, FEW_PLACES = 4, 8  # up to either, a scatter compares each source with each place
LONGEST_SHIFTED_SUM = 4096  # at worst, it loses this many units in the last place


class Nest:
    """Loops over one shape. Each `store`, and each reduction, emits a kernel for the fuser to combine."""

    def __init__(self, sizes: Sizes, order: Sequence[int], device: torch.device, emit: Emit) -> None:
        self.sizes = sizes
        self.order = order
        self._device = device
        self._target = target_of(device)
        self._emit = emit
        self._axes = {dim: Axis(dim, sizes[dim]) for dim in order if sizes[dim] != 1}
        self._parameters: dict[Buffer, Parameter] = {}

    @property
    def coordinates(self) -> list[Index]:
        return [self._axes[dim].index if dim in self._axes else ZERO for dim in range(len(self.sizes))]

    def split(self, dim: int, outer: Size, inner: Size) -> Nest:
        """Returns the same loops, with one dimension split in two."""
        order = [d + (d > dim) for d in self.order]
        order.insert(order.index(dim) + 1, dim + 1)
        sizes = (*self.sizes[:dim], outer, inner, *self.sizes[dim + 1 :])
        return Nest(sizes, order, self._device, self._emit)

    def others(self, dims: Collection[int]) -> list[int]:
        return [dim for dim in range(len(self.sizes)) if dim not in dims]

    def load(self, view: View, dims: Iterable[int] | None = None) -> Value:
        """Loads the view's element, widened. The view lies along `dims`, or is broadcast from the right."""
        coordinates = self.coordinates
        if dims is not None:
            return self.load_at(view, [coordinates[dim] for dim in dims])
        padded = [ZERO] * len(view.sizes) + coordinates  # `copy` takes a source with extra leading ones
        return self.load_at(view, padded[len(coordinates) :])

    def load_at(self, view: View, coordinates: Sequence[Index], outside: Operand | None = 0) -> Value:
        """Loads the view's element, or `outside` where a coordinate leaves its window (None: anything)."""
        dims = zip(coordinates, view.sizes, view.strides, strict=True)
        index = affine(((at, stride) for at, size, stride in dims if size != 1 or at.lookups), view.offset)
        value = Load(view.dtype, index, self._parameter(view.buffer)).to(view.dtype.widened)
        if outside is None or not any(at.windows for at in coordinates):
            return value
        if isinstance(outside, Value):
            value = value.to(outside.dtype)
        return where(inside(coordinates), value, outside)

    def store(
        self, value: Value, dtype: DType, dims: Collection[int] | None = None, strides: Sizes | None = None
    ) -> View:
        """Write to a new buffer that spans `dims` and has size 1 elsewhere, by default in loop order."""
        dims = self.others(()) if dims is None else dims
        buffer = self._buffer(dtype, dims, strides)
        self._launch(Store(self._parameter(buffer), self._index(buffer, dims), value.to(dtype)))
        return buffer.whole

    def scatter(
        self, combine: Combine, value: Value, position: Value, dims: Collection[int], into: int
    ) -> View:
        """Combines, for each place along `into`, the values along `dims` whose `position` it is.

        Neither varies along `into`. The result has size 1 in `dims`.
        """
        kept = self.others(dims)
        if self._scatters_by_comparing(dims, into):
            is_here = apply("eq", position, Position(position.dtype, self.coordinates[into]))
            terms = where(is_here, value, identity(combine, value.dtype))
            return self.store(self.reduce(combine, terms, dims), value.dtype, kept)
        buffer, across = self._buffer(value.dtype, kept), frozenset(self._over_and_kept(dims)[0])
        how = Scatter(combine, across, position, self.sizes[into], buffer.strides[into])
        index = self._index(buffer, self.others([*dims, into]))
        self._launch(Store(self._parameter(buffer), index, value, scatter=how))
        return buffer.whole

    def scatters_in_order(self, dims: Collection[int], into: int) -> bool:
        """Whether two runs of such a scatter round alike."""
        return self._target.scatters_in_order or self._scatters_by_comparing(dims, into)

    def _scatters_by_comparing(self, dims: Collection[int], into: int) -> bool:
        """A scatter with few sources or places is a map or a reduction, which fuses with its neighbours."""
        has_few_sources = provably_at_most(self.count(dims), FEW_SOURCES)
        return has_few_sources or provably_at_most(self.sizes[into], FEW_PLACES)

    def once(self, value: Value) -> Value:
        """The same value, computed only along the axes that it varies along."""
        return self._spill(value, [axis for axis in self._axes.values() if axis in value.axes])

    def sum(self, value: Value, dims: Collection[int]) -> Value:
        return self.reduce("add", value, dims)

    def mean(self, value: Value, dims: Collection[int]) -> Value:
        return self.once(self.sum(value, dims) / self.count(dims))

    def count(self, dims: Collection[int]) -> Size:
        return product(self.sizes[dim] for dim in dims)

    def reduce(self, combine: Combine, value: Value, dims: Collection[int]) -> Value:
        over, kept = self._over_and_kept(dims)
        if not over:
            return value
        if self._are_long_columns(over, kept):
            return self._reduce_columns(combine, value, over, kept)
        if self._are_few_long_rows(over, kept):
            cut = Cut.of(over, self._pieces_for_rows(over, kept), may_overhang=True)
            if cut.pieces and cut.within:
                terms = cut(value, identity(combine, value.dtype))
                value, over = self._reduce_rows(combine, terms, cut.within, [*kept, *cut.pieces]), cut.pieces
        return self._reduce_rows(combine, value, over, kept)

    def scan(self, combine: Running, value: Value, dim: int) -> Value:
        return Scan(value.dtype, self._axes[dim].index, value, combine) if dim in self._axes else value

    def has_few_long_rows(self, dims: Collection[int]) -> bool:
        over, kept = self._over_and_kept(dims)
        return hint(points(kept)) < self._target.busy_rows and hint(points(over)) >= LONG_ROW

    def moments(self, x: Value, dims: Collection[int]) -> tuple[Value, Value]:
        """The mean, and the sum of squared distances from it. A large mean cannot ruin the second."""
        over, kept = self._over_and_kept(dims)
        if over and not self._target.is_host:
            if self._are_long_columns(over, kept):
                cut = Cut.of(over, self._chunks(over, kept))
                if cut.pieces and 1 < hint(points(cut.within)) <= LONGEST_SHIFTED_SUM:
                    return self._moments_in_one_pass(x, cut, kept, [*cut.pieces, *kept])
            elif self._are_few_long_rows(over, kept):
                short_enough = hint(points(over)) // LONGEST_SHIFTED_SUM * 2
                cut = Cut.of(over, max(self._pieces_for_rows(over, kept), short_enough))
                if cut.pieces and 1 < hint(points(cut.within)) <= LONGEST_SHIFTED_SUM:
                    return self._moments_in_one_pass(x, cut, kept, [*kept, *cut.pieces])
        centre = self.mean(x, dims)
        return centre, self.sum((x - centre) * (x - centre), dims)

    def _moments_in_one_pass(
        self, x: Value, cut: Cut, kept: list[Axis], layout: list[Axis]
    ) -> tuple[Value, Value]:
        """Each piece is summed around a typical element of its own, and they are joined by Chan's formula."""
        x, length = cut(x), points(cut.within)
        typical = _median_of_three(x, cut.within)
        offset = x - typical
        total, squares = (Reduce(x.dtype, v, "add", frozenset(cut.within)) for v in (offset, offset * offset))
        means = self._spill(typical + total / length, layout)
        spreads = self._spill(apply("maximum", squares - total * total / length, 0), layout)
        centre = self.once(self._reduce_rows("add", means, cut.pieces, kept) / points(cut.pieces))
        around_centre = spreads + (means - centre) * (means - centre) * length
        return centre, self._reduce_rows("add", around_centre, cut.pieces, kept)

    def _over_and_kept(self, dims: Collection[int]) -> tuple[list[Axis], list[Axis]]:
        over = [axis for dim, axis in self._axes.items() if dim in dims]
        return over, [axis for axis in self._axes.values() if axis not in over]

    def _keeps_the_innermost(self, kept: list[Axis]) -> bool:
        return bool(kept) and kept[-1] is [*self._axes.values()][-1]

    def _are_long_columns(self, over: list[Axis], kept: list[Axis]) -> bool:
        return self._keeps_the_innermost(kept) and hint(points(over)) > SHORT_COLUMN

    def _are_few_long_rows(self, over: list[Axis], kept: list[Axis]) -> bool:
        """Whether the rows are too few to share out, so that pieces of each must be reduced first."""
        are_few = hint(points(kept)) < self._target.busy_rows
        return not self._keeps_the_innermost(kept) and are_few and hint(points(over)) >= LONG_ROW

    def _pieces_for_rows(self, over: list[Axis], kept: list[Axis]) -> int:
        wanted = max(self._target.busy_chunks, TOO_FEW * self._target.busy_rows)
        return min(-(-wanted // hint(points(kept))), hint(points(over)) // SHORTEST_PIECE)

    def _chunks(self, over: list[Axis], kept: list[Axis]) -> int:
        rows, batch = hint(points(over)), hint(points(axis for axis in kept if self._outside(axis, over)))
        fewest_rows, most_rows = CHUNK_ROWS
        busy = max(self._target.busy_chunks // batch, 2)
        return min(busy * max(-(-(rows // most_rows) // busy), 1), rows // fewest_rows)

    def _reduce_rows(self, combine: Combine, value: Value, over: list[Axis], kept: list[Axis]) -> Value:
        return self._spill(Reduce(value.dtype, value, combine, frozenset(over)), kept)

    def _reduce_columns(self, combine: Combine, value: Value, over: list[Axis], kept: list[Axis]) -> Value:
        chunk = Axis(-1, count := self._chunks(over, kept))
        partials = self._temporary(value.dtype, [chunk, *kept])
        how = Partial(combine, frozenset(over), count, points(kept))
        self._launch(Store(partials, row_major(kept), value, how))
        each_chunk = Load(value.dtype, row_major([chunk, *kept]), partials)
        return self._reduce_rows(combine, each_chunk, [chunk], kept)

    def _outside(self, axis: Axis, others: list[Axis]) -> bool:
        loops = [*self._axes.values()]
        return loops.index(axis) < loops.index(others[-1])

    def _spill(self, value: Value, axes: list[Axis]) -> Value:
        parameter = self._temporary(value.dtype, axes)
        self._launch(Store(parameter, row_major(axes), value))
        return Load(value.dtype, row_major(axes), parameter)

    def _buffer(self, dtype: DType, dims: Collection[int], strides: Sizes | None = None) -> Buffer:
        sizes = tuple(size if dim in dims else 1 for dim, size in enumerate(self.sizes))
        return Buffer(dtype, self._device, sizes, strides or dense_strides(sizes, self.order))

    def _index(self, buffer: Buffer, dims: Collection[int]) -> Index:
        return affine((axis.index, buffer.strides[dim]) for dim, axis in self._axes.items() if dim in dims)

    def _temporary(self, dtype: DType, axes: list[Axis]) -> Parameter:
        return self._parameter(Buffer(dtype, self._device, (points(axes),), (1,)))

    def _parameter(self, buffer: Buffer) -> Parameter:
        return self._parameters.setdefault(buffer, Parameter(len(self._parameters), buffer.dtype))

    def _launch(self, store: Store) -> None:
        kernel, numbers = canonical([store])
        buffers = list(self._parameters)
        self._emit(kernel, tuple(buffers[number] for number in numbers))


def _median_of_three(x: Value, axes: list[Axis]) -> Value:
    """Returns the median of the first element, the last, and one between."""
    last = [axis.extent - 1 for axis in axes]
    places = [0] * len(axes), [end // 2 if isinstance(end, int) else 1 for end in last], last
    a, b, c = (Rewrite({axis: affine((), n) for axis, n in zip(axes, at, strict=True)})(x) for at in places)
    return apply("maximum", apply("minimum", a, b), apply("minimum", apply("maximum", a, b), c))
