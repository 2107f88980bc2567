"""Launches one configuration of a kernel: directly on a GPU, or in Triton's interpreter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from operator import or_
from typing import Any

import numpy
import torch
from triton.runtime import driver

from agspeed_oss._support.errors import CompileError

from .kernel import ALIGNMENT, BUFFER_REACH, Assumptions, TritonKernel
from .tiling import Config

MOST_PROGRAMS = 2**31 - 1
MOST_THREADS_ON_AMD = 2**32 - 1  # there a grid is counted in threads
REMEMBERED_SIZES = 1024


class Launcher:
    """Calls the compiled binary, without the binding and hashing that `triton.jit` repeats at every launch.

    It allocates nothing and waits for nothing, so a CUDA graph can capture it.
    """

    def __init__(self, kernel: TritonKernel, config: Config) -> None:
        self._kernel, self._config = kernel, config
        self._binaries: dict[tuple[int, Assumptions], Any] = {}
        self._prepared = lru_cache(REMEMBERED_SIZES)(self._prepare)
        self._on_amd = driver.active.get_current_target().backend == "hip"
        self._current_device = driver.active.get_current_device
        self._current_stream = driver.active.get_current_stream

    def load(self, device: int) -> None:
        """Does now whatever might fail in a launch at the traced sizes."""
        self._prepared(device, self._kernel.example_sizes, None, ())

    def __call__(self, *arguments: Any) -> None:
        device, pointers = arguments[0].get_device(), self._kernel.pointers
        if device != self._current_device():
            with torch.cuda.device(device):
                return self(*arguments)
        addresses, sizes = [tensor.data_ptr() for tensor in arguments[:pointers]], arguments[pointers:]
        aligned = tuple(a % ALIGNMENT == 0 for a in addresses) if reduce(or_, addresses) % ALIGNMENT else None
        vast = _vast(arguments[:pointers]) if self._on_amd else ()
        programs, run, handles, constants = self._prepared(device, sizes, aligned, vast)
        if programs:
            run(programs, 1, 1, self._current_stream(device), *handles, *addresses, *sizes, *constants)

    def _prepare(
        self, device: int, sizes: tuple[int, ...], aligned: tuple[bool, ...] | None, vast: tuple[int, ...]
    ) -> Any:
        """`aligned` says which pointers are aligned. It is None if all are."""
        kernel, config = self._kernel, self._config
        assumptions = kernel.assumptions(sizes)._replace(vast=vast)
        if aligned:
            assumptions = assumptions._replace(aligned=aligned + assumptions.aligned[len(aligned) :])
        with torch.cuda.device(device):
            target, programs = driver.active.get_current_target(), kernel.programs(config, sizes)
            threads = programs * config.warps * target.warp_size
            if programs > MOST_PROGRAMS or (target.backend == "hip" and threads > MOST_THREADS_ON_AMD):
                raise CompileError(f"{kernel.name} needs {programs} programs, more than a grid can hold")
            if (device, assumptions) not in self._binaries:
                self._binaries[device, assumptions] = kernel.compile(config, assumptions, target)
            binary = self._binaries[device, assumptions]
            run = binary.run  # loads it, or raises if it needs more than the device has
        handles = binary.function, binary.packed_metadata, None, None, None  # the Nones are profiler hooks
        return programs, run, handles, tuple(kernel.constants(config, assumptions).values())


def _vast(tensors: Sequence[torch.Tensor]) -> tuple[int, ...]:
    return tuple(n for n, tensor in enumerate(tensors) if tensor.untyped_storage().nbytes() > BUFFER_REACH)


def interpreted(kernel: TritonKernel, config: Config) -> Callable[..., None]:
    def launch(*arguments: Any) -> None:
        sizes = arguments[kernel.pointers :]
        constants = kernel.constants(config, kernel.assumptions(sizes))
        with numpy.errstate(all="ignore"):
            kernel.function[(kernel.programs(config, sizes),)](*arguments, **constants)

    return launch
