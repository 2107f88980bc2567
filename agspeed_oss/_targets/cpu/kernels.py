"""Builds rendered kernels, and says how each may be cut into tasks."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache, partial

import torch

from agspeed_oss._compiler.ir.index import points
from agspeed_oss._compiler.ir.kernel import is_contiguous
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.ir.values import cost
from agspeed_oss._compiler.routine import BoundRoutine, Routine, Sizes
from agspeed_oss._compiler.target import BuiltKernel
from agspeed_oss._support import workers
from agspeed_oss._support.cache import Cache

from . import binaries
from .render import render
from .sharing import Family, families

FUNCTIONS_PER_BINARY = 5  # shares the cost of starting the compiler, and leaves work for every core

WHOLE = 2**40  # a span that no axis exceeds
TILE_SPAN = 64  # a multiple of every vector width
SERIAL_BELOW, THREADED_ABOVE = 2**13, 2**21  # work; between them, only a measurement can tell


@dataclass(frozen=True)
class Config:
    """A configuration is an argument of the kernel, so autotuning compiles nothing. None changes a bit."""

    threaded: bool
    tiled: bool = False

    def __str__(self) -> str:
        return ("threaded" if self.threaded else "serial") + f", {TILE_SPAN} lanes at a time" * self.tiled


class Settings(binaries.Structure):
    _fields_ = (
        *binaries.integers("chunks", "span", "threaded", "threads", "scatters", "batches", "rows", "lanes"),
        ("numbers", ctypes.POINTER(ctypes.c_double)),
    )


@cache
def _followed_by_symbols(count: int) -> type[Settings]:
    return type("Settings", (Settings,), {"_fields_": [("symbols", ctypes.c_int64 * count)]})


def precompile(plans: Mapping[str, Plan], cache: Cache) -> list[tuple[list[Family], Future[ctypes.CDLL]]]:
    shared = families({name: render(plan) for name, plan in plans.items()})
    count = -(-len(shared) // FUNCTIONS_PER_BINARY)
    groups = [shared[start::count] for start in range(count)]
    sources = ("\n".join(family.source for family in group) for group in groups)
    builds = [workers.start(binaries.load, source, [Settings], cache) for source in sources]
    return [*zip(groups, builds, strict=True)]


def build(plans: Mapping[str, Plan], cache: Cache) -> list[BuiltKernel]:
    built = {}
    for group, building in precompile(plans, cache):
        binary = building.result()
        for family in group:
            for name, numbers in family.numbers.items():
                prepare = partial(_prepare, binary, family.name, plans[name], numbers)
                source = f"// numbers = {list(numbers)}\n" * bool(numbers) + family.source
                routines: dict[str, Routine] = {str(c): partial(prepare, c) for c in configs(plans[name])}
                built[name] = BuiltKernel(name, source, routines)
    return [built[name] for name in plans]


def configs(plan: Plan) -> list[Config]:
    kernel, lane = plan.kernel, plan.free_lane
    serial, threaded = Config(threaded=False), Config(threaded=True)
    work = kernel.traffic + hint(points(kernel.axes)) * cost(kernel.values)
    if kernel.symbols or work > THREADED_ABOVE:  # dynamic shapes may grow
        # In a transpose, tiles let neighbouring rows share their cache lines.
        transposes = plan.rows and any(a.index.stride(lane) not in (0, 1) for a in kernel.accesses)
        has_tiles = transposes and lane and not plan.scatter and hint(lane.extent) > TILE_SPAN
        return [threaded, Config(threaded=True, tiled=True)] if has_tiles else [threaded]
    if work < SERIAL_BELOW:
        return [serial]
    return [serial, threaded] if work * work < SERIAL_BELOW * THREADED_ABOVE else [threaded, serial]


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _cut(plan: Plan, config: Config) -> tuple[int, int]:
    """Returns into how many chunks the rows go and how many lanes a task spans, or 0 if the sizes decide."""
    if not config.threaded:
        return 1, WHOLE
    if plan.scatter:
        # Each chunk reads all positions, which pays only if it can then skip whole rows.
        return 0 if is_contiguous(plan.closing[0], plan.lane) else 1, WHOLE
    return plan.chunks or 0, TILE_SPAN if config.tiled else 0


def _prepare(
    binary: ctypes.CDLL, name: str, plan: Plan, numbers: Sequence[float], config: Config, sizes: Sizes
) -> BoundRoutine:
    kernel = plan.kernel
    settings = _followed_by_symbols(len(kernel.symbols))(
        *(*_cut(plan, config), config.threaded, torch.get_num_threads(), plan.scatter is not None),
        *(points(plan.batch), points(plan.rows), plan.free_lane.extent if plan.free_lane else 1),
        (ctypes.c_double * len(numbers))(*numbers),
        tuple(symbol.size for symbol in kernel.symbols),
    )
    launch = binaries.Pass(binary[name], binary.prepare_kernel, settings, range(len(kernel.parameters)))
    return binaries.in_passes([launch], kernel.complaints)(sizes)
