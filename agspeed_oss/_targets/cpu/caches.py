"""Finds how much of each data cache one core has."""

from __future__ import annotations

from functools import cache
from pathlib import Path

# Always the same core, wherever we run: the size of a block decides the order of a sum.
FIRST_CORE = Path("/sys/devices/system/cpu/cpu0")
USUAL_BYTES = {1: 32 << 10, 2: 1 << 20}
PLAUSIBLE_BYTES = {1: range(16 << 10, 257 << 10), 2: range(128 << 10, 9 << 20)}  # hypervisors invent some


@cache
def cache_bytes(level: int) -> int:
    """Returns the size of L1 or L2, or a usual one where Linux does not tell."""
    try:
        size = _read_size(level)
    except (OSError, ValueError, KeyError, ZeroDivisionError):
        size = 0
    return size if size in PLAUSIBLE_BYTES[level] else USUAL_BYTES[level]


def _read_size(level: int) -> int:
    for folder in FIRST_CORE.glob("cache/index*"):
        if int(_text(folder / "level")) == level and _text(folder / "type") != "Instruction":
            size = _text(folder / "size")
            # torch runs one thread on each core, so a core's other hardware threads take no share.
            cores = _cpus(folder / "shared_cpu_map") // _cpus(FIRST_CORE / "topology/thread_siblings")
            return (int(size[:-1]) << {"K": 10, "M": 20}[size[-1:]]) // cores
    return 0


def _cpus(mask: Path) -> int:
    return int(_text(mask).replace(",", ""), 16).bit_count()


def _text(path: Path) -> str:
    return path.read_text().strip()
