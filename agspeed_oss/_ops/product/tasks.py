"""How a product is cut into tasks for product.cpp."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Sequence
from functools import lru_cache

from agspeed_oss._targets.cpu.binaries import integers

from .matrix import Matrix

ROW_UNIT, COLUMN_UNIT = 6, 64  # of a tile, as in tiles.h at its widest
MOST_COLUMNS, MOST_ROWS = 512, 1536  # in a task; the rows are limited only if their sums must be kept
PACKED_WORDS = 144 << 10  # of the right operand at a time: a good half of a 1 MB L2 cache
STRIP_WORDS = {False: 1152, True: 256}  # the depth at which a strip stays in L1, by whether it lies across

# In multiply-adds: to pack one element, to pass one partial sum through memory, and to hand out a task.
PACKING_COST, PARTIAL_COST, TASK_COST = 16, 48, 100_000
STRAGGLING = 0.25  # tasks by which the last worker ends late


class Product(ctypes.Structure):
    """See product.cpp."""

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
    ) -> Product:
        """`sizes` are the batches, rows, columns and depth."""
        cut = _cut(*sizes, across[0], element_bytes, workers)
        return Product(*operands, *across, *sizes, *cut, sizes[2], workers)


def share_of(total: int, parts: int, unit: int) -> int:
    return max(-(-total // (parts * unit)), 1) * unit


def parts_of(total: int, size: int) -> int:
    return max(-(-total // size), 1)


def _cut(
    batches: int, rows: int, columns: int, depth: int, left_across: bool, element_bytes: int, workers: int
) -> tuple[int, int, int, int]:
    """A task's rows, columns and depth, and the depth of its blocks: the cut that should finish first."""

    def candidate(
        row_parts: int, column_parts: int, depth_parts: int
    ) -> tuple[float, tuple[int, int, int, int]]:
        width = share_of(columns, column_parts * parts_of(columns, MOST_COLUMNS), COLUMN_UNIT)
        deep = share_of(depth, depth_parts, 32)
        deepest = min(PACKED_WORDS // width, STRIP_WORDS[left_across]) * 4 // element_bytes
        block = share_of(deep, parts_of(deep, deepest), 32)
        height = share_of(rows, row_parts * (parts_of(rows, MOST_ROWS) if block < depth else 1), ROW_UNIT)
        shared = parts_of(depth, deep)
        tasks = batches * parts_of(rows, height) * parts_of(columns, width) * shared
        width = min(width, columns)
        # With all of the depth in one block, a worker packs its columns once for all of its rows.
        reuses = max(parts_of(rows, height) / workers, 1) if block >= depth else 1
        each = deep * (height * width + PACKING_COST * (height + width / reuses)) + TASK_COST
        each += PARTIAL_COST * height * width * (shared > 1)
        return each * (parts_of(tasks, workers) + STRAGGLING), (height, width, deep, block)

    counts = sorted({1, 2, workers, 2 * workers, 4 * workers, 8 * workers})
    return min(itertools.starmap(candidate, itertools.product(counts, counts[:3], counts)))[1]


Layout = tuple[Sequence[int], Sequence[int]]  # sizes and strides


def lies_in_lines(strides: Sequence[object]) -> bool:
    return 1 in strides[-2:]


def _operand(sizes: Sequence[int], strides: Sequence[int]) -> tuple[Matrix, bool]:
    """The matrix, and whether its lines are its columns."""
    by_columns = strides[-1] != 1
    lines, along = (-1, -2) if by_columns else (-2, -1)
    batch_stride = strides[0] if len(sizes) == 3 else 0
    return Matrix.of([sizes[lines]], [strides[lines]], sizes[along], 0, batch_stride), by_columns


@lru_cache(maxsize=4096)
def plain_product(a: Layout, b: Layout, element_bytes: int, workers: int) -> Product:
    """Of two matrices or two batches of them, into a contiguous result."""
    (left, left_by_columns), (right, right_by_columns) = _operand(*a), _operand(*b)
    *batches, rows, depth = a[0]
    columns = b[0][-1]
    out = Matrix.of([rows], [columns], columns, 0, rows * columns)
    sizes = (batches[0] if batches else 1, rows, columns, depth)
    return Product.of(
        (left, right, out), (left_by_columns, not right_by_columns), sizes, element_bytes, workers
    )
