"""The vocabulary in which lowering rules are written: load, compute, reduce, store."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

import torch

from ..ir.dtypes import DType
from ..ir.index import ZERO, Axis, Index, affine, points, row_major
from ..ir.kernel import Kernel, Partial, Store, canonical
from ..ir.program import Buffer, View
from ..ir.sizes import Size, hint, product
from ..ir.values import Combine, Load, Operand, Parameter, Reduce, Rewrite, Value, inside, where
from ..target import target_of
from .layout import Sizes, dense_strides

Emit = Callable[[Kernel, tuple[Buffer, ...]], None]

SHORT_COLUMN = 32  # up to here, partial sums would cost more than they save
CHUNK_ROWS = (16, 1024)  # fewer make the partial sums too large; more lose precision in one running sum
LONG_ROW = 16384


class Nest:
    """Loops over one shape. Each `store`, and each reduction, emits a kernel for the fuser to combine."""

    def __init__(self, sizes: Sizes, order: Sequence[int], device: torch.device, emit: Emit) -> None:
        self.sizes = sizes
        self._order = order
        self._device = device
        self._target = target_of(device)
        self._emit = emit
        self._axes = {dim: Axis(dim, sizes[dim]) for dim in order if sizes[dim] != 1}
        self._parameters: dict[Buffer, Parameter] = {}

    @property
    def coordinates(self) -> list[Index]:
        return [self._axes[dim].index if dim in self._axes else ZERO for dim in range(len(self.sizes))]

    def split(self, dim: int, outer: Size, inner: Size) -> Nest:
        """The same loops, with one dimension as two."""
        order = [d + (d > dim) for d in self._order]
        order.insert(order.index(dim) + 1, dim + 1)
        return Nest(
            (*self.sizes[:dim], outer, inner, *self.sizes[dim + 1 :]), order, self._device, self._emit
        )

    def others(self, dims: Collection[int]) -> list[int]:
        return [dim for dim in range(len(self.sizes)) if dim not in dims]

    def load(self, view: View, dims: Iterable[int] | None = None) -> Value:
        """The view's element, widened. It lies along `dims`, or is broadcast from the right."""
        coordinates = self.coordinates
        if dims is not None:
            return self.load_at(view, [coordinates[dim] for dim in dims])
        padded = [ZERO] * len(view.sizes) + coordinates  # `copy` takes a source with extra leading ones
        return self.load_at(view, padded[len(coordinates) :])

    def load_at(self, view: View, coordinates: Sequence[Index], outside: Operand | None = 0) -> Value:
        """The view's element, or `outside` where a coordinate leaves its window. None lets it be anything."""
        dims = zip(coordinates, view.sizes, view.strides, strict=True)
        index = affine(((at, stride) for at, size, stride in dims if size != 1), view.offset)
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
        sizes = tuple(size if dims is None or dim in dims else 1 for dim, size in enumerate(self.sizes))
        buffer = Buffer(dtype, self._device, sizes, strides or dense_strides(sizes, self._order))
        spanned = (dim for dim in self._axes if sizes[dim] != 1)
        index = affine((self._axes[dim].index, buffer.strides[dim]) for dim in spanned)
        self._launch(Store(self._parameter(buffer), index, value.to(dtype)))
        return buffer.whole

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
        over = [axis for dim, axis in self._axes.items() if dim in dims]
        kept = [axis for dim, axis in self._axes.items() if dim not in dims]
        if not over:
            return value
        length = hint(points(over))
        if kept and kept[-1] is [*self._axes.values()][-1]:
            if length > SHORT_COLUMN:
                return self._reduce_columns(combine, value, over, kept)
        elif length >= LONG_ROW and hint(points(kept)) < self._target.busy_rows:
            return self._reduce_long_rows(combine, value, over, kept)
        return self._reduce_rows(combine, value, over, kept)

    def _reduce_rows(self, combine: Combine, value: Value, over: list[Axis], kept: list[Axis]) -> Value:
        return self._spill(Reduce(value.dtype, value, combine, frozenset(over)), kept)

    def _reduce_long_rows(self, combine: Combine, value: Value, over: list[Axis], kept: list[Axis]) -> Value:
        """Too few rows to share out, so reduce pieces of each row first."""
        pieces, *rest = over
        if isinstance(pieces.extent, int):
            most = min(self._target.busy_chunks, hint(points(over)) // 1024)
            count = max(n for n in range(1, most + 1) if pieces.extent % n == 0)
            if 1 < count < pieces.extent:
                outer, inner = Axis(-1, count), Axis(-2, pieces.extent // count)
                value = Rewrite({pieces: row_major([outer, inner])})(value)
                pieces, rest = outer, [inner, *rest]
        if rest:
            value = self._reduce_rows(combine, value, rest, [*kept, pieces])
        return self._reduce_rows(combine, value, [pieces], kept)

    def _reduce_columns(self, combine: Combine, value: Value, over: list[Axis], kept: list[Axis]) -> Value:
        rows, batch = hint(points(over)), hint(points(axis for axis in kept if self._outside(axis, over)))
        fewest_rows, most_rows = CHUNK_ROWS
        count = min(max(self._target.busy_chunks // batch, rows // most_rows, 2), rows // fewest_rows)
        chunk = Axis(-1, count)
        partials = self._temporary(value.dtype, [chunk, *kept])
        self._launch(
            Store(partials, row_major(kept), value, Partial(combine, frozenset(over), count, points(kept)))
        )
        return self._reduce_rows(
            combine, Load(value.dtype, row_major([chunk, *kept]), partials), [chunk], kept
        )

    def _outside(self, axis: Axis, others: list[Axis]) -> bool:
        loops = [*self._axes.values()]
        return loops.index(axis) < loops.index(others[-1])

    def _spill(self, value: Value, axes: list[Axis]) -> Value:
        parameter = self._temporary(value.dtype, axes)
        self._launch(Store(parameter, row_major(axes), value))
        return Load(value.dtype, row_major(axes), parameter)

    def _temporary(self, dtype: DType, axes: list[Axis]) -> Parameter:
        return self._parameter(Buffer(dtype, self._device, (points(axes),), (1,)))

    def _parameter(self, buffer: Buffer) -> Parameter:
        return self._parameters.setdefault(buffer, Parameter(len(self._parameters), buffer.dtype))

    def _launch(self, store: Store) -> None:
        kernel, numbers = canonical([store])
        buffers = list(self._parameters)
        self._emit(kernel, tuple(buffers[number] for number in numbers))
