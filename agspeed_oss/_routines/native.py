"""Compiles the hand-written C++ for one element type, and calls it."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._backends import cpp
from .._cache import Cache
from .._memory import empty

_ELEMENTS = {torch.float32: "Number<f32>", torch.bfloat16: "BFloat16", torch.float16: "Float16"}
_HEADERS = {
    "product": ("matrix.h", "tiles.h"),
    "attention": ("matrix.h", "tiles.h"),
    "winograd": ("matrix.h", "tiles.h"),
    "depthwise": ("matrix.h",),
}
_FLAGS = {"winograd": ["-DAG_FP32_WORDS"]}
MOST_TAPS = 512  # as in matrix.h


def integers(*names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names]


class Matrix(ctypes.Structure):
    """See matrix.h."""

    _fields_ = (
        *((name, ctypes.c_int64 * 4) for name in ("extents", "strides")),
        *integers("start", "batch_stride", "run", "taps"),
        *((name, ctypes.c_int64 * 3) for name in ("steps", "sizes", "pitches")),
        ("shifts", ctypes.POINTER(ctypes.c_int64)),
    )

    @staticmethod
    def of(
        extents: Sequence[int], strides: Sequence[int], run: int, start: int = 0, batch_stride: int = 0
    ) -> Matrix:
        """With neighbouring coordinates joined where they can be, since a plain matrix is read in place."""
        joined: list[tuple[int, int]] = []
        for extent, stride in zip(extents, strides, strict=True):
            if extent > 1:
                nests = joined and joined[-1][1] == extent * stride
                joined.append((joined.pop()[0] * extent if nests else extent, stride))
        extents, strides = zip(*[(1, 0)] * (4 - len(joined)), *joined, strict=True)
        return Matrix(extents, strides, start, batch_stride, run)


class Library:
    """One source file. It compiles in the background, and the first call waits for it."""

    def __init__(self, name: str, dtype: torch.dtype, cache: Cache) -> None:
        texts = [Path(__file__).with_name(file).read_text() for file in (*_HEADERS[name], f"{name}.cpp")]
        source = "\n".join([f"namespace ag {{ using Element = {_ELEMENTS[dtype]}; }}", *texts])
        self.name = name
        flags = ["-fno-strict-aliasing", *_FLAGS.get(name, [])]
        builder = ThreadPoolExecutor(1)
        self.built: Future[ctypes.CDLL] = builder.submit(cpp.load, source, cache, flags)
        builder.shutdown(wait=False)

    def call(self, function: str, problem: ctypes.Structure, *tensors: Tensor | None) -> None:
        run, scratch_bytes = _functions(self.built.result(), function)
        described = ctypes.byref(problem)
        addresses = (ctypes.c_void_p(None if tensor is None else tensor.data_ptr()) for tensor in tensors)
        run(described, _scratch.at_least(scratch_bytes(described)), *addresses)


@cache
def _functions(library: ctypes.CDLL, name: str) -> tuple[Any, Any]:
    run, scratch_bytes = library[name], library[f"{name}_scratch"]
    run.restype, scratch_bytes.restype = None, ctypes.c_int64
    return run, scratch_bytes


class _Scratch(threading.local):
    """One block for all of a thread's calls, so that it stays in cache."""

    block: Tensor | None = None

    def at_least(self, size: int) -> ctypes.c_void_p:
        if self.block is None or self.block.numel() < size:
            # Zeros, since unused lanes compute on whatever is there, and subnormals would slow them down.
            self.block = empty([max(size, 1 << 20)], torch.uint8).zero_()
        return ctypes.c_void_p(self.block.data_ptr())


_scratch = _Scratch()
