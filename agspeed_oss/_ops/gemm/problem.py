"""Describes a GEMM to gemm.cpp, which defines the structure and cuts the work into tasks."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._targets.cpu.binaries import Structure, integers
from agspeed_oss._targets.cpu.caches import cache_bytes

from .matrix import Matrix

Layout = tuple[Sequence[Size], Sequence[Size]]  # sizes and strides


class Gemm(Structure):
    _fields_ = (
        *((name, Matrix) for name in ("left", "right", "out")),
        *integers("left_across", "right_across", "batches", "rows", "columns", "depth"),
        *integers("bias_batch_stride", "workers", "l1_bytes", "l2_bytes"),
        *integers("task_rows", "task_columns", "task_depth", "block_depth"),
    )

    @staticmethod
    def of(
        operands: tuple[Matrix, Matrix, Matrix],
        across: tuple[bool, bool],
        sizes: tuple[Size, Size, Size, Size],
    ) -> Gemm:
        """`sizes` are the batches, rows, columns and depth."""
        machine = torch.get_num_threads(), cache_bytes(1), cache_bytes(2)
        return Gemm(*operands, *across, *sizes, sizes[2], *machine)


def lies_in_lines(strides: Sequence[object]) -> bool:
    return 1 in strides[-2:]


def _operand(sizes: Sequence[Size], strides: Sequence[Size]) -> tuple[Matrix, bool]:
    """Returns the matrix, and whether its lines are its columns."""
    by_columns = strides[-1] != 1
    lines, along = (-1, -2) if by_columns else (-2, -1)
    batch_stride = strides[0] if len(sizes) == 3 else 0
    return Matrix.of([sizes[lines]], [strides[lines]], sizes[along], 0, batch_stride), by_columns


def plain_gemm(a: Layout, b: Layout) -> Gemm:
    """Describes the GEMM of two matrices, or of two batches of them, into a contiguous result."""
    (left, left_by_columns), (right, right_by_columns) = _operand(*a), _operand(*b)
    *batches, rows, depth = a[0]
    columns = b[0][-1]
    out = Matrix.of([rows], [columns], columns, 0, rows * columns)
    sizes = (batches[0] if batches else 1, rows, columns, depth)
    return Gemm.of((left, right, out), (left_by_columns, not right_by_columns), sizes)
