"""A kernel is a tuple of stores. Its axes, buffers and symbols are whatever those mention."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from .index import ZERO, Axis, Index, Lookup, in_order, points
from .interning import Interned
from .sizes import Size, Symbol, hint, symbols_of
from .values import (
    Apply,
    Bernoulli,
    Checked,
    Combine,
    Complaint,
    Constant,
    Dot,
    Indexed,
    Load,
    Parameter,
    Reduce,
    Rewrite,
    Scan,
    Value,
    topological,
)


@dataclass(frozen=True)
class Partial:
    """Makes a store the first half of a column reduction.

    The points of `across` are cut into `chunks` runs. Each run combines its values into its own copy of
    the result, `stride` elements after the previous one, and a later kernel combines the copies. That
    needs no atomics, and the result does not depend on the number of threads.

    Across the depth of a `Dot` that is stored, each run has its own part of that sum, which is split-K.
    """

    combine: Combine
    across: frozenset[Axis]
    chunks: int
    stride: Size


@dataclass(frozen=True)
class Scatter:
    """Makes a store accumulate at a computed position, which adds `position * stride` to its index.

    The result is dense, and starts from the identity. Several points of `across` may meet in one element.
    A point whose position is outside `range(extent)` is left out.
    """

    combine: Combine
    across: frozenset[Axis]
    position: Value
    extent: Size
    stride: Size


@dataclass(frozen=True)
class Store:
    parameter: Parameter
    index: Index
    value: Value
    partial: Partial | None = None
    scatter: Scatter | None = None

    @property
    def accumulation(self) -> Partial | Scatter | None:
        return self.partial or self.scatter

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.scatter.position, self.value) if self.scatter else (self.value,)

    @property
    def axes(self) -> frozenset[Axis]:
        return self.index.axes | self.accumulation.across if self.accumulation else self.index.axes

    def rewritten(self, rewrite: Rewrite, parameter: Parameter | None = None) -> Store:
        partial = self.partial and replace(self.partial, across=rewrite.axes(self.partial.across))
        scatter = self.scatter and replace(
            self.scatter, across=rewrite.axes(self.scatter.across), position=rewrite(self.scatter.position)
        )
        index, value = rewrite.index(self.index), rewrite(self.value)
        return Store(parameter or self.parameter, index, value, partial, scatter)


@dataclass(frozen=True, eq=False)
class Kernel(metaclass=Interned):
    stores: tuple[Store, ...]

    @cached_property
    def values(self) -> list[Value]:
        return topological(operand for store in self.stores for operand in store.operands)

    @cached_property
    def loads(self) -> list[Load]:
        return [value for value in self.values if isinstance(value, Load)]

    @cached_property
    def reductions(self) -> list[Reduce]:
        return [value for value in self.values if isinstance(value, Reduce)]

    @cached_property
    def scans(self) -> list[Scan]:
        return [value for value in self.values if isinstance(value, Scan)]

    @cached_property
    def dots(self) -> list[Dot]:
        return [value for value in self.values if isinstance(value, Dot)]

    @cached_property
    def checks(self) -> list[Checked]:
        return [value for value in self.values if isinstance(value, Checked)]

    @cached_property
    def complaints(self) -> list[Complaint]:
        return list(dict.fromkeys(check.complaint for check in self.checks))

    @cached_property
    def accesses(self) -> list[Store | Load]:
        return [*self.stores, *self.loads]

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The kernel's inputs, and then its outputs."""
        accesses: list[Store | Load] = [*self.loads, *self.stores]
        return tuple(dict.fromkeys(access.parameter for access in accesses))

    @cached_property
    def indices(self) -> list[Index]:
        """Every affine form in the kernel, the positions of windows included."""
        outer = [s.index for s in self.stores] + [v.index for v in self.values if isinstance(v, Indexed)]
        return list(dict.fromkeys(outer + [window.position for index in outer for window in index.windows]))

    @cached_property
    def reduced_sets(self) -> set[frozenset[Axis]]:
        across = {store.accumulation.across for store in self.stores if store.accumulation}
        return across | self.row_sets | {dot.over for dot in self.dots}

    @cached_property
    def row_sets(self) -> set[frozenset[Axis]]:
        """The axes of each reduction and scan."""
        return {reduction.over for reduction in self.reductions} | {scan.index.axes for scan in self.scans}

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The kernel's axes, which are outermost first once it is canonical."""
        return in_order(frozenset().union(*self.reduced_sets, *(index.axes for index in self.indices)))

    @cached_property
    def depth(self) -> frozenset[Axis]:
        """The axes that only the main loops of GEMMs run along."""
        return frozenset().union(*(dot.over for dot in self.dots))

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        sizes = [axis.extent for axis in self.axes] + [s.scatter.extent for s in self.stores if s.scatter]
        sizes += [store.accumulation.stride for store in self.stores if store.accumulation]
        for index in self.indices:
            sizes += [index.offset, *index.strides.values(), *(window.extent for window in index.windows)]
        return tuple(sorted(symbols_of(sizes)))

    @cached_property
    def traffic(self) -> int:
        """About how many bytes a launch moves."""
        return sum(map(footprint, self.accesses))

    def __str__(self) -> str:
        names = {value: f"v{number}" for number, value in enumerate(self.values)}
        lines = ["for " + ", ".join(f"{axis} < {axis.extent}" for axis in self.axes)]
        lines += [f"  {name}: {value.dtype} = {_describe(value, names)}" for value, name in names.items()]
        for store in self.stores:
            how = ""
            if partial := store.partial:
                how = f" ({partial.combine} across {_listed(partial.across)} in {partial.chunks} chunks)"
            elif scatter := store.scatter:
                at = f"{scatter.stride}*({names[scatter.position]} in :{scatter.extent})"
                how = f" ({scatter.combine} across {_listed(scatter.across)} at {at})"
            lines.append(f"  {store.parameter}[{store.index}] = {names[store.value]}{how}")
        return "\n".join(lines)


