"""Chooses the block sizes of a GEMM and cuts it into tasks for gemm.cpp, which defines the structure."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from functools import lru_cache

from agspeed_oss._targets.cpu.binaries import integers
from agspeed_oss._targets.cpu.caches import cache_bytes

from .matrix import Matrix

ROW_UNIT, COLUMN_UNIT = 6, 64  # of the micro-kernel, as in tiles.h at its widest
DEPTH_UNIT = 32
MOST_COLUMNS, MOST_ROWS = 512, 1536  # in a task; the rows are limited only if their sums must be kept
CACHE_SHARE = 9 / 16  # of L2 for a block of the right operand, and of L1 for a strip of the left one
STRIP_STEP_BYTES = {False: 4 * ROW_UNIT, True: 64}  # of L1 for a step in depth, by whether it lies across

# In multiply-adds: to pack one element, to pass one partial sum through memory, and to hand out a task.
PACKING_COST, PARTIAL_COST, TASK_COST = 32, 48, 100_000
TASKS_EACH = (1, 2, 4, 8)  # for a worker
STRAGGLING = 0.25  # tasks by which the last worker ends late

Cut = tuple[int, int, int, int]


class Gemm(ctypes.Structure):
    _fields_ = (
        *((name, Matrix) for name in ("left", "right", "out")),
        *integers("left_across", "right_across", "batches", "rows", "columns", "depth"),
        *integers("task_rows", "task_columns", "task_depth", "block_depth", "bias_batch_stride", "workers"),
    )

    @staticmethod
    def of(
        operands: tuple[Matrix, Matrix, Matrix],
        across: tuple[bool, bool],
        sizes: tuple[int, int, int, int],
        element_bytes: int,
        workers: int,
    ) -> Gemm:
        """`sizes` are the batches, rows, columns and depth."""
        cut = _cut(*sizes, across[0], element_bytes, workers)
        return Gemm(*operands, *across, *sizes, *cut, sizes[2], workers)


def share_of(total: int, parts: int, unit: int) -> int:
    return max(-(-total // (parts * unit)), 1) * unit


def parts_of(total: int, size: int) -> int:
    return max(-(-total // size), 1)


def _cut(
    batches: int, rows: int, columns: int, depth: int, left_across: bool, element_bytes: int, workers: int
) -> Cut:
    """Returns a task's rows, columns and depth, and its blocks' depth, for the cut that should end first."""
    packed_words = int(CACHE_SHARE * cache_bytes(2)) // 4
    strip_words = int(CACHE_SHARE * cache_bytes(1)) // STRIP_STEP_BYTES[left_across]

    def candidate(width: int, deep: int, tasks_each: int) -> tuple[float, Cut]:
        fitting = min(packed_words // width, strip_words) * 4 // element_bytes
        deepest = max(fitting // DEPTH_UNIT, 1) * DEPTH_UNIT
        block, shared = share_of(deep, parts_of(deep, deepest), DEPTH_UNIT), parts_of(depth, deep)
        bands = batches * parts_of(columns, width) * shared
        row_parts = max(tasks_each * workers // bands, 1)
        row_parts *= parts_of(rows, MOST_ROWS) if block < depth else 1
        height, used = share_of(rows, row_parts, ROW_UNIT), min(width, columns)
        # With all of the depth in one block, a worker packs its columns once for all of its rows.
        reuses = max(parts_of(rows, height) / workers, 1) if block >= depth else 1
        each = deep * (height * used + PACKING_COST * (height + used / reuses)) + TASK_COST
        each += PARTIAL_COST * height * used * (shared > 1)
        turns = parts_of(bands * parts_of(rows, height), workers)
        return each * (turns + STRAGGLING), (height, used, deep, block)

    doublings = [1 << n for n in range(workers.bit_length())]
    fewest = parts_of(columns, MOST_COLUMNS)
    widths = {share_of(columns, fewest * parts, COLUMN_UNIT) for parts in {*doublings, min(workers, 3)}}
    depths = {
        share_of(depth, parts, DEPTH_UNIT) for parts in {*doublings, *(workers * n for n in TASKS_EACH)}
    }
    return min(itertools.starmap(candidate, itertools.product(widths, depths, TASKS_EACH)))[1]


Layout = tuple[Sequence[int], Sequence[int]]  # sizes and strides


def lies_in_lines(strides: Sequence[object]) -> bool:
    return 1 in strides[-2:]


def _operand(sizes: Sequence[int], strides: Sequence[int]) -> tuple[Matrix, bool]:
    """Returns the matrix, and whether its lines are its columns."""
    by_columns = strides[-1] != 1
    lines, along = (-1, -2) if by_columns else (-2, -1)
    batch_stride = strides[0] if len(sizes) == 3 else 0
    return Matrix.of([sizes[lines]], [strides[lines]], sizes[along], 0, batch_stride), by_columns


@lru_cache(maxsize=4096)
def plain_gemm(a: Layout, b: Layout, element_bytes: int, workers: int) -> Gemm:
    """Plans the GEMM of two matrices, or of two batches of them, into a contiguous result."""
    (left, left_by_columns), (right, right_by_columns) = _operand(*a), _operand(*b)
    *batches, rows, depth = a[0]
    columns = b[0][-1]
    out = Matrix.of([rows], [columns], columns, 0, rows * columns)
    sizes = (batches[0] if batches else 1, rows, columns, depth)
    return Gemm.of((left, right, out), (left_by_columns, not right_by_columns), sizes, element_bytes, workers)
