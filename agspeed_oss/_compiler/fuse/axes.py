"""Relates the axes of two kernels through a buffer that both touch.

A dense index is a number in mixed radix, with an axis for each digit. Views only permute, slice and
regroup those digits, so they can be seen through without division: where the two sides group them
differently, an axis is split.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..ir.index import ZERO, Axis, Index, affine, in_order, row_major
from ..ir.sizes import Size, divide, exact_quotient, hint, provably_at_most

Substitution = dict[Axis, Index]


@dataclass(frozen=True)
class Split:
    """A request to replace an axis by two, the inner one of the given extent."""

    axis: Axis
    outer_extent: Size
    inner_extent: Size

    @staticmethod
    def of(axis: Axis, inner_extent: Size | None) -> Split | None:
        if inner_extent is None or inner_extent in (1, axis.extent):
            return None
        outer_extent = exact_quotient(axis.extent, inner_extent)
        return None if outer_extent is None else Split(axis, outer_extent, inner_extent)

    def substitution(self, numbers: Iterator[int]) -> Substitution:
        halves = [Axis(next(numbers), extent) for extent in (self.outer_extent, self.inner_extent)]
        return {self.axis: row_major(halves)}


def fresh_numbers() -> Iterator[int]:
    """Axis numbers that no canonical kernel uses."""
    return itertools.count(100)


def invert(stored: Index, loaded: Index) -> Substitution | Split | None:
    """Finds which point of the producer wrote the element that the consumer loads.

    The answer gives each producer axis as an index of the consumer's. It is a `Split` if the consumer
    must be refined first, and None if there is no affine answer.
    """
    if (digits := _digits(stored)) is None:
        return None
    parts: dict[Axis, list[tuple[Index, Size]]] = {digit: [] for digit, _ in digits}
    for atom, stride in loaded.terms:
        steps = ((digit, exact_quotient(stride, unit)) for digit, unit in digits)
        digit, step = next(((digit, step) for digit, step in steps if step is not None), (None, None))
        if digit is None or step is None:
            return None
        if isinstance(atom, Axis) and (split := Split.of(atom, exact_quotient(digit.extent, step))):
            return split
        parts[digit].append((atom.index, step))

    solution, offset = {}, loaded.offset
    for digit, unit in digits:
        start, offset = divide(offset, unit)
        solution[digit] = index = affine(parts[digit], start)
        # The leading digit is in range because the load is. The others must not carry.
        in_range = provably_at_most(0, start) and provably_at_most(index.largest, digit.extent - 1)
        if not in_range and digit is not digits[0][0]:
            return None
    return solution if offset == 0 else None


def _digits(index: Index) -> list[tuple[Axis, Size]] | None:
    """Returns axes and strides, most significant first, if the order that the hints propose is proven."""
    digits = sorted(
        ((axis, index.stride(axis)) for axis in in_order(index.axes)),
        key=lambda digit: (-hint(digit[1]), -hint(digit[0].extent)),
    )
    pairs = itertools.pairwise(digits)
    is_proven = all(provably_at_most(axis.extent * unit, above) for (_, above), (axis, unit) in pairs)
    return digits if is_proven else None


@dataclass(frozen=True)
class Alignment:
    """A renaming and splitting of two kernels' axes, under which they have `shared` in common."""

    substitution: Substitution
    shared: frozenset[Axis] = frozenset()

    def _then(self, step: Substitution, shared: frozenset[Axis]) -> Alignment:
        composed = {axis: index.substitute(step) for axis, index in self.substitution.items()}
        return Alignment(step | composed, shared)

    def unify(self, first: Index, second: Index, numbers: Iterator[int]) -> Alignment | None:
        """Extend this so that the first kernel's index equals the second's."""
        if first.lookups or second.lookups:
            return None
        first, second = first.substitute(self.substitution), second.substitute(self.substitution)
        if first is second:
            return self
        if first.offset != second.offset or first.windows or second.windows:
            return None
        if any(first.stride(axis) != second.stride(axis) for axis in self.shared):
            return None
        ours, theirs = self._innermost_unshared(first), self._innermost_unshared(second)
        if ours is None or theirs is None or first.stride(ours) != second.stride(theirs):
            return None
        if ours.extent == theirs.extent:
            extended = self._then({theirs: ours.index}, self.shared | {ours})
        elif split := Split.of(ours, theirs.extent) or Split.of(theirs, ours.extent):
            extended = self._then(split.substitution(numbers), self.shared)
        else:
            return None
        return extended.unify(first, second, numbers)

    def unshared(self, axes: Sequence[Axis]) -> Index:
        """A dense index over what is left of a kernel's axes."""
        whole = row_major(axes).substitute(self.substitution)
        left = sorted(whole.axes - self.shared, key=lambda axis: (-hint(whole.stride(axis)), axis.number))
        return row_major(left) if left else ZERO

    def _innermost_unshared(self, index: Index) -> Axis | None:
        candidates = index.axes - self.shared
        return min(candidates, key=lambda axis: (hint(index.stride(axis)), axis.number), default=None)
