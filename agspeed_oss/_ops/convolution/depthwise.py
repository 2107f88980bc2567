"""Cuts a depthwise convolution into boxes and slabs for depthwise.cpp, which defines the structures."""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from agspeed_oss._targets.cpu.binaries import Structure, integers

from .geometry import FLAT, Geometry, Walk

RUN = 12  # places at a time, as in depthwise.cpp
BOX_PIXELS = 320  # in the wide image, so that its slabs stay in the L1 cache
BOX_COLUMNS = 64  # unless it has one row. Low boxes would copy the rows around them too often.

_Numbers = ctypes.POINTER(ctypes.c_int64)


class Slabs(Structure):
    _fields_ = (
        *((name, ctypes.c_int64 * 3) for name in ("sizes", "steps")),
        *integers("rows", "columns", "length", "count"),
        ("corners", _Numbers),
    )


class _Axis(NamedTuple):
    """How the slabs lie along one dimension."""

    boxes: int
    owned: int  # places in a slab
    seen: int
    corners: list[int]  # of the seen slabs
    places: dict[int, tuple[int, int]]  # for the shift of each tap: its slab, and its place there

    @staticmethod
    def of(walks: Sequence[Walk], most: int) -> _Axis:
        step, extent = walks[0].step, len(walks[0].pixels)
        owned = _parts_of(extent, _parts_of(extent, most))
        shifts = sorted({shift for walk in walks for shift in walk.shifts}) or [0]
        corners = sorted({shift % step: shift for shift in reversed(shifts)}.values())
        if len(corners) * (owned + (shifts[-1] - shifts[0]) // step) >= len(shifts) * owned or owned == 1:
            corners = shifts  # the taps share too little, so each gets a slab
            places = {shift: (slab, 0) for slab, shift in enumerate(shifts)}
        else:
            phases = [corner % step for corner in corners]
            slabs = {shift: phases.index(shift % step) for shift in shifts}
            places = {shift: (slab, (shift - corners[slab]) // step) for shift, slab in slabs.items()}
        seen = owned + max(place for _, place in places.values())
        return _Axis(_parts_of(extent, owned), owned, seen, corners, places)

    def pitch(self, size: int, step: int) -> int:
        """The padding after one row can be that before the next."""
        before = min(-(corner // step) for corner in self.corners)
        after = min(self.seen + (corner - size) // step for corner in self.corners)
        return max(self.seen - max(min(before, after), 0), self.owned) if self.boxes == 1 else self.seen


class Depthwise(Structure):
    _fields_ = (
        *((name, Slabs) for name in ("seen", "owned")),
        *((name, _Numbers) for name in ("taps", "first_taps")),
        *integers("images", "channels", "filter_size", "pitch"),
        ("boxes_along", ctypes.c_int64 * 3),
        *integers("workers", "task_boxes", "task_channels"),
    )

    @staticmethod
    def of(geometry: Geometry, widens: bool) -> Depthwise:
        read, written = (geometry.narrow, geometry.wide) if widens else (geometry.wide, geometry.narrow)
        missing = 5 - len(read)
        seen_sizes, owned_sizes = (1,) * missing + read[2:], (1,) * missing + written[2:]
        filter_sizes = (1,) * missing + geometry.weight[2:]
        phases = [[FLAT]] * missing + (geometry.phases() if widens else [[w] for w in geometry.narrowing()])
        places = max(BOX_PIXELS // math.prod(geometry.stride), 2 * RUN)
        x = _Axis.of(phases[2], BOX_COLUMNS if owned_sizes[1] > 1 else places)
        y, z = _Axis.of(phases[1], max(places // x.owned, 2)), _Axis.of(phases[0], 1)
        pitch = x.pitch(seen_sizes[2], phases[2][0].step)
        owned_length = _parts_of((y.owned - 1) * pitch + x.owned, RUN) * RUN
        seen_length = owned_length + (y.seen - y.owned) * pitch + x.seen - x.owned

        taps, first_taps = list[tuple[int, int]](), [0]
        for walks in itertools.product(*phases):
            for each in itertools.product(*(zip(walk.shifts, walk.taps, strict=True) for walk in walks)):
                shifts, in_filter = zip(*each, strict=True)
                along_each = map(dict.get, (z.places, y.places, x.places), shifts)
                slab, (_, row, column) = zip(*along_each, strict=True)
                first = _flat(slab, [len(axis.corners) for axis in (z, y, x)]) * seen_length
                taps.append((first + row * pitch + column, _flat(in_filter, filter_sizes)))
            first_taps.append(len(taps))

        seen = [*itertools.product(z.corners, y.corners, x.corners)]
        owned = [*itertools.product(*([walk.pixels.start for walk in walks] for walks in phases))]
        seen_steps = tuple(walks[0].step for walks in phases)
        owned_steps = tuple(walks[0].pixels.step for walks in phases)
        boxes = z.boxes, y.boxes, x.boxes
        return Depthwise(
            Slabs(seen_sizes, seen_steps, y.seen, x.seen, seen_length, len(seen), _numbers(seen)),
            Slabs(owned_sizes, owned_steps, y.owned, x.owned, owned_length, len(owned), _numbers(owned)),
            *(_numbers(taps), _numbers([first_taps]), *read[:2], math.prod(filter_sizes), pitch, boxes),
            torch.get_num_threads(),
        )


def _parts_of(total: int, size: int) -> int:
    return max(-(-total // size), 1)


def _flat(coordinates: Sequence[int], sizes: Sequence[int]) -> int:
    return (coordinates[0] * sizes[1] + coordinates[1]) * sizes[2] + coordinates[2]


def _numbers(rows: Iterable[Sequence[int]]) -> Any:
    flat = [*itertools.chain.from_iterable(rows)]
    return (ctypes.c_int64 * len(flat))(*flat)
