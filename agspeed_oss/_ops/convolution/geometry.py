"""Describes the passes of a convolution in one to three dimensions, on channels-last tensors.

One idea serves all three passes: each pixel of one image sums a patch of another. Forward, the patches come
from the input. For the input's gradient they come from the result's gradient, once for each phase of the
stride, so that no zeros are multiplied. The weight's gradient uses forward's patch matrix, transposed.
A transposed convolution is the same passes with the two images swapped.

The passes are then computed as implicit GEMMs, by Winograd's method, or depthwise.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from agspeed_oss._compiler.lower.layout import channels_last
from agspeed_oss._ops.gemm.matrix import Matrix
from agspeed_oss._ops.gemm.problem import Gemm

Sizes = tuple[int, ...]


class Walk(NamedTuple):
    """One dimension of one pass."""

    pixels: range  # in the image that is written
    step: int  # from one pixel's patch to the next, in the image that is read
    shifts: Sequence[int]  # of each tap within the patch, ascending
    taps: range  # and its place in the weight


FLAT = Walk(range(1), 1, [0], range(1))


@dataclass(frozen=True)
class Geometry:
    """The shape of a convolution that is not transposed, from the `wide` image to the `narrow` one.

    The number of images may be a polynomial.
    """

    wide: Sizes
    narrow: Sizes
    weight: Sizes
    weight_strides: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int

    def _dimensions(self) -> Iterator[tuple[int, ...]]:
        sizes = self.wide[2:], self.narrow[2:], self.weight[2:]
        return zip(*sizes, self.stride, self.padding, self.dilation, strict=True)

    def narrowing(self) -> list[Walk]:
        return [
            Walk(range(narrow), stride, [tap * dilation - padding for tap in range(taps)], range(taps))
            for _, narrow, taps, stride, padding, dilation in self._dimensions()
        ]

    def widening(self) -> Iterator[tuple[Walk, ...]]:
        """Yields a pass for each phase of the stride."""
        return itertools.product(*self.phases())

    def phases(self) -> list[list[Walk]]:
        """Returns the stride's phases along each dimension, with the taps that reach their pixels."""

        def phases(wide: int, _: int, taps: int, stride: int, padding: int, dilation: int) -> Iterator[Walk]:
            for phase in range(min(stride, wide)):
                reaching = (t for t in range(taps) if (phase + padding - t * dilation) % stride == 0)
                last = max(reaching, default=-1)
                used = range(last, -1, -(stride // math.gcd(stride, dilation)))
                shifts = [(phase + padding - tap * dilation) // stride for tap in used]
                yield Walk(range(phase, wide, stride), 1, shifts, used)

        return [[*phases(*dimension)] for dimension in self._dimensions()]

    def gemm(self, walks: Sequence[Walk], widens: bool, for_weight: bool = False) -> Gemm:
        read, written = (self.narrow, self.wide) if widens else (self.wide, self.narrow)
        share = self.groups
        patches = _patches(read, walks, read[1] // share)
        pixels = _pixels(written, walks, written[1] // share)
        count, strides = written[0] * math.prod(len(walk.pixels) for walk in walks), self.weight_strides
        taps, tap_strides, first_tap = _ranges([walk.taps for walk in walks], strides[2:])
        filters_each, depth = self.weight[0] // share, math.prod(taps) * patches.run
        if widens:
            lines = [*taps, filters_each], [*tap_strides, strides[0]]
            weight = Matrix.of(*lines, self.weight[1], first_tap, filters_each * strides[0])
        else:
            weight = Matrix.of([filters_each], [strides[0]], depth, 0, filters_each * strides[0])
        if _is_each_pixel_alone(read, walks):
            patches = _pixels(read, [walk._replace(pixels=_centres(walk)) for walk in walks], patches.run)
        if for_weight:
            how = (pixels, patches, weight), (True, True), (share, filters_each, depth, count)
        else:
            how = (patches, weight, pixels), (False, widens), (share, count, pixels.run, depth)
        return Gemm.of(*how)


def is_depthwise(weight: Sequence[object], groups: int) -> bool:
    return groups > 1 and tuple(weight[:2]) == (groups, 1)


def _centres(walk: Walk) -> range:
    return range(walk.shifts[0], walk.shifts[0] + len(walk.pixels) * walk.step, walk.step)


def _is_each_pixel_alone(image: Sizes, walks: Sequence[Walk]) -> bool:
    """Whether every patch is one pixel, inside the image."""
    return all(
        len(walk.shifts) == 1 and walk.shifts[0] >= 0 and _centres(walk)[-1] < size
        for walk, size in zip(walks, image[2:], strict=True)
    )


def _ranges(ranges: Sequence[range], strides: Sequence[int]) -> tuple[list[int], list[int], int]:
    """The extents, strides and start of a grid that is sliced by these ranges."""
    pairs = list(zip(ranges, strides, strict=True))
    return [len(r) for r in ranges], [r.step * s for r, s in pairs], sum(r.start * s for r, s in pairs if r)


def _strides(image: Sizes) -> Sizes:
    return channels_last(image)  # type: ignore[return-value]


def _pixels(image: Sizes, walks: Sequence[Walk], run: int) -> Matrix:
    batch_stride, _, *strides = _strides(image)
    extents, strides, start = _ranges([walk.pixels for walk in walks], strides)
    return Matrix.of([image[0], *extents], [batch_stride, *strides], run, start, run)


def _patches(image: Sizes, walks: Sequence[Walk], run: int) -> Matrix:
    missing = 3 - len(walks)
    walks, (batch_stride, _, *pitches) = [FLAT] * missing + list(walks), _strides(image)
    pitches = [0] * missing + pitches
    shifts = list(itertools.chain.from_iterable(itertools.product(*(walk.shifts for walk in walks))))
    return Matrix(
        (image[0], *(len(walk.pixels) for walk in walks)),
        (batch_stride, *(walk.step * pitch for walk, pitch in zip(walks, pitches, strict=True))),
        *(0, run, run, len(shifts) // 3),
        tuple(walk.step for walk in walks),
        (1,) * missing + image[2:],
        tuple(pitches),
        (ctypes.c_int64 * len(shifts))(*shifts),
    )
