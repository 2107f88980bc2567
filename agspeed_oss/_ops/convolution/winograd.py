"""How a 3x3 convolution is cut into tasks for winograd.cpp."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from agspeed_oss._targets.cpu.binaries import integers

from ..product.matrix import Matrix
from ..product.tasks import COLUMN_UNIT, ROW_UNIT, Product, parts_of, share_of

FEWEST_CHANNELS, SMALLEST_SIDE = 8, 4  # below these, the transforms cost more than they save
TASK_TILES = (48, 96)  # fewer would wait for the filters to arrive; the most is as in winograd.cpp
TASK_WORDS = 4096  # in one point's matrix, so that all 16 stay in the L2 cache
GRADIENT_FILTERS, GRADIENT_CHANNELS, GRADIENT_TILES = 96, 64, 64  # at a time
TASKS_PER_WORKER = 4


class Winograd(ctypes.Structure):
    """See winograd.cpp."""

    _fields_ = (
        *((name, Matrix) for name in ("patches", "weight")),
        *integers("weight_across", "filters", "task_tiles", "task_filters", "task_channels", "block_tiles"),
        *integers("workers"),
    )

    @staticmethod
    def for_image(plain: Product) -> Winograd:
        patches, filters, wanted = plain.left, plain.columns, TASKS_PER_WORKER * plain.workers
        fewest, most = TASK_TILES
        tiles, size = _tiles(patches), min(max(TASK_WORDS * 9 // plain.depth, fewest), most - ROW_UNIT)
        parts = parts_of(tiles, size)
        task_filters = share_of(filters, parts_of(wanted, parts), COLUMN_UNIT)
        cut = share_of(tiles, parts, ROW_UNIT), task_filters, patches.run, 0
        return Winograd(patches, plain.right, plain.right_across, filters, *cut, plain.workers)

    @staticmethod
    def for_weight(plain: Product) -> Winograd:
        patches, filters, wanted = plain.right, plain.rows, TASKS_PER_WORKER * plain.workers
        filter_parts, channel_parts = (
            parts_of(filters, GRADIENT_FILTERS),
            parts_of(patches.run, GRADIENT_CHANNELS),
        )
        regions = filter_parts * channel_parts * patches.taps // 9
        task_tiles = share_of(_tiles(patches), parts_of(wanted, regions), GRADIENT_TILES)
        cut = (
            task_tiles,
            share_of(filters, filter_parts, ROW_UNIT),
            min(patches.run, GRADIENT_CHANNELS),
            GRADIENT_TILES,
        )
        return Winograd(patches, plain.out, False, filters, *cut, plain.workers)


def _tiles(patches: Matrix) -> int:
    images, planes, rows, columns = patches.extents
    return int(images * planes * parts_of(rows, 2) * parts_of(columns, 2))


def suits(image: Sequence[int], weight: Sequence[Any], steps: Sequence[object]) -> bool:
    """`steps` are the strides, the dilations and the number of groups."""
    return (
        tuple(weight[2:][-2:]) == (3, 3)
        and all(step == 1 for step in steps)
        and min(weight[:2]) >= FEWEST_CHANNELS
        and min(image[-2:]) >= SMALLEST_SIDE
    )
