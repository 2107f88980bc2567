"""Cuts a fused GEMM's work into chunks that suit its tiles: bands of rows, or parts of its depth."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from ..ir.dtypes import DType
from ..ir.index import Axis, affine, points
from ..ir.kernel import Kernel, Partial, Store, canonical
from ..ir.plan import band_of
from ..ir.program import Buffer, Launch
from ..ir.sizes import hint
from ..ir.values import Load, Parameter, Rewrite, Value
from ..schedule import Refusal

BUSY_TILES = 128  # about one for each multiprocessor of a large GPU
TILE_ROWS, NARROW_TILE, WIDE_TILE = 128, 64, 256  # a tile is wide where a narrow one would repeat a prologue
SHORTEST_DEPTH = 1024  # of a part, whose main loop must outweigh its stores
MOST_PARTS = 16


def bands_of(gemm: Kernel) -> int:
    """How many chunks a column reduction in its epilogue should have. A kernel's usual ones are too short."""
    dot = gemm.dots[0]
    return max(-(-hint(points(dot.left.axes - dot.over)) // band_of(gemm)), 2)  # one point would be no axis


def rechunk(launch: Launch, finishers: Sequence[Launch], chunks: int) -> list[Launch] | Refusal:
    """Gives a launch's partial stores that many chunks. Returns it, and then the new `finishers`.

    Those are all the kernels that read its partial results.
    """
    kernel = launch.kernel
    partials = {b: s.partial for b, s in zip(launch.writes, kernel.stores, strict=True) if s.partial}
    buffers = {old: replace(old, sizes=(chunks * how.stride,)) for old, how in partials.items()}

    def launching(old: Launch, stores: Iterable[Store]) -> Launch:
        return Launch(Kernel(tuple(stores)), tuple(buffers.get(b, b) for b in old.buffers), old.origins)

    stores = (
        replace(s, partial=replace(s.partial, chunks=chunks)) if s.partial else s for s in kernel.stores
    )
    found = [launching(launch, stores)]
    for finisher in finishers:
        if not (chunk := _axis_of_chunks(finisher, partials)):
            return Refusal("the kernel that combines the partial results does other work along their chunks")
        rewrite = Rewrite({chunk: Axis(chunk.number, chunks).index})
        found.append(launching(finisher, (store.rewritten(rewrite) for store in finisher.kernel.stores)))
    return found


def _axis_of_chunks(finisher: Launch, partials: Mapping[Buffer, Partial]) -> Axis | None:
    """Returns the axis along which it combines these partial results, if it does nothing else along that."""
    kernel = finisher.kernel
    loads = {v: how for v in kernel.loads if (how := partials.get(finisher.buffers[v.parameter.number]))}
    chunk, *others = frozenset().union(*kernel.row_sets) or [None]
    only_combines = (
        chunk
        and not others
        and loads.keys() == {value for value in kernel.values if chunk in value.axes}
        and all((chunk.extent, v.index.stride(chunk)) == (how.chunks, how.stride) for v, how in loads.items())
        and all(reduction.source in loads for reduction in kernel.reductions)
        and not any(chunk in store.axes for store in kernel.stores)
    )
    return chunk if only_combines else None


def split_depth(gemm: Launch, tile_columns: int) -> tuple[Launch, ...]:
    """Where a result has too few tiles to fill a GPU, as a weight's gradient has, parts of its sum are tasks.

    The parts stay in fp32, and a second kernel adds them in order. So the result is still rounded only once.
    """
    (store,), (dot,), (result,) = gemm.kernel.stores, gemm.kernel.dots, gemm.writes
    rows, columns = (hint(points(operand.axes - dot.over)) for operand in dot.operands)
    tiles = -(-rows // TILE_ROWS) * -(-columns // tile_columns)
    count = min(BUSY_TILES // tiles, hint(points(dot.over)) // SHORTEST_DEPTH, MOST_PARTS)
    if count < 2 or store.value is not dot.to(result.dtype):
        return (gemm,)
    stride = result.whole.span
    buffers = [*gemm.buffers, Buffer(DType.F32, result.device, (count * stride,), (1,))]
    parts = Parameter(len(gemm.buffers), DType.F32)
    each: list[Value] = [Load(DType.F32, affine([(store.index, 1)], n * stride), parts) for n in range(count)]
    halves = (
        Store(parts, store.index, dot, Partial("add", dot.over, count, stride)),
        Store(store.parameter, store.index, reduce(Value.__add__, each).to(result.dtype)),
    )
    kernels = (canonical([half]) for half in halves)
    return tuple(
        Launch(kernel, tuple(buffers[n] for n in numbers), gemm.origins) for kernel, numbers in kernels
    )
