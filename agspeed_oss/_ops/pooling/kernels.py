"""Lowers max pooling to elementwise kernels, which then fuse with the activation before it."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import Index, Window, affine
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, hint, provably_at_most
from agspeed_oss._compiler.ir.values import Position, Value, apply, inside, lift, where
from agspeed_oss._compiler.lower.layout import memory_order, reshaped
from agspeed_oss._compiler.lower.site import Site, lowers

from . import op

Sizes = Sequence[int]


def _guarded(position: Index, extent: Size) -> Index:
    always_inside = provably_at_most(0, position.offset) and provably_at_most(position.largest, extent - 1)
    return position if always_inside else Window(position, extent).index


@lowers(op.max_pool)
def max_pool(site: Site, image: View, window: Sizes, stride: Sizes, padding: Sizes) -> list[View]:
    nest = site.nest_over(site.traced[0].sizes, memory_order(image.sizes, image.strides))
    outer, pixel, radix = nest.coordinates[:2], nest.coordinates[2:], op.tap_radix(window, stride)
    largest, winner = lift(-math.inf, image.dtype.widened), lift(-1, DType.I32)
    for tap in itertools.product(*map(range, window)):
        dimensions = zip(pixel, stride, tap, padding, image.sizes[2:], strict=True)
        seen = [_guarded(affine([(at, step)], n - pad), size) for at, step, n, pad, size in dimensions]
        value = nest.load_at(image, outer + seen, outside=None)
        wins = (value > largest) | apply("ne", value, value) | (winner < 0)
        if any(at.windows for at in seen):
            wins = wins & inside(seen)
        number = sum(digit * radix**place for place, digit in enumerate(tap))
        largest, winner = where(wins, value, largest), where(wins, number, winner)
    return [site.store(nest, value, t) for value, t in zip((largest, winner), site.traced, strict=True)]


@lowers(op.max_pool_backward)
def max_pool_backward(
    site: Site, grad: View, winners: View, sizes: list[Size], window: Sizes, stride: Sizes, padding: Sizes
) -> View:
    """Each pixel gathers from the windows that cover it, which are affine in its block of the stride."""
    blocks = [-(-hint(size) // step) for size, step in zip(sizes[2:], stride, strict=True)]
    covered = (*sizes[:2], *(count * step for count, step in zip(blocks, stride, strict=True)))
    nest = site.nest_over(covered, memory_order(winners.sizes, winners.strides))
    for dim in reversed(range(len(blocks))):
        nest = nest.split(2 + dim, blocks[dim], stride[dim])
    outer, block, phase = nest.coordinates[:2], nest.coordinates[2::2], nest.coordinates[3::2]

    radix, total = op.tap_radix(window, stride), lift(0, grad.dtype.widened)
    reaches = [
        range(-((taps - 1 - pad) // step), (step - 1 + pad) // step + 1)
        for taps, step, pad in zip(window, stride, padding, strict=True)
    ]
    for shifts in itertools.product(*reaches):
        dimensions = zip(block, shifts, grad.sizes[2:], strict=True)
        source = outer + [_guarded(affine([(at, 1)], shift), size) for at, shift, size in dimensions]
        digits = (
            affine([(at, 1)], pad - shift * step)
            for at, pad, shift, step in zip(phase, padding, shifts, stride, strict=True)
        )
        tap: Value = Position(DType.I32, affine((digit, radix**place) for place, digit in enumerate(digits)))
        won = apply("eq", nest.load_at(winners, source, outside=None), tap)
        total = total + where(won, nest.load_at(grad, source), 0)
    result = reshaped(nest.store(total, grad.dtype), covered)
    assert result is not None
    return replace(result, sizes=tuple(sizes))
