"""Describes a GEMM's operand to the C++ routines, as the `Matrix` of matrix.h."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from pathlib import Path

from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._targets.cpu.binaries import Structure, integers


def _headers(*micro_kernel: str) -> tuple[Path, ...]:
    names = "matrix.h", "tiles.h", "multiply.h", *micro_kernel, "cuts.h", "zeros.h"
    return tuple(map(Path(__file__).with_name, names))


HEADERS, AMX_HEADERS = _headers("vector_tile.h"), _headers("amx.h", "amx_tile.h")
MOST_TAPS = 512  # as in matrix.h


class Matrix(Structure):
    _fields_ = (
        *((name, ctypes.c_int64 * 4) for name in ("extents", "strides")),
        *integers("start", "batch_stride", "run", "taps"),
        *((name, ctypes.c_int64 * 3) for name in ("steps", "sizes", "pitches")),
        *((name, ctypes.POINTER(ctypes.c_int64)) for name in ("shifts", "picked")),
    )

    @staticmethod
    def of(
        extents: Sequence[Size], strides: Sequence[Size], run: Size, start: Size = 0, batch_stride: Size = 0
    ) -> Matrix:
        """Joins neighbouring coordinates where it can, since a plain matrix is read in place."""
        joined: list[tuple[Size, Size]] = []
        for extent, stride in zip(extents, strides, strict=True):
            if extent not in (0, 1):
                nests = joined and joined[-1][1] == extent * stride
                joined.append((joined.pop()[0] * extent if nests else extent, stride))
        extents, strides = zip(*[(1, 0)] * (4 - len(joined)), *joined, strict=True)
        return Matrix(extents, strides, start, batch_stride, run)
