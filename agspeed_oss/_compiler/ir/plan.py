"""A plan is the loop nest of a kernel. Every target renders this one structure:

for batch, chunk:                     in parallel
    for rows of the chunk:            in parallel too, unless a store is partial
        for lane, if not reduced:     likewise
            for each sweep:
                for reduced: accumulate the sweep's reductions, do its stores
            do the closing stores

A scatter is alone in its kernel. Its batches have separate parts of the result, and its rows may meet.

A GEMM's result has rows and columns, and each `Dot` is a main loop inside them. If it has reductions, they
run over all of its columns.
"""

from dataclasses import dataclass

from .index import Axis
from .kernel import Kernel, Scatter, Store
from .values import Reduce, Scan


@dataclass(frozen=True)
class Sweep:
    """One pass over the reduced axes. It may use the results of the sweeps before it."""

    reductions: tuple[Reduce, ...]
    stores: tuple[Store, ...]
    scans: tuple[Scan, ...]  # those that it could compute, each after the ones that it depends on


@dataclass(frozen=True)
class Plan:
    kernel: Kernel
    batch: tuple[Axis, ...]  # kept apart by partial stores, or by a scatter
    rows: tuple[Axis, ...]
    reduced: tuple[Axis, ...]
    lane: Axis | None  # the most contiguous axis, along which vectors lie; None if there are no axes
    chunks: int | None  # fixed by the partial stores, if there are any
    sweeps: tuple[Sweep, ...]
    closing: tuple[Store, ...]
    overwrites: bool = False  # a closing store may go to the very element that was loaded
    columns: tuple[Axis, ...] = ()  # of a GEMM; the last is the lane

    @property
    def free_lane(self) -> Axis | None:
        """The lane axis, if it is not reduced and so may be cut into blocks."""
        return None if self.lane in self.reduced else self.lane

    @property
    def partial_stores(self) -> list[Store]:
        return [store for store in self.kernel.stores if store.partial]

    @property
    def scatter(self) -> Scatter | None:
        return self.kernel.stores[0].scatter

    @property
    def splits_depth(self) -> bool:
        """Whether the chunks are those of a GEMM's depth, and not of its rows."""
        return any(store.axes & self.kernel.depth for store in self.partial_stores)

    @property
    def family(self) -> str:
        if self.columns:
            return "gemm"
        if self.scatter:
            return "scatter"
        if self.chunks:
            return "row+column" if self.reduced else "column"
        return ("map", "row", "outer")[min(len(self.reduced), 2)]


def band_of(kernel: Kernel) -> int:
    """A GEMM's chunk is a multiple of this many points, so that no tile lies in two chunks.

    A tile that holds whole rows is the wider, and so the lower.
    """
    return 64 if kernel.reductions else 128
