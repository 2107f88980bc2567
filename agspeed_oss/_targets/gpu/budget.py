"""Picks the kernels to autotune, within a budget: each candidate is a binary to compile at a cold start."""

from __future__ import annotations

from collections.abc import Sequence

from .tiling import Config, Tiling

MOST_BINARIES = 128  # for a program, unless it has more kernels than that
LEAST_SHARE = 1 / 100  # of the program's traffic; the best tile for a lesser kernel would go unnoticed


def configurations(tilings: Sequence[Tiling], warp_size: int) -> list[list[Config]]:
    """Returns each kernel's configurations to compile. The kernels that move the most bytes come first."""
    traffic = [tiling.plan.kernel.traffic for tiling in tilings]
    wishes = [tiling.candidates(warp_size) for tiling in tilings]
    # A GEMM is here because it won with its best tile, so it keeps all of them.
    granted = [wish if each.plan.columns else wish[:1] for each, wish in zip(tilings, wishes, strict=True)]
    spare = MOST_BINARIES - len(tilings)
    for n in sorted(range(len(tilings)), key=traffic.__getitem__, reverse=True):
        if len(wishes[n]) - 1 <= spare and traffic[n] >= LEAST_SHARE * sum(traffic):
            granted[n], spare = wishes[n], spare - (len(wishes[n]) - 1)
    return granted
