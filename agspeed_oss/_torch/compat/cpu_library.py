"""Reaches the thread pool in torch's C++ libraries, and asks them what the processor can do."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path

import torch


@functools.cache
def parallel_for_address() -> int | None:
    """Finds `torch_parallel_for` in torch's stable C interface. It runs a function on torch's threads."""
    suffix = "dylib" if sys.platform == "darwin" else "so"
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / f"libtorch_cpu.{suffix}"))
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value


def cpu_computes_natively(dtype: torch.dtype) -> bool:
    """Whether oneDNN has routines for a 16-bit type here. If not, ATen falls back to scalar loops."""
    if not torch.backends.mkldnn.is_available():
        return False
    ops = torch.ops.mkldnn
    return bool(
        ops._is_mkldnn_bf16_supported() if dtype is torch.bfloat16 else ops._is_mkldnn_fp16_supported()
    )


@functools.cache
def can_use_amx() -> bool:
    """Asks Linux to let this process use the tiles, without which their first instruction would end it."""
    return bool(torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx())


def onednn_matmul_precision() -> str:
    return torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
