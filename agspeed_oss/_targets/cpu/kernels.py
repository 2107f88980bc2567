"""Builds rendered kernels, and says how each may be cut into tasks."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from agspeed_oss._compiler.ir.index import points
from agspeed_oss._compiler.ir.kernel import is_contiguous
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.ir.values import cost
from agspeed_oss._compiler.routine import Sizes, Work
from agspeed_oss._compiler.target import BuiltKernel
from agspeed_oss._support import ranks, workers
from agspeed_oss._support.cache import Cache

from . import binaries
from .render import render
from .sharing import Family, families

FUNCTIONS_PER_BINARY = 5  # shares the cost of starting the compiler, and leaves work for every core

WHOLE = 2**40  # a span that no axis exceeds
SPAN_UNIT = 64  # a multiple of every vector width
TASKS = 256
SERIAL_BELOW, THREADED_ABOVE = 2**13, 2**21  # work; between them, only a measurement can tell


@dataclass(frozen=True)
class Config:
    """These are arguments of the built function, so tuning them compiles nothing. None changes a bit."""

    chunks: int
    span: int
    threaded: bool

    def __str__(self) -> str:
        span = "" if self.span == WHOLE else f", {self.span} lanes at a time"
        return f"{'threaded' if self.threaded else 'serial'}{span}"


class Settings(ctypes.Structure):
    _fields_ = (
        *binaries.integers("chunks", "span", "threaded"),
        ("symbols", ctypes.POINTER(ctypes.c_int64)),
        ("numbers", ctypes.POINTER(ctypes.c_double)),
    )


def build(plans: Mapping[str, Plan], cache: Cache) -> list[BuiltKernel]:
    def load(group: list[Family]) -> ctypes.CDLL:
        return binaries.load("\n".join(family.source for family in group), [Settings], cache)

    shared = families({name: render(plan) for name, plan in plans.items()})
    count = -(-len(shared) // FUNCTIONS_PER_BINARY)
    groups = [shared[start::count] for start in range(count)]
    with workers.pool(ranks.own_cores()) as pool:
        loaded = list(pool.map(load, groups))

    built = {}
    for group, binary in zip(groups, loaded, strict=True):
        for family in group:
            for name, numbers in family.numbers.items():
                prepare = partial(_prepare, binary[family.name], plans[name], numbers)
                source = f"// numbers = {list(numbers)}\n" * bool(numbers) + family.source
                built[name] = BuiltKernel(
                    name, source, {str(c): partial(prepare, c) for c in configs(plans[name])}
                )
    return [built[name] for name in plans]


def configs(plan: Plan) -> list[Config]:
    kernel, lane = plan.kernel, plan.free_lane
    chunks = plan.chunks or max(1, min(hint(points(plan.rows)), TASKS))
    lanes = hint(lane.extent) if lane and not plan.scatter else 1
    blocks = TASKS // (8 * chunks * hint(points(plan.batch)))
    spans = [WHOLE if blocks < 2 or lanes <= SPAN_UNIT else -(-lanes // (blocks * SPAN_UNIT)) * SPAN_UNIT]
    if lanes > SPAN_UNIT and plan.rows and any(a.index.stride(lane) not in (0, 1) for a in kernel.accesses):
        spans.append(SPAN_UNIT)  # a transpose: tiles let neighbouring rows share their cache lines

    work = kernel.traffic + hint(points(kernel.axes)) * cost(kernel.values)
    if kernel.symbols or work > THREADED_ABOVE:  # symbolic sizes may grow
        return [Config(chunks, span, True) for span in dict.fromkeys(spans)]
    serial, threaded = Config(1, WHOLE, False), Config(chunks, spans[0], True)
    if work < SERIAL_BELOW:
        return [serial]
    return [serial, threaded] if work * work < SERIAL_BELOW * THREADED_ABOVE else [threaded, serial]


def _prepare(function: Any, plan: Plan, numbers: Sequence[float], config: Config, sizes: Sizes) -> Work:
    kernel, chunks = plan.kernel, config.chunks
    if plan.scatter and config.threaded:
        # Each chunk reads all positions, which pays only if it can then skip whole rows.
        tasks = torch.get_num_threads() if is_contiguous(plan.closing[0], plan.lane) else 1
        chunks = -(-tasks // max(sizes(points(plan.batch)), 1))
    settings = Settings(
        *(chunks, config.span, config.threaded),
        (ctypes.c_int64 * len(kernel.symbols))(*(sizes.values[symbol] for symbol in kernel.symbols)),
        (ctypes.c_double * len(numbers))(*numbers),
    )
    complaints = [(each.error, each.about("{}", sizes(each.size))) for each in kernel.complaints]
    return binaries.in_passes([binaries.Pass(function, settings, range(len(kernel.parameters)))], complaints)
