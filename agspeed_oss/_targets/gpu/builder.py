"""Builds kernels for the devices that they will run on. Whatever can fail does so here, not in a step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
import triton
from triton.runtime import driver

from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.values import Constant, identity
from agspeed_oss._compiler.routine import BoundRoutine, Routine, Sizes
from agspeed_oss._compiler.target import BuiltKernel
from agspeed_oss._support import workers
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.dynamo.utils import summary

from . import budget
from .kernel import TritonKernel
from .launch import Launcher, interpreted

log = logging.getLogger(__name__)


def build(plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> list[BuiltKernel]:
    kernels = [TritonKernel(name, plan, cache) for name, plan in plans.items()]
    if triton.knobs.runtime.interpret:
        launchers = [{str(c): interpreted(k, c) for c in k.tiling.configs()} for k in kernels]
    elif all(device.type == "cuda" for device in devices):
        launchers = _compiled(kernels, [device.index for device in devices])
    else:
        raise CompileError("Triton runs on CPU tensors only in its interpreter: set TRITON_INTERPRET=1")
    return [
        BuiltKernel(kernel.name, kernel.source, {name: _routine(kernel, f) for name, f in each.items()})
        for kernel, each in zip(kernels, launchers, strict=True)
    ]


def precompile(plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> None:
    if not triton.knobs.runtime.interpret and all(device.type == "cuda" for device in devices):
        kernels = [TritonKernel(name, plan, cache) for name, plan in plans.items()]
        for job in _compilations(kernels, next(iter(devices)).index)[1]:
            workers.start(job)


def _routine(kernel: TritonKernel, launch: Callable[..., None]) -> Routine:
    plan = kernel.tiling.plan
    start = plan.scatter and identity(plan.scatter.combine, plan.closing[0].value.dtype)

    def prepare(sizes: Sizes) -> BoundRoutine:
        values = [sizes.values[symbol] for symbol in plan.kernel.symbols]

        def run(tensors: Sequence[torch.Tensor]) -> None:
            if isinstance(start, Constant):  # no program of a scatter could tell when all others have cleared
                tensors[-1].fill_(start.number)
            launch(*tensors, *values)

        return BoundRoutine(run)

    return prepare


def _compilations(kernels: list[TritonKernel], device: int) -> tuple[list[Any], list[Callable[[], Any]]]:
    """Returns each kernel's configurations, and jobs that only fill Triton's cache with them."""
    with torch.cuda.device(device):
        target = driver.active.get_current_target()
    wanted = budget.configurations([kernel.tiling for kernel in kernels], target.warp_size)
    for kernel in kernels:
        kernel.fix_cache_key()
    pairs = ((k, config) for k, configs in zip(kernels, wanted, strict=True) for config in configs)
    return wanted, [partial(k.compile, config, k.assumptions(k.example_sizes), target) for k, config in pairs]


def _compiled(kernels: list[TritonKernel], devices: list[int]) -> list[dict[str, Callable[..., None]]]:
    """Every candidate is compiled now, side by side, so that the autotuner never times a compiler."""
    wanted, jobs = _compilations(kernels, devices[0])
    wait([*map(workers.start, jobs)])  # if one fails, `load` tries again

    found = []
    for kernel, configs in zip(kernels, wanted, strict=True):
        launchers: dict[str, Callable[..., None]] = {}
        for config in configs:
            try:
                launcher = Launcher(kernel, config)
                for device in devices:
                    launcher.load(device)  # from Triton's cache, on this thread, which has the GPU's context
                launchers[str(config)] = launcher
            except Exception as error:
                log.debug("%s: dropped %s, which failed: %s", kernel.name, config, error)
                failure = error
        if not launchers:
            raise CompileError(f"Triton cannot build {kernel.name}: {summary(failure)}") from failure
        found.append(launchers)
    return found
