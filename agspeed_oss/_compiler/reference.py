"""Computes what a kernel computes, one ATen op at a time. A value is a tensor with a dimension per axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .ir.index import Axis, Index, in_order
from .ir.kernel import Kernel, Scatter, Store
from .ir.values import (
    Apply,
    Bernoulli,
    Cast,
    Checked,
    Constant,
    Dot,
    Inside,
    Load,
    Position,
    Reduce,
    Scan,
    Value,
    identity,
    topological,
)
from .lower.layout import TORCH_DTYPES
from .philox import random_bits
from .routine import Sizes

SLICE_POINTS = 1 << 17  # no temporary exceeds 1 MB, above which a GPU's allocator reserves 20 MB
ROUNDINGS = 64  # how far a routine or a reordered sum may stray, in units of the last place
TENSOR_CORE_DEPTH = 16  # after so many products it truncates its sum, so the errors all lie to one side

_RENAMED: dict[str, Callable[..., Tensor]] = {
    **{"and": torch.bitwise_and, "or": torch.bitwise_or, "xor": torch.bitwise_xor, "not": torch.bitwise_not},
    "rint": torch.round,
    **{f"fast_{name}": getattr(torch, name) for name in ("exp", "erf")},
}
_REDUCTIONS: dict[str, Any] = {"add": torch.sum, "maximum": torch.amax, "minimum": torch.amin}
_SCANS: dict[str, Any] = {"add": torch.cumsum, "mul": torch.cumprod, "logaddexp": torch.logcumsumexp}


def slices(kernel: Kernel, tensors: Sequence[Tensor], sizes: Sizes) -> list[Slice]:
    """Cuts one launch along an axis that nothing is reduced over."""
    free = [axis for axis in kernel.axes if not any(axis in axes for axes in kernel.reduced_sets)]
    return Slice(kernel, tensors, sizes).cut(free)


def comparisons(
    kernel: Kernel, tensors: Sequence[Tensor], sizes: Sizes, noise: torch.Generator, most: int | None
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yields parts of what a launch stored, each with what it should be, exactly and with `noise`.

    With `most`, only that many slices are looked at, spread from the first to the last.
    """
    parts = slices(kernel, tensors, sizes)
    if most and len(parts) > most:
        parts = [parts[n * (len(parts) - 1) // (most - 1)] for n in range(most)]
    for part in parts:
        yield from part.comparisons(noise)


class Slice:
    """A slice is the part of a launch that lies in some ranges of its axes."""

    def __init__(
        self, kernel: Kernel, tensors: Sequence[Tensor], sizes: Sizes, part: dict[Axis, range] | None = None
    ) -> None:
        self.kernel = kernel
        self._tensors = dict(zip(kernel.parameters, tensors, strict=True))
        self._number = sizes
        self._device = tensors[0].device
        self.ranges = {axis: range(self._number(axis.extent)) for axis in kernel.axes} | (part or {})

    def shape(self, axes: Iterable[Axis]) -> list[int]:
        return [len(along) if axis in axes else 1 for axis, along in self.ranges.items()]

    def cut(self, axes: Iterable[Axis]) -> list[Slice]:
        """Cuts the slice along the longest of these axes."""
        axis = max(axes, key=lambda axis: len(self.ranges[axis]), default=None)
        if axis is None:
            return [self]
        largest = [
            self.ranges.keys() - self.kernel.depth,
            *(store.value.axes for store in self.kernel.stores),
        ]
        return self._cut_along(axis, max(map(self._points, largest)))

    def _points(self, axes: Iterable[Axis]) -> int:
        return torch.Size(self.shape(axes)).numel()

    def _cut_along(self, axis: Axis, points: int) -> list[Slice]:
        """`points` is the size of the largest value that the pieces share out."""
        along, tensors = self.ranges[axis], list(self._tensors.values())
        step = max(SLICE_POINTS * len(along) // max(points, 1), 1)
        return [
            Slice(self.kernel, tensors, self._number, self.ranges | {axis: along[start : start + step]})
            for start in range(0, len(along), step)
        ]

    def comparisons(self, noise: torch.Generator) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """A large slice is cut once more, across what its stores accumulate. The pieces are combined."""
        partials = {n: s.accumulation for n, s in enumerate(self.kernel.stores) if s.accumulation}
        across = [
            axis
            for axis in self.ranges
            if all(axis in partial.across for partial in partials.values())
            and not any(axis in axes for axes in self.kernel.row_sets)
            and (partials or axis not in self.kernel.depth)
        ]
        totals: dict[int, tuple[Tensor, Tensor, Tensor]] = {}
        for piece in self.cut(across):
            triples = zip(piece.found(), piece.expected(), piece.expected(noise), strict=True)
            for n, (found, exact, blurred) in enumerate(triples):
                if n not in partials:
                    yield found, exact, blurred
                    continue
                if exact.is_floating_point():  # all to one side, or the pieces' errors could cancel by luck
                    blurred = exact + (blurred - exact).abs()
                if n in totals:
                    combine = getattr(torch, partials[n].combine)
                    exact, blurred = combine(exact, totals[n][1]), combine(blurred, totals[n][2])
                totals[n] = found, exact, blurred
        yield from totals.values()

    def expected(self, noise: torch.Generator | None = None) -> list[Tensor]:
        """What each store should leave. With `noise`, every rounding errs at random by as much as it may."""
        values = self._evaluate(
            [operand for store in self.kernel.stores for operand in store.operands], noise
        )

        def stored(store: Store) -> Tensor:
            result, partial = values[store.value], store.partial
            if store.scatter:
                return self._scatter(store, store.scatter, values[store.scatter.position], result, noise)
            if partial and not (isinstance(store.value, Dot) and store.value.over == partial.across):
                result = self._reduce(partial.combine, result, partial.across, noise)
            return result.expand(self.shape(store.index.axes))

        return [stored(store) for store in self.kernel.stores]

    def found(self) -> list[Tensor]:
        """What each store did leave. Chunks are combined, since a column reduction cuts them as it likes."""

        def left(store: Store) -> Tensor:
            copies = self._destination(store)
            if store.partial:
                return _REDUCTIONS[store.partial.combine](copies, 0).to(copies.dtype)
            return copies if store.scatter else copies[0]

        return [left(store) for store in self.kernel.stores]

    def write(self) -> None:
        """Do the kernel's work in its place."""
        for store, result in zip(self.kernel.stores, self.expected(), strict=True):
            copies = self._destination(store)
            if store.partial:
                copies.copy_(self._compute(identity(store.partial.combine, store.value.dtype), [], None))
            (copies if store.scatter else copies[0]).copy_(result)

    def _evaluate(self, roots: Sequence[Value], noise: torch.Generator | None) -> dict[Value, Tensor]:
        """A `Dot` evaluates its own operands, a part of its depth at a time."""
        hidden = self.kernel.depth.difference(*(root.axes for root in roots))
        shown = (value for value in topological(roots) if value.axes.isdisjoint(hidden))
        needs = {value: () if isinstance(value, Dot) else value.operands for value in shown}
        values: dict[Value, Tensor] = {}
        uses = Counter([*roots, *(operand for operands in needs.values() for operand in operands)])
        for value, operands in needs.items():
            values[value] = self._compute(value, [values[operand] for operand in operands], noise)
            for operand in operands:
                uses[operand] -= 1
                if not uses[operand]:
                    del values[operand]
        return values

    def _compute(self, value: Value, operands: list[Tensor], noise: torch.Generator | None) -> Tensor:
        dtype = TORCH_DTYPES[value.dtype]
        match value:
            case Constant():
                exact = torch.float64 if value.dtype.is_float else torch.int64
                result = torch.full(self.shape(()), value.number, dtype=exact, device=self._device)
            case Position(index=index):
                result = self._position(index, operands)
            case Inside(index=index):
                result = self._inside(index)
            case Load():
                result = self._load(value, operands)
            case Checked():
                result = operands[0]
            case Cast():
                result = operands[0]
                if value.dtype.is_float and value.dtype.bits <= value.source.dtype.bits:
                    result = _blurred(result, torch.finfo(dtype).eps, noise)
            case Reduce():
                result = self._reduce(value.combine, operands[0], value.over, noise)
            case Dot():
                result = self._dot(value, noise)
            case Scan():
                result = self._scan(value, operands[0], noise)
            case Bernoulli():
                seed, offset, position = operands
                result = random_bits(seed, offset, position, value.threads, value.vector) < value.limit
            case Apply(op=op):
                result = (_RENAMED.get(op) or getattr(torch, op))(*operands)
                if value.dtype.is_float and op != "where":
                    result = _blurred(result, ROUNDINGS * torch.finfo(dtype).eps, noise)
        return result.to(dtype)

    def _reduce(
        self, combine: str, terms: Tensor, over: frozenset[Axis], noise: torch.Generator | None
    ) -> Tensor:
        dims = [dim for dim, axis in enumerate(self.ranges) if axis in over]
        terms = terms.expand(torch.broadcast_shapes(terms.shape, self.shape(over)))
        result = _REDUCTIONS[combine](terms, dims, keepdim=True).to(terms.dtype)
        if noise and combine == "add" and terms.is_floating_point():
            # The error of a sum goes by the size of its terms, however much they cancel.
            scale = torch.linalg.vector_norm(terms, dim=dims, keepdim=True) + result.abs()
            result = result + (_blurred(scale, ROUNDINGS * torch.finfo(terms.dtype).eps, noise) - scale)
        return result

    def _dot(self, dot: Dot, noise: torch.Generator | None) -> Tensor:
        rows, columns, depth = (
            [dim for dim, axis in enumerate(self.ranges) if axis in axes]
            for axes in (dot.left.axes - dot.over, dot.right.axes - dot.over, dot.over)
        )
        longest = max(in_order(dot.over), key=lambda axis: len(self.ranges[axis]))
        result: Any = 0
        squares: Any = 0
        for piece in self._cut_along(longest, max(self._points(operand.axes) for operand in dot.operands)):
            values = piece._evaluate(dot.operands, noise)
            # TF32 holds a 16-bit float exactly, so the user's setting changes nothing here.
            left = _as_matrix(values[dot.left].float(), rows, depth)
            right = _as_matrix(values[dot.right].float(), depth, columns)
            result = result + left @ right
            if noise:
                squares = squares + left.square() @ right.square()
        if noise:
            share = max(ROUNDINGS, self._points(dot.over) / TENSOR_CORE_DEPTH) * torch.finfo(result.dtype).eps
            scale = squares.sqrt() + result.abs()
            result = result + (_blurred(scale, share, noise) - scale)
        shape, kept = self.shape(dot.axes), rows + columns
        result = result.view([shape[dim] for dim in kept] + [1] * (len(shape) - len(kept)))
        return result.movedim([*range(len(kept))], kept)

    def _scan(self, scan: Scan, terms: Tensor, noise: torch.Generator | None) -> Tensor:
        (dim,) = (dim for dim, axis in enumerate(self.ranges) if axis in scan.index.axes)
        terms = terms.expand(self.shape(scan.axes))
        result = _SCANS[scan.combine](terms, dim)
        if not noise or not terms.is_floating_point():
            return result
        share = ROUNDINGS * torch.finfo(terms.dtype).eps
        if scan.combine == "mul":  # the error grows with each factor
            return _blurred(result, share * terms.shape[dim] ** 0.5, noise)
        scale = terms.abs().cumsum(dim) if scan.combine == "add" else result.abs() + 1
        return result + (_blurred(scale, share, noise) - scale).nan_to_num(0, 0, 0)

    def _scatter(
        self, store: Store, scatter: Scatter, positions: Tensor, terms: Tensor, noise: torch.Generator | None
    ) -> Tensor:
        """Returns the scatter's result, with one more dimension in front for the positions."""
        extent = self._number(scatter.extent)
        kept, whole = self.shape(store.index.axes), self.shape(store.axes)
        width = torch.Size(kept).numel()
        rows = torch.where((positions >= 0) & (positions < extent), positions.long(), extent)  # one to spare
        places = (rows * width + torch.arange(width, device=self._device).view(kept)).expand(whole).flatten()

        def combined(terms: Tensor) -> Tensor:
            start = self._compute(identity(scatter.combine, store.value.dtype), [], None).flatten()
            how = _REDUCTIONS[scatter.combine].__name__
            result = start.repeat((extent + 1) * width)
            result.scatter_reduce_(0, places, terms.expand(whole).flatten(), how)
            return result.view(extent + 1, *kept)[:extent]

        result = combined(terms)
        if noise and scatter.combine == "add" and terms.is_floating_point():
            scale = combined(terms.abs())  # they are added one by one, in any order
            result = result + (_blurred(scale, ROUNDINGS * torch.finfo(terms.dtype).eps, noise) - scale)
        return result

    def _load(self, load: Load, looked_up: Sequence[Tensor]) -> Tensor:
        tensor = self._tensors[load.parameter]
        if load.index is load.index.flat:
            return self._view(tensor, load.index)
        span = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
        inside = self._inside(load.index)
        positions = torch.where(inside, self._position(load.index, looked_up), 0)
        return tensor.as_strided([span], [1])[positions].masked_fill(~inside, 0)

    def _destination(self, store: Store) -> Tensor:
        """Views what a store writes, with one more dimension in front for the chunks or the positions."""
        count = store.partial.chunks if store.partial else store.scatter.extent if store.scatter else 1
        count, stride = self._number((count, store.accumulation.stride if store.accumulation else 0))
        view = self._view(self._tensors[store.parameter], store.index)
        return view.as_strided([count, *view.shape], [stride, *view.stride()])

    def _view(self, tensor: Tensor, index: Index) -> Tensor:
        strides = [self._number(index.stride(axis)) for axis in self.ranges]
        skipped = sum(n * along.start for n, along in zip(strides, self.ranges.values(), strict=True))
        offset = tensor.storage_offset() + self._number(index.flat.offset) + skipped
        return tensor.as_strided(self.shape(index.axes), strides, offset)

    def _position(self, index: Index, looked_up: Sequence[Tensor] = ()) -> Tensor:
        position = torch.full(self.shape(()), self._number(index.flat.offset), device=self._device)
        for at, stride in zip(looked_up, index.lookups.values(), strict=True):
            position = position + at.long() * self._number(stride)
        for axis in index.flat.axes:
            steps = torch.arange(self.ranges[axis].start, self.ranges[axis].stop, device=self._device)
            position = position + steps.view(self.shape([axis])) * self._number(index.stride(axis))
        return position

    def _inside(self, index: Index) -> Tensor:
        inside = torch.ones(self.shape(()), dtype=torch.bool, device=self._device)
        for window in index.windows:
            position = self._position(window.position)
            inside = inside & (position >= 0) & (position < self._number(window.extent))
        return inside


def _as_matrix(tensor: Tensor, rows: list[int], columns: list[int]) -> Tensor:
    """All other dimensions have size 1."""
    in_front = tensor.movedim(rows + columns, [*range(len(rows + columns))])
    return in_front.reshape(in_front.shape[: len(rows)].numel(), in_front.shape[len(rows) :].numel())


def _blurred(tensor: Tensor, share: float, noise: torch.Generator | None) -> Tensor:
    """Moves each element by between half of that share and all of it, so that none is right by luck."""
    if noise is None or not tensor.is_floating_point():
        return tensor
    error = tensor.new_empty(tensor.shape).uniform_(-share / 2, share / 2, generator=noise)
    return tensor * error.add_(error.sign(), alpha=share / 2).add_(1)
