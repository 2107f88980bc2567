"""Online softmax: a sum shares its maximum's pass over a long row, and is rescaled as the maximum grows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from .ir.plan import Sweep
from .ir.values import Reduce, apply


def with_online_sums(sweeps: Sequence[Sweep]) -> Iterator[tuple[Sweep, dict[Reduce, Reduce]]]:
    """Yields each sweep that is still needed, and for some of its maxima, the later sum it takes over."""
    pending = {reduction for sweep in sweeps for reduction in sweep.reductions}
    for sweep in sweeps:
        reductions = tuple(reduction for reduction in sweep.reductions if reduction in pending)
        sums = {r: _sum_of_weights(r) for r in reductions if r.combine == "maximum" and r.dtype.is_float}
        online = {largest: total for largest, total in sums.items() if total in pending}
        pending -= set(online.values())
        if reductions or sweep.stores:
            yield Sweep(reductions, sweep.stores, sweep.scans), online


def _sum_of_weights(largest: Reduce) -> Reduce:
    """Values are interned, so if the kernel has this sum, it is this very object."""
    return Reduce(largest.dtype, apply("exp", largest.source - largest), "add", largest.over)
