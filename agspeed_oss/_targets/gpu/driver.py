"""Finds the driver's functions for the executor, and loads Triton's binaries onto a device."""

from __future__ import annotations

import ctypes
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from triton.runtime import driver

from agspeed_oss._support.errors import CompileError

TENSOR_MEMORY_COLUMNS = 512  # on NVIDIA's GPUs that have it

# A binary that has any of these needs more of its launch than `csrc/launch.h` does.
_EXTRAS = (
    *("global_scratch_size", "profile_scratch_size", "instrumentation_mode"),
    *("launch_cooperative_grid", "launch_pdl"),
)


class Functions(NamedTuple):
    """They are in the order of `Driver` in csrc/launch.h."""

    launch_kernel: Any
    get_error_string: Any
    get_stream: Any
    get_context: Any = None
    set_context: Any = None

    def encoded(self) -> tuple[int, ...]:
        return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in self)


class Loaded(NamedTuple):
    function: int
    context: int
    threads: int
    shared_bytes: int


@cache
def functions(backend: str) -> Functions:
    """HIP's are looked up through torch, since a machine may have several copies of that runtime."""
    torchs = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / f"libtorch_{backend}.so"))
    get_stream = torchs.aoti_torch_get_current_cuda_stream  # of torch's stable C interface
    if backend == "hip":
        return Functions(torchs.hipModuleLaunchKernel, torchs.hipDrvGetErrorString, get_stream)
    cuda = ctypes.CDLL("libcuda.so.1")
    contexts = cuda.cuCtxGetCurrent, cuda.cuCtxSetCurrent
    return Functions(cuda.cuLaunchKernel, cuda.cuGetErrorString, get_stream, *contexts)


_loaded: dict[tuple[str, int], Loaded] = {}


def load(binary: Any, device: int) -> Loaded:
    """Loads a binary for good, since the user's CUDA graph may outlive our program.

    Triton's own way would also make its launcher, which in version 3.6 means compiling C for each signature.
    """
    if (binary.hash, device) not in _loaded:
        with torch.cuda.device(device):
            _loaded[binary.hash, device] = _load(binary, device)
    return _loaded[binary.hash, device]


def _load(binary: Any, device: int) -> Loaded:
    facts, utils = binary.metadata, driver.active.utils

    def require(what: str, needed: int, most: int) -> None:
        if needed > most:
            raise CompileError(f"{binary.name} needs {needed} {what}, and can have {most}")

    if extras := [name for name in _EXTRAS if getattr(facts, name, None)]:
        raise CompileError(f"{binary.name} was compiled with {extras[0]}, which our launches do not support")
    require("blocks in a cluster", facts.num_ctas, 1)
    require("bytes of shared memory", facts.shared, _most_shared_bytes(utils, device))
    require("columns of tensor memory", getattr(facts, "tmem_size", None) or 0, TENSOR_MEMORY_COLUMNS)
    _, function, _, _, most_threads, *_ = utils.load_binary(binary.name, binary.kernel, facts.shared, device)
    require("threads", threads := facts.num_warps * facts.target.warp_size, most_threads)
    context = ctypes.c_void_p()
    if get_context := functions(facts.target.backend).get_context:
        get_context(ctypes.byref(context))  # the one that Triton has just loaded into
    return Loaded(function, context.value or 0, threads, facts.shared)


@cache
def _most_shared_bytes(utils: Any, device: int) -> int:
    """The query also asks for the clock rates, which takes the driver milliseconds."""
    return int(utils.get_device_properties(device)["max_shared_mem"])
