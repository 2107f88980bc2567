"""Cuts the axes of a reduction into pieces, so that each can be reduced by itself."""

from __future__ import annotations

from dataclasses import dataclass

from ..ir.index import Axis, Index, Window, points, row_major
from ..ir.sizes import hint
from ..ir.values import Rewrite, Value, inside, where

TOO_FEW = 4  # if even pieces are this many times fewer than were wanted, the last one overhangs instead
OVERHANGING_UNIT = 64  # elements, so that every piece starts aligned


@dataclass(frozen=True)
class Cut:
    pieces: list[Axis]
    within: list[Axis]
    split: dict[Axis, Index]  # the one axis that has a part in both, if any

    @staticmethod
    def of(axes: list[Axis], wanted: int, may_overhang: bool = False) -> Cut:
        """Cuts the axes into about that many pieces. Only an axis of static length can be split."""
        whole = next((n for n in range(len(axes)) if hint(points(axes[: n + 1])) > wanted), len(axes))
        before, rest = axes[:whole], axes[whole:]
        most = wanted // hint(points(before))
        if not rest or most < 2:
            return Cut(before, rest, {})
        axis, after = rest[0], rest[1:]
        if not isinstance(axis.extent, int):
            return Cut([*before, axis], after, {}) if after else Cut(before, rest, {})
        count = max(n for n in range(1, most + 1) if axis.extent % n == 0)
        length = axis.extent // count
        if count * TOO_FEW <= most and after:
            return Cut([*before, axis], after, {})
        if count * TOO_FEW <= most and may_overhang:
            length = -(-axis.extent // (most * OVERHANGING_UNIT)) * OVERHANGING_UNIT
            count = -(-axis.extent // length)
        if count == 1:
            return Cut(before, rest, {})
        outer, inner = Axis(-1, count), Axis(-2, length)
        position = row_major([outer, inner])
        position = position if count * length == axis.extent else Window(position, axis.extent).index
        return Cut([*before, outer], [inner, *after], {axis: position})

    def __call__(self, value: Value, past_the_end: Value | None = None) -> Value:
        value = Rewrite(self.split)(value)
        if not any(position.windows for position in self.split.values()):
            return value
        assert past_the_end is not None
        return where(inside(self.split.values()), value, past_the_end)
