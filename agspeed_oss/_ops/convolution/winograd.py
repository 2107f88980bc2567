"""Describes a 3x3 or 3x3x3 convolution to winograd.cpp, which defines the structure."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch

from agspeed_oss._targets.cpu.binaries import Structure, integers

from .geometry import Geometry

FEWEST_CHANNELS, SMALLEST_SIDE = 8, 4  # below these, the transforms cost more than they save


class Winograd(Structure):
    _fields_ = (
        *integers("images"),
        *((name, ctypes.c_int64 * 3) for name in ("result_sizes", "image_sizes", "corner")),
        *integers("channels", "filters", "layers"),
        *integers("first_tap", "tap_stride", "channel_stride", "filter_stride"),
        *integers("workers", "task_tiles", "block_tiles", "task_filters", "task_channels"),
    )

    @staticmethod
    def of(geometry: Geometry, widens: bool) -> Winograd:
        read, written = (geometry.narrow, geometry.wide) if widens else (geometry.wide, geometry.narrow)
        walks = next(geometry.widening()) if widens else geometry.narrowing()
        flat, taps, run = (1,) * (5 - len(read)), math.prod(geometry.weight[2:]), geometry.weight[1]
        result_sizes, is_cube = (*flat, *written[2:]), taps == 27
        corner = (0, *(walk.shifts[0] for walk in walks))[-3:]
        in_weight = ((taps - 1) * run, -run, taps * run, 1) if widens else (0, run, 1, taps * run)
        return Winograd(
            *(read[0], result_sizes, (*flat, *read[2:]), corner, read[1], written[1], 4 if is_cube else 1),
            *(*in_weight, torch.get_num_threads()),
        )


def suits(image: Sequence[int], weight: Sequence[Any], steps: Sequence[object]) -> bool:
    """`steps` are the strides, the dilations and the number of groups."""
    return (
        tuple(weight[2:]) in ((3, 3), (1, 3, 3), (3, 3, 3))
        and all(step == 1 for step in steps)
        and min(weight[:2]) >= FEWEST_CHANNELS
        and min(image[-2:]) >= SMALLEST_SIDE
    )
