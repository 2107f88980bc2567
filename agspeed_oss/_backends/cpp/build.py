"""Compiles rendered kernels, and launches them through ctypes."""

from __future__ import annotations

import ctypes
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch

from ... import _ops, _ranks, _toolchain, _torch, _workers
from ..._cache import Cache, digest
from ..._ir.index import points
from ..._ir.plan import Plan
from ..._ir.sizes import hint
from ..._ir.values import Checked, cost
from ..built import BuiltKernel
from .render import render
from .sharing import families

FLAGS = ("-std=c++17", "-O2", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-w")
FUNCTIONS_PER_LIBRARY = 5  # shares the cost of starting the compiler, and leaves work for every core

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


def build(plans: Mapping[str, Plan], cache: Cache) -> list[BuiltKernel]:
    shared = families({name: render(name, plan) for name, plan in plans.items()})
    count = -(-len(shared) // FUNCTIONS_PER_LIBRARY)
    groups = [shared[start::count] for start in range(count)]
    with _workers.pool(_ranks.own_cores()) as pool:
        libraries = list(pool.map(lambda group: load("\n".join(f.source for f in group), cache), groups))

    built = {}
    for group, library in zip(groups, libraries, strict=True):
        for family in group:
            function = getattr(library, family.name)
            for name, numbers in family.numbers.items():
                plan = plans[name]
                launchers = {
                    str(config): _launcher(function, plan, config, numbers) for config in configs(plan)
                }
                source = f"// numbers = {list(numbers)}\n" * bool(numbers) + family.source
                built[name] = BuiltKernel(name, "cpp", source, launchers)
    return [built[name] for name in plans]


@cache
def _prelude() -> str:
    return "\n".join(
        Path(__file__).with_name(name).read_text() for name in ("vector.h", "math.h", "kernel.h")
    )


def load(code: str, cache: Cache, more_flags: Sequence[str] = ()) -> ctypes.CDLL:
    """Compiles the code behind our headers, unless the cache has it."""
    source, flags = "\n".join([_prelude(), code]), [*FLAGS, *more_flags, *_toolchain.native_flags()]

    def compile_to(output: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "kernels.cpp")).write_text(source)
            _toolchain.compile_library([path], output, flags)

    key = digest(source, flags, _toolchain.identity(), _toolchain.processor())
    library = ctypes.CDLL(str(cache.artifact(key, ".so", compile_to)))
    ctypes.c_void_p.in_dll(library, "agspeed_parallel_for").value = _torch.parallel_for_address()
    return library


def configs(plan: Plan) -> list[Config]:
    kernel, lane = plan.kernel, plan.free_lane
    chunks = plan.chunks or max(1, min(hint(points(plan.rows)), TASKS))
    lanes = hint(lane.extent) if lane else 1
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


def _launcher(function: Any, plan: Plan, config: Config, numbers: Sequence[float]) -> Callable[..., None]:
    tensors = len(plan.kernel.parameters)
    function.argtypes = (
        [ctypes.c_void_p] * tensors
        + [ctypes.c_int64] * (len(plan.kernel.symbols) + 3)
        + [ctypes.c_void_p] * 2
    )
    function.restype = None
    address, settings = torch.Tensor.data_ptr, (config.chunks, config.span, config.threaded)
    table = (ctypes.c_double * len(numbers))(*numbers)

    def launch(*arguments: Any) -> None:
        function(*map(address, arguments[:tensors]), *arguments[tensors:], *settings, None, table)

    def launch_and_check(*arguments: Any) -> None:
        failure = (ctypes.c_int64 * 2)()
        function(*map(address, arguments[:tensors]), *arguments[tensors:], *settings, failure, table)
        if failure[0]:
            raise _ops.label_error(failure[1])

    return launch_and_check if any(isinstance(value, Checked) for value in plan.kernel.values) else launch
