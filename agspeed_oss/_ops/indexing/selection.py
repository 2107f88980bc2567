"""Describes which elements of a table an op means. A gather and its scatter share one `Selection`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size, provably_at_most
from agspeed_oss._compiler.ir.values import Checked, Complaint, Value, where
from agspeed_oss._compiler.lower.layout import Sizes
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.lower.site import Declined

OUT_OF_RANGE = Complaint(IndexError, "index out of range in self")


def out_of_bounds(error: type[IndexError] | type[RuntimeError], dim: int, size: Size) -> Complaint:
    return Complaint(error, f"index {{}} is out of bounds for dimension {dim} with size {{size}}", size)


def position_type(extent: Size) -> DType:
    return DType.I32 if provably_at_most(extent, 2**31 - 1) else DType.I64


@dataclass(frozen=True)
class Subscript:
    """Positions along one dimension of the table. They are broadcast from the right."""

    indices: View
    extent: Size
    complaint: Complaint | None  # None if they were checked in forward
    wraps: bool = False  # a negative one counts from the end

    def __post_init__(self) -> None:
        if self.indices.dtype not in (DType.I32, DType.I64):
            raise Declined("its indices are no integers")
        if not provably_at_most(1, self.extent):
            raise Declined("a tensor is empty")

    def position(self, nest: Nest) -> Value:
        if self.complaint is None:
            return nest.load(self.indices)
        index = nest.load(self.indices).to(DType.I64)
        is_valid = (index >= (-self.extent if self.wraps else 0)) & (index < self.extent)
        index = Checked(DType.I64, index, is_valid, self.complaint)
        index = where(index < 0, index + self.extent, index) if self.wraps else index
        return nest.once(index.to(position_type(self.extent)))

    def varies_along(self, dim_from_the_right: int) -> bool:
        sizes, strides, dim = self.indices.sizes, self.indices.strides, dim_from_the_right
        return -dim <= len(sizes) and sizes[dim] != 1 and strides[dim] != 0


@dataclass(frozen=True)
class Selection:
    sizes: Sizes  # of what is selected
    along: tuple[int | Subscript, ...]  # each of the table's dimensions is one of those, or is indexed

    @property
    def subscripts(self) -> list[Subscript]:
        return [each for each in self.along if isinstance(each, Subscript)]

    @property
    def indexed_dims(self) -> list[int]:
        """The dimensions of the selection that come from indices. They are adjacent."""
        return [dim for dim in range(len(self.sizes)) if dim not in self.along]


def dimension(table: Sizes, dim: int) -> int:
    if not table:
        raise Declined("a tensor has no dimensions")
    return dim % len(table)


def slices(
    table: Sizes, dim: int, indices: View, complaint: Complaint | None, wraps: bool = False
) -> Selection:
    """Selects as `index_select` and `embedding` do, where the indices' dimensions take the place of one."""
    return _blocks(table, {dim: Subscript(indices, table[dim], complaint, wraps)})


def elements(table: Sizes, dim: int, indices: View) -> Selection:
    """Selects as `gather` does, with an index for each element."""
    dim = dimension(table, dim)
    if len(indices.sizes) != len(table):
        raise Declined("a tensor has no dimensions")
    subscript = Subscript(indices, table[dim], out_of_bounds(RuntimeError, dim, table[dim]))
    return Selection(indices.sizes, tuple(subscript if d == dim else d for d in range(len(table))))


def subscripted(table: Sizes, indices: Sequence[View | None]) -> Selection:
    """Selects as `table[:, i, j]` does."""
    given = [(dim, each) for dim, each in enumerate(indices) if each]
    subscripts = {
        dim: Subscript(each, table[dim], out_of_bounds(IndexError, number, table[dim]), wraps=True)
        for number, (dim, each) in enumerate(given)
    }
    return _blocks(table, subscripts)


def _blocks(table: Sizes, subscripts: dict[int, Subscript]) -> Selection:
    """The subscripts are broadcast. Their dimensions go in front, unless they index adjacent ones."""
    common = broadcast([each.indices.sizes for each in subscripts.values()])
    whole = [dim for dim in range(len(table)) if dim not in subscripts]
    place = min(subscripts) if max(subscripts) - min(subscripts) < len(subscripts) else 0
    before, after = whole[:place], whole[place:]
    along: dict[int, int | Subscript] = {dim: n + len(common) * (n >= place) for n, dim in enumerate(whole)}
    for dim, subscript in subscripts.items():
        view, ones = subscript.indices, (1,) * len(after)
        padded = replace(view, sizes=view.sizes + ones, strides=view.strides + ones)
        along[dim] = replace(subscript, indices=padded)
    sizes = (*(table[dim] for dim in before), *common, *(table[dim] for dim in after))
    return Selection(sizes, tuple(along[dim] for dim in range(len(table))))


def broadcast(shapes: Sequence[Sizes]) -> Sizes:
    result: list[Size] = []
    for dim in range(-max(map(len, shapes)), 0):
        sizes = {shape[dim] for shape in shapes if -dim <= len(shape)} - {1}
        if len(sizes) > 1:
            raise Declined("its shapes may not agree")
        result.append(next(iter(sizes), 1))
    return tuple(result)
