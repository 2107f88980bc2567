"""A region is the part of a tensor that a mask selects, where the mask is computed in each call.

The mask is tied to the tensor's elements in row-major order, and not to its dimensions. So a reshape, which
joins and splits dimensions, leaves a region as it is.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from agspeed_oss._torch.compat.symbols import Formula

Size = Any  # an integer, or a sympy expression
Shape = Sequence[Size]


class Axis(NamedTuple):
    """The second dimension of the tensor, if that is viewed as `[outer, extent, -1]`."""

    outer: Size
    extent: Size


class Region(NamedTuple):
    """The mask's own elements run through the axes in row-major order. It is broadcast along all else."""

    mask: Any
    axes: tuple[Axis, ...]


class Piece(NamedTuple):
    """An axis within one dimension."""

    dim: int
    outer: Size
    extent: Size


def shape_of(node: Node) -> Shape:
    sizes = node.meta["val"].shape
    return [_plain(Formula.of(size).expression) if isinstance(size, torch.SymInt) else size for size in sizes]


def along(mask: Any, shape: Shape, dims: Iterable[int]) -> Region:
    """Returns the region of a mask that has these dimensions of the tensor."""
    return Region(mask, _axes((Piece(dim, 1, shape[dim]) for dim in dims), shape))


def moved(region: Region, shape: Shape, new_shape: Shape, dims: Mapping[int, int]) -> Region | None:
    """Carries the region to a tensor that has some of the dimensions. It fails if the mask needs another."""
    pieces = pieces_of(region, shape)
    if pieces is None or any(p.dim not in dims or new_shape[dims[p.dim]] != shape[p.dim] for p in pieces):
        return None
    return Region(region.mask, _axes((p._replace(dim=dims[p.dim]) for p in pieces), new_shape))


def pieces_of(region: Region, shape: Shape) -> list[Piece] | None:
    """Cuts the axes where one dimension ends and the next begins. It fails unless each cut is exact."""
    pieces = []
    for outer, extent in region.axes:
        start = 1
        for dim, size in enumerate(shape):
            if extent != 1 and (room := _quotient(start * size, outer)) not in (None, 1):
                taken = extent if _quotient(room, extent) else room
                within, extent = _quotient(outer, start), _quotient(extent, taken)
                if within is None or extent is None:
                    return None
                pieces.append(Piece(dim, within, taken))
                outer *= taken
            start *= size
        if extent != 1:
            return None
    return pieces


def _axes(pieces: Iterable[Piece], shape: Shape) -> tuple[Axis, ...]:
    """Joins neighbours, so that equal regions compare equal whichever views they came through."""
    axes = list[Axis]()
    for dim, within, extent in pieces:
        outer = math.prod(shape[:dim]) * within
        if axes and axes[-1].outer * axes[-1].extent == outer:
            axes[-1] = Axis(axes[-1].outer, axes[-1].extent * extent)
        elif extent != 1:
            axes.append(Axis(outer, extent))
    return tuple(axes)


def _quotient(dividend: Size, divisor: Size) -> Size | None:
    """It is None unless it is known to be a whole number for all sizes."""
    if not divisor:
        return None
    if isinstance(dividend, int) and isinstance(divisor, int):
        return None if dividend % divisor else dividend // divisor
    return _plain(quotient) if (quotient := dividend / divisor).is_integer else None


def _plain(size: Any) -> Size:
    return int(size) if size.is_Integer else size