def footprint(access: Store | Load) -> int:
    elements = points(access.index.axes)
    if isinstance(access, Store) and access.scatter:
        elements = elements * (access.scatter.extent + points(access.scatter.across))
    return hint(elements) * access.parameter.dtype.bits // 8


def is_contiguous(access: Store | Load, axis: Axis | None) -> bool:
    """Whether neighbours along the axis are one element, or neighbours in memory."""
    scatter = access.scatter if isinstance(access, Store) else None
    if scatter and axis in scatter.across | scatter.position.axes:
        return False
    return access.index.stride(axis) in (0, 1) and axis not in access.index.irregular_axes


def _listed(axes: Iterable[Axis]) -> str:
    return " ".join(map(str, in_order(axes)))


def _spelled(index: Index, names: dict[Value, str]) -> str:
    text = str(index)
    for atom in index.strides:
        if isinstance(atom, Lookup):
            text = text.replace("?", names[atom.position], 1)
    return text


def _describe(value: Value, names: dict[Value, str]) -> str:
    operands = ", ".join(names[operand] for operand in value.operands)
    match value:
        case Constant():
            return value.literal
        case Load():
            return f"{value.parameter}[{_spelled(value.index, names)}]"
        case Scan():
            return f"running {value.combine}({operands}) along {value.index}"
        case Indexed():
            operands = _spelled(value.index, names)
        case Checked(complaint=complaint):
            operands += f", {complaint.error.__name__}({complaint.about('{}', complaint.size)!r})"
        case Bernoulli():
            operands += f", {value.threads} threads, vectors of {value.vector}, below {value.limit}"
        case Apply():
            return f"{value.op}({operands})"
        case Reduce():
            return f"{value.combine}({operands}) over {_listed(value.over)}"
        case Dot():
            return f"dot({operands}) over {_listed(value.over)}"
    return f"{type(value).__name__.lower()}({operands})"


def canonical(stores: Iterable[Store]) -> tuple[Kernel, tuple[int, ...]]:
    """The kernel with the fewest axes, numbered outermost first, and parameters numbered by first use.

    Also returns, for each new parameter, the number that it had before.
    """
    draft = Kernel(tuple(stores))
    mapping: dict[Axis, Index] = {}
    for number, run in enumerate(_contiguous_runs(draft)):
        mapping |= dict.fromkeys(run[:-1], ZERO) | {run[-1]: Axis(number, points(run)).index}
    renamed = {old: Parameter(number, old.dtype) for number, old in enumerate(draft.parameters)}
    rewrite = Rewrite(mapping, lambda load: Load(load.dtype, load.index, renamed[load.parameter]))
    kernel = Kernel(tuple(store.rewritten(rewrite, renamed[store.parameter]) for store in draft.stores))
    return kernel, tuple(old.number for old in draft.parameters)


def _contiguous_runs(kernel: Kernel) -> Sequence[list[Axis]]:
    """The axes in memory order, grouped where one loop can stand for several."""

    def nests(outer: Axis, inner: Axis) -> bool:
        return all((outer in axes) == (inner in axes) for axes in kernel.reduced_sets) and all(
            index.strides.get(outer, 0) == index.strides.get(inner, 0) * inner.extent
            for index in kernel.indices
        )

    widest = max((access.index for access in kernel.accesses), key=lambda index: len(index.axes))

    def spacing(axis: Axis) -> int:
        jumps = (stride for position, stride in widest.lookups.items() if axis in position.axes)
        return hint(sum(jumps, widest.stride(axis)))

    ordered = sorted(kernel.axes, key=lambda axis: (axis in widest.axes, -spacing(axis)))
    runs = [ordered[:1]] if ordered else []
    for outer, inner in itertools.pairwise(ordered):
        if nests(outer, inner):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    return runs
