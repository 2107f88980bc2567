"""The scheduler: finds a kernel's loop nest, or says why it has none.

The fuser proposes kernels and this module alone decides which are legal, for both back ends.
"""

from dataclasses import dataclass
from functools import lru_cache

from .ir.index import Axis, in_order, points
from .ir.kernel import Kernel, Scatter, Store, footprint, is_contiguous
from .ir.plan import Plan, Sweep
from .ir.sizes import exact_quotient, hint, provably_at_most
from .ir.values import Dot, Reduce, Value, topological
from .online import with_online_sums

MOST_VALUES = 400  # keeps compile times and register pressure in hand
MOST_PARAMETERS = 40
LONGEST_BANDED_ROW = 8192  # a GPU keeps the row, and a partial sum for each of its columns, in registers
WIDEST_GEMM_TILE = 512  # columns, all of whose accumulators are in registers at once
TYPICAL_VECTOR = 16
STRIDED_BYTES = 16  # what one such element costs, in bytes of contiguous traffic


@dataclass(frozen=True)
class Refusal:
    reason: str


@lru_cache(maxsize=8192)
def schedule(kernel: Kernel) -> Plan | Refusal:
    if len(kernel.values) > MOST_VALUES or len(kernel.parameters) > MOST_PARAMETERS:
        return Refusal("the kernel would be too large")
    if any(store.scatter for store in kernel.stores):
        store, *others = kernel.stores
        if others or kernel.row_sets or not store.scatter:
            return Refusal("a scatter shares its loops with nothing")
        return _scattering(kernel, store, store.scatter)
    if any(len(scan.index.terms) != 1 for scan in kernel.scans):
        return Refusal("a scan would run over several axes")
    column_reductions = {(s.partial.across, s.partial.chunks) for s in kernel.stores if s.partial}
    if len(kernel.row_sets) > 1 or len(column_reductions) > 1:
        return Refusal("reductions run over different axes")
    reduced: frozenset[Axis] = next(iter(kernel.row_sets), frozenset())
    across, chunks = next(iter(column_reductions), (frozenset(), None))

    if kernel.dots:
        return _multiplying(kernel, reduced, across, chunks)

    everything = frozenset(kernel.axes)
    for store in kernel.stores:
        if store.axes != everything and (store.partial or store.axes != everything - reduced):
            return Refusal("a store is neither per element nor per row")
    if across & reduced:
        return Refusal("an axis is reduced both within rows and across them")
    if across and not provably_at_most(points(reduced), LONGEST_BANDED_ROW):
        return Refusal("rows may be too long to reduce both ways at once")

    lane = _most_contiguous(kernel, reduced if across and reduced else everything - across)
    outer = [axis for axis in kernel.axes if axis not in reduced and axis is not lane]
    inner = sorted((axis for axis in kernel.axes if axis in reduced), key=lambda axis: axis is lane)
    return Plan(
        kernel,
        batch=tuple(axis for axis in outer if across and axis not in across),
        rows=tuple(axis for axis in outer if not across or axis in across),
        reduced=tuple(inner),
        lane=lane,
        chunks=chunks,
        sweeps=_sweeps(kernel, reduced),
        closing=tuple(store for store in kernel.stores if store.axes.isdisjoint(reduced)),
    )


def _scattering(kernel: Kernel, store: Store, scatter: Scatter) -> Plan:
    """Plans a scatter, whose batch axes are those that lie outside the computed position in the result."""
    batch = tuple(axis for axis in kernel.axes if exact_quotient(store.index.stride(axis), scatter.stride))
    lane = _most_contiguous(kernel, frozenset(kernel.axes).difference(batch))
    # What is read most is read once: the axes along which it repeats go innermost.
    streamed = max(kernel.loads, key=footprint).axes if kernel.loads else frozenset()
    rows = sorted((a for a in kernel.axes if a not in (*batch, lane)), key=lambda a: a not in streamed)
    return Plan(kernel, batch, tuple(rows), reduced=(), lane=lane, chunks=None, sweeps=(), closing=(store,))


