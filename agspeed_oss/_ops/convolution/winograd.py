"""Cuts a 3x3 or 3x3x3 convolution into tasks for winograd.cpp, which defines the structure."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import Any

from agspeed_oss._ops.gemm.tasks import STRAGGLING, Cut, parts_of, share_of
from agspeed_oss._targets.cpu.binaries import integers

from .geometry import Geometry

FEWEST_CHANNELS, SMALLEST_SIDE = 8, 4  # below these, the transforms cost more than they save
UNIT = 16  # tiles, filters or channels: the widest vector, and the tallest register tile
REGION = 64  # filters or channels of the weight's gradient at a time, so that their sums stay in the L2 cache
LONGEST_SUM = 32  # blocks that one task adds up; more would lose precision

# In multiply-adds, for one element of one point: to transform it, and to fetch it from another core's cache.
TRANSFORM_COST, FETCH_COST = 24, 8


class Winograd(ctypes.Structure):
    _fields_ = (
        *integers("images"),
        *((name, ctypes.c_int64 * 3) for name in ("result_sizes", "image_sizes", "corner")),
        *integers("channels", "filters", "layers"),
        *integers("first_tap", "tap_stride", "channel_stride", "filter_stride"),
        *integers("task_tiles", "block_tiles", "task_filters", "task_channels", "workers"),
    )

    @staticmethod
    def of(geometry: Geometry, widens: bool, for_weight: bool = False) -> Winograd:
        read, written = (geometry.narrow, geometry.wide) if widens else (geometry.wide, geometry.narrow)
        walks = next(geometry.widening()) if widens else geometry.narrowing()
        flat, taps, run = (1,) * (5 - len(read)), math.prod(geometry.weight[2:]), geometry.weight[1]
        result_sizes, is_cube = (*flat, *written[2:]), taps == 27
        corner = (0, *(walk.shifts[0] for walk in walks))[-3:]
        in_weight = ((taps - 1) * run, -run, taps * run, 1) if widens else (0, run, 1, taps * run)
        tiles = read[0] * math.prod(map(parts_of, result_sizes, (1 + is_cube, 2, 2)))
        cut = (_cut_for_weight if for_weight else _cut)(tiles, written[1], read[1], geometry.workers)
        return Winograd(
            *(read[0], result_sizes, (*flat, *read[2:]), corner, read[1], written[1], 4 if is_cube else 1),
            *(*in_weight, *cut, geometry.workers),
        )


def _block_tiles(filters: int, channels: int) -> int:
    """Small filters stay in L1 beside a few tiles. Large ones must be used often to repay their trip."""
    return min(share_of(filters * channels, 64, UNIT), 3 * UNIT)


def _cut(tiles: int, filters: int, channels: int, workers: int) -> Cut:
    """Returns a task's tiles, its blocks' tiles, its filters and its channels, for the fastest cut."""

    def candidate(tile_parts: int, filter_parts: int) -> tuple[float, Cut]:
        height, width = share_of(tiles, tile_parts, UNIT // 2), share_of(filters, filter_parts, UNIT)
        blocks = max(round(height / _block_tiles(width, channels)), 1)
        each = channels * (height * (width + TRANSFORM_COST) + blocks * width * FETCH_COST)
        waves = parts_of(parts_of(tiles, height) * parts_of(filters, width), workers)
        return each * (waves + STRAGGLING), (height, share_of(height, blocks, UNIT), width, channels)

    return min(itertools.starmap(candidate, itertools.product(_counts(workers), (1, 2, 4, 8, 16, 32))))[1]


def _cut_for_weight(tiles: int, filters: int, channels: int, workers: int) -> Cut:
    def candidate(tile_parts: int, most_filters: int, most_channels: int) -> tuple[float, Cut]:
        height = share_of(filters, parts_of(filters, most_filters), UNIT)
        width = share_of(channels, parts_of(channels, most_channels), UNIT)
        block = 4 * UNIT
        depth = share_of(tiles, tile_parts * parts_of(tiles, tile_parts * LONGEST_SUM * block), 1)
        each = depth * (height * width + TRANSFORM_COST * (height + width))
        each += height * width * (TRANSFORM_COST + 4 * FETCH_COST * (depth < tiles))
        tasks = parts_of(tiles, depth) * parts_of(filters, height) * parts_of(channels, width)
        cut = depth, share_of(depth, parts_of(depth, block), 1), height, width
        return each * (parts_of(tasks, workers) + STRAGGLING), cut

    sides = REGION, REGION // 2, REGION // 4
    return min(itertools.starmap(candidate, itertools.product(_counts(workers), sides, sides)))[1]


def _counts(workers: int) -> set[int]:
    """Returns numbers of parts that may share out evenly among the workers."""
    return {max(workers * 8 >> halvings, 1) for halvings in range(workers.bit_length() + 3)}


def suits(image: Sequence[int], weight: Sequence[Any], steps: Sequence[object]) -> bool:
    """`steps` are the strides, the dilations and the number of groups."""
    return (
        tuple(weight[2:]) in ((3, 3), (1, 3, 3), (3, 3, 3))
        and all(step == 1 for step in steps)
        and min(weight[:2]) >= FEWEST_CHANNELS
        and min(image[-2:]) >= SMALLEST_SIDE
    )
