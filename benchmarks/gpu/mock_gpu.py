"""Builds a mock of the CUDA runtime, over which a process that preloads it has real `cuda` tensors."""

import ctypes
import importlib.util
import os
import subprocess
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

IS_AVAILABLE = (torch.version.cuda or "").startswith("13.")  # it is built on that version's headers

_LIBRARY_CALLS = (
    *("convolution", "convolution_backward", "cudnn_batch_norm", "cudnn_batch_norm_backward"),
    *("embedding_dense_backward", "cumsum"),  # they sort or scan with CUB, which asks the device for sizes
    *(
        f"_scaled_dot_product_{kind}_attention{way}"
        for kind in ("cudnn", "flash", "efficient")
        for way in ("", "_backward")
    ),
)


def build(folder: str | Path) -> dict[str, str]:
    """Compiles the mock, and returns the environment variables that put it in place."""
    packages, library = Path(torch.__file__).parents[1], Path(folder, "libcuda.so.1")
    triton = Path(importlib.util.find_spec("triton").origin).parent
    headers = packages / "nvidia/cu13/include", triton / "backends/nvidia/include"
    flags = ["-shared", "-fPIC", "-w", f"-Wl,-soname,{library.name}", *(f"-I{each}" for each in headers)]
    subprocess.run(["cc", *flags, Path(__file__).with_name("mock_cuda.c"), "-o", library], check=True)
    return {"LD_PRELOAD": str(library), "TRITON_LIBCUDA_PATH": str(folder), "TRITON_INTERPRET": "0"}


def variable(name: str) -> ctypes.c_long:
    """Returns one of the mock's counters or switches, in a process that has it."""
    return ctypes.c_long.in_dll(ctypes.CDLL(os.environ["LD_PRELOAD"]), name)


def replace_libraries() -> torch.library.Library:
    """cuDNN and fused attention need a real GPU. While the result lives, each call is one launch."""
    launch_on, layouts = ctypes.CDLL(os.environ["LD_PRELOAD"]).launch_on, {}

    def blank(tensor: Tensor, device: Any = None) -> Tensor:
        layout = tensor.shape, tensor.stride()
        return torch.empty_strided(*layout, dtype=tensor.dtype, device=device or tensor.device)

    def described(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.shape, value.stride(), value.dtype
        return tuple(value) if isinstance(value, list) else value

    def call(op: Any, *args: Any, **kwargs: Any) -> Any:
        launch_on(ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(args[0].get_device())))
        if (key := (op, *map(described, args))) not in layouts:  # a fake call would be most of a step's time
            with FakeTensorMode():
                results = op(*tree_map_only(Tensor, blank, args), **kwargs)
            layouts[key] = tree_map_only(Tensor, lambda result: blank(result, "meta"), results)
        results, device = layouts[key], args[0].device
        if isinstance(results, Tensor):
            return blank(results, device)
        return tuple(blank(each, device) if isinstance(each, Tensor) else each for each in results)

    library = torch.library.Library("aten", "IMPL")
    for name in _LIBRARY_CALLS:
        library.impl(name, partial(call, getattr(torch.ops.aten, name).default), "CUDA")
    return library