def _multiplying(
    kernel: Kernel, reduced: frozenset[Axis], across: frozenset[Axis], chunks: int | None
) -> Plan | Refusal:
    """Plans GEMMs that share their rows and columns, with elementwise prologues and one epilogue."""
    dots, depth = kernel.dots, kernel.depth
    rows, columns = (operand.axes - depth for operand in dots[0].operands)
    are_apart = rows and columns and rows.isdisjoint(columns) and rows | columns | depth == {*kernel.axes}
    if not are_apart or any((d.left.axes, d.right.axes) != (rows | d.over, columns | d.over) for d in dots):
        return Refusal("the GEMMs and their epilogue do not have the same rows and columns")
    prologues = topological(operand for dot in dots for operand in dot.operands)
    if kernel.scans or any(isinstance(value, Dot | Reduce) for value in prologues):
        return Refusal("a GEMM cannot wait for a scan, a reduction or another GEMM")
    if reduced and (reduced != columns or across == depth):
        return Refusal("an epilogue can reduce only whole rows")

    def fits(store: Store) -> bool:
        if across == depth:  # each part has its share of the GEMM, and of sums of the left operand
            is_a_sum = store.partial and store.partial.combine == "add" and len(dots) == 1
            is_of_left = store.index.axes == rows and store.value.axes == rows | depth
            return bool(is_a_sum) and (
                is_of_left or (store.value, store.index.axes) == (dots[0], rows | columns)
            )
        if store.partial:
            return (across, store.index.axes) == (rows, columns) and store.value.axes <= store.axes
        return store.axes in (rows | columns, (rows | columns) - reduced) and store.value.axes <= store.axes

    if not all(map(fits, kernel.stores)):
        return Refusal("a store is neither per element, per row nor per column")
    sweeps = _sweeps(kernel, reduced)
    is_one_pass = not chunks and len([*with_online_sums(sweeps)]) == 1
    if not (is_one_pass or provably_at_most(points(reduced), WIDEST_GEMM_TILE)):
        return Refusal("rows may be too long for one tile, and a second pass would repeat the GEMM")
    closing = tuple(store for store in kernel.stores if store.axes.isdisjoint(reduced))
    along = in_order(columns)
    return Plan(
        kernel, (), in_order(rows), in_order(reduced), along[-1], chunks, sweeps, closing, columns=along
    )


def _most_contiguous(kernel: Kernel, allowed: frozenset[Axis]) -> Axis | None:
    def waste(axis: Axis) -> float:
        # Lanes that are not neighbours in memory move one at a time, whatever their width.
        strided = (a for a in kernel.accesses if not is_contiguous(a, axis))
        moved = (a.index.axes if isinstance(a, Store) and a.partial else a.axes for a in strided)
        scattered = sum(hint(points(axes)) * STRIDED_BYTES for axes in moved)
        idle_lanes = max(1.0, TYPICAL_VECTOR / max(hint(axis.extent), 1))
        return (kernel.traffic + scattered) * idle_lanes

    return min((axis for axis in reversed(kernel.axes) if axis in allowed), key=waste, default=None)


def _sweeps(kernel: Kernel, reduced: frozenset[Axis]) -> tuple[Sweep, ...]:
    """Do each reduction and store in the first sweep that has what it needs."""
    needs: dict[Value, int] = {}
    for value in kernel.values:
        needs[value] = max((needs[operand] for operand in value.operands), default=0)
        needs[value] += isinstance(value, Reduce)
    sweeps = (
        Sweep(
            tuple(reduction for reduction in kernel.reductions if needs[reduction.source] == number),
            tuple(store for store in kernel.stores if store.axes & reduced and needs[store.value] == number),
            tuple(scan for scan in kernel.scans if needs[scan] <= number),
        )
        for number in range(max(needs.values()) + 1)
    )
    return tuple(sweep for sweep in sweeps if sweep.reductions or sweep.stores)
