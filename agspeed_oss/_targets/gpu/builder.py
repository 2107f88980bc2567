"""Builds kernels for the devices that they will run on. Whatever can fail does so here, not in a step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import wait
from functools import partial
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.routine import Routine
from agspeed_oss._compiler.target import BuiltKernel
from agspeed_oss._support import workers
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.dynamo.utils import summary

from . import budget
from .kernel import TritonKernel
from .launch import Launcher, interpreted
from .tiling import Config

log = logging.getLogger(__name__)


def build(plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> list[BuiltKernel]:
    kernels = [TritonKernel(name, plan, cache) for name, plan in plans.items()]
    if triton.knobs.runtime.interpret:
        routines = [{str(c): interpreted(k, c) for c in k.tiling.configs()} for k in kernels]
    elif all(device.type == "cuda" for device in devices):
        routines = _compiled(kernels, {device.index: _target_of(device) for device in devices})
    else:
        raise CompileError("Triton runs on CPU tensors only in its interpreter: set TRITON_INTERPRET=1")
    return [BuiltKernel(k.name, k.source, each) for k, each in zip(kernels, routines, strict=True)]


def precompile(plans: Mapping[str, Plan], cache: Cache, devices: Collection[torch.device]) -> None:
    if not triton.knobs.runtime.interpret and all(device.type == "cuda" for device in devices):
        kernels = [TritonKernel(name, plan, cache) for name, plan in plans.items()]
        for job in _compilations(kernels, _target_of(next(iter(devices))))[1]:
            workers.start(job)


def _target_of(device: torch.device) -> GPUTarget:
    with torch.cuda.device(device.index):
        return driver.active.get_current_target()


def _compilations(
    kernels: list[TritonKernel], target: GPUTarget
) -> tuple[list[list[Config]], list[Callable[[], Any]]]:
    """Returns each kernel's configurations, and jobs that only fill Triton's cache with them."""
    wanted = budget.configurations([kernel.tiling for kernel in kernels], target.warp_size)
    for kernel in kernels:
        kernel.fix_cache_key()
    pairs = ((k, config) for k, configs in zip(kernels, wanted, strict=True) for config in configs)
    return wanted, [partial(k.compile, config, k.assumptions(k.example_sizes), target) for k, config in pairs]


def _compiled(kernels: list[TritonKernel], targets: dict[int, GPUTarget]) -> list[dict[str, Routine]]:
    """Every candidate is compiled now, side by side, so that the autotuner never times a compiler."""
    wanted, jobs = _compilations(kernels, next(iter(targets.values())))
    wait([*map(workers.start, jobs)])  # if one fails, its launcher tries again

    found = []
    for kernel, configs in zip(kernels, wanted, strict=True):
        launchers: dict[str, Routine] = {}
        for config in configs:
            try:
                # It loads from Triton's cache, on this thread, which has the GPU's context.
                launchers[str(config)] = Launcher(kernel, config, targets)
            except Exception as error:
                log.debug("%s: dropped %s, which failed: %s", kernel.name, config, error)
                failure = error
        if not launchers:
            raise CompileError(f"Triton cannot build {kernel.name}: {summary(failure)}") from failure
        found.append(launchers)
    return found
