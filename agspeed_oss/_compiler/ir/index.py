"""An index is `offset + stride * atom + ...`, with strides that are never negative."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from .interning import Interned
from .sizes import Size, product

if TYPE_CHECKING:
    from .values import Value


@dataclass(frozen=True, eq=False)
class Axis(metaclass=Interned):
    """A loop variable that runs over `range(extent)`."""

    number: int
    extent: Size

    @cached_property
    def index(self) -> Index:
        return Index(0, ((self, 1),))

    def __str__(self) -> str:
        return f"i{self.number}"


@dataclass(frozen=True, eq=False)
class Window(metaclass=Interned):
    """A position that counts only while it lies in `range(extent)`. A load outside it touches no memory.

    This is how pad and concatenate read their pieces. Since the guard is part of the index, it follows
    the index through every substitution, and range analysis can treat a window like an axis.

    What such a load gives is undefined, since fusion may put any computation in its place. So it is used
    only under an `Inside`, which `Nest.load_at` adds.
    """

    position: Index
    extent: Size

    @cached_property
    def index(self) -> Index:
        return Index(0, ((self, 1),))

    def __str__(self) -> str:
        return f"({self.position} in :{self.extent})"


@dataclass(frozen=True, eq=False)
class Lookup(metaclass=Interned):
    """A position that is computed, so that a load at it is a gather. Build one with `lookup`.

    That confines it to `range(extent)` whatever the data are, so range analysis can treat it like an axis.
    """

    position: Value
    extent: Size

    @cached_property
    def index(self) -> Index:
        return Index(0, ((self, 1),))

    def __str__(self) -> str:
        return f"(? in :{self.extent})"


Atom = Axis | Window | Lookup


@dataclass(frozen=True, eq=False)
class Index(metaclass=Interned):
    """An affine function of atoms. Build one with `affine`, which puts the terms in canonical order."""

    offset: Size
    terms: tuple[tuple[Atom, Size], ...]

    @cached_property
    def strides(self) -> dict[Atom, Size]:
        return dict(self.terms)

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """Every window that guards this index, nested ones included."""
        direct = [atom for atom, _ in self.terms if isinstance(atom, Window)]
        return tuple(dict.fromkeys(w for window in direct for w in (*window.position.windows, window)))

    @cached_property
    def lookups(self) -> dict[Value, Size]:
        """Each computed position, with its stride. A window may hold none."""
        strides: dict[Value, Size] = {}
        for atom, stride in self.terms:
            if isinstance(atom, Lookup):
                strides[atom.position] = strides.get(atom.position, 0) + stride
        return strides

    @cached_property
    def flat(self) -> Index:
        """The same number without its guards and its lookups: an affine function of axes alone."""
        if not self.windows and not self.lookups:
            return self
        parts = (
            (atom.position.flat if isinstance(atom, Window) else atom.index, stride)
            for atom, stride in self.terms
            if not isinstance(atom, Lookup)
        )
        return affine(parts, self.offset)

    @cached_property
    def irregular_axes(self) -> frozenset[Axis]:
        """The axes along which a lookup varies."""
        return frozenset().union(*(position.axes for position in self.lookups))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.irregular_axes.union(atom for atom, _ in self.flat.terms if isinstance(atom, Axis))

    @cached_property
    def largest(self) -> Size:
        return sum((stride * (atom.extent - 1) for atom, stride in self.terms), self.offset)

    def stride(self, axis: Axis | None) -> Size:
        return self.flat.strides.get(axis, 0) if axis else 0

    def substitute(
        self, mapping: Mapping[Axis, Index], rewrite: Callable[[Value], Value] | None = None
    ) -> Index:
        """Replaces axes. An index with lookups needs `rewrite`, which does the same to their positions."""

        def image(atom: Atom) -> Index:
            if isinstance(atom, Lookup):
                assert rewrite
                return Lookup(rewrite(atom.position), atom.extent).index
            if isinstance(atom, Window):
                return Window(atom.position.substitute(mapping), atom.extent).index
            return mapping.get(atom, atom.index)

        return affine(((image(atom), stride) for atom, stride in self.terms), self.offset)

    def spelled(self, number: Callable[[int], str] = str) -> str:
        def size(size: Size) -> str:
            return number(size) if isinstance(size, int) else size.spelled(number)

        parts = [str(atom) if stride == 1 else f"{size(stride)}*{atom}" for atom, stride in self.terms]
        return " + ".join([*parts, size(self.offset)] if self.offset != 0 or not parts else parts)

    __str__ = spelled


ZERO = Index(0, ())


def affine(parts: Iterable[tuple[Index, Size]], offset: Size = 0) -> Index:
    """`offset` plus the sum of `index * factor` over the parts."""
    strides: dict[Atom, Size] = {}
    for index, factor in parts:
        offset = offset + index.offset * factor
        for atom, stride in index.terms:
            strides[atom] = strides.get(atom, 0) + stride * factor
    terms = sorted(
        (term for term in strides.items() if term[1] != 0),
        key=lambda term: (term[0].number, "") if isinstance(term[0], Axis) else (-1, str(term[0])),
    )
    return Index(offset, tuple(terms))


def row_major(axes: Sequence[Axis]) -> Index:
    """The position in a dense array whose dimensions are these axes, outermost first."""
    return affine((axis.index, points(axes[place + 1 :])) for place, axis in enumerate(axes))


def points(axes: Iterable[Axis]) -> Size:
    return product(axis.extent for axis in axes)


def in_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis.number))
