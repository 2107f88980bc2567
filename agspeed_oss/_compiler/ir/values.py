"""The expression DAG of a kernel.

Every value knows the axes that it varies along. Broadcasting, hoisting out of loops and the order of
reductions all follow from that. Arithmetic happens in 32 or 64 bits only; a value of a narrower type is
a rounded number that is about to be stored or widened again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from .dtypes import DType
from .index import Axis, Index, Lookup, affine
from .interning import Interned
from .sizes import Polynomial, Size

Combine = Literal["add", "maximum", "minimum"]
Running = Literal["add", "mul", "logaddexp"]

# Every operation that `Apply` can name, with its rough cost in vector instructions.
COSTS = {
    **dict.fromkeys(["add", "sub", "mul", "neg", "abs", "where"], 1),
    **dict.fromkeys(["eq", "ne", "lt", "le", "and", "or", "xor", "not"], 1),
    **dict.fromkeys(["maximum", "minimum", "floor", "ceil", "trunc", "rint"], 2),
    **dict.fromkeys(["div", "sqrt"], 6),
    **dict.fromkeys(["exp", "expm1", "log", "log1p"], 16),
    **dict.fromkeys(["tanh", "erf", "sin", "cos"], 30),
    "pow": 200,
    # For fp32, with an absolute error of about one rounding of 1. `fast_exp` takes no positive number.
    "fast_exp": 12,
    "fast_erf": 22,
}
COMPARISONS = ("eq", "ne", "lt", "le")


@dataclass(frozen=True, eq=False)
class Parameter(metaclass=Interned):
    """A kernel's buffer, known only by position, so that repeated layers give the same kernel."""

    number: int
    dtype: DType

    def __str__(self) -> str:
        return f"p{self.number}"


@dataclass(frozen=True, eq=False)
class Value(metaclass=Interned):
    dtype: DType

    @property
    def operands(self) -> tuple[Value, ...]:
        return ()

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*(operand.axes for operand in self.operands))

    def to(self, dtype: DType) -> Value:
        """Convert, rounding if the type is narrower."""
        if dtype is self.dtype:
            return self
        if isinstance(self, Cast) and self.source.dtype is dtype and self.dtype is dtype.widened:
            return self.source
        return Cast(dtype, self)

    def __add__(self, other: Operand) -> Value:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Value:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Value:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Value:
        return apply("mul", self, other)

    def __rmul__(self, other: Operand) -> Value:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return apply("div", other, self)

    def __neg__(self) -> Value:
        return apply("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Value:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Value:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Value:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Value:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Value:
        return apply("or", self, other)

    def __xor__(self, other: Operand) -> Value:
        return apply("xor", self, other)

    def __invert__(self) -> Value:
        return apply("not", self)


Operand = Value | float | Polynomial


@dataclass(frozen=True, eq=False)
class Constant(Value):
    literal: str  # as text, since 0.0 == -0.0 and nan != nan would both mislead the interning

    @property
    def number(self) -> float:
        return float(self.literal) if self.dtype.is_float else int(self.literal)


@dataclass(frozen=True, eq=False)
class Indexed(Value):
    index: Index

    @property
    def operands(self) -> tuple[Value, ...]:
        return tuple(self.index.lookups)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.index.axes


@dataclass(frozen=True, eq=False)
class Position(Indexed):
    """The index itself as an integer, wrapped to the type's width."""


@dataclass(frozen=True, eq=False)
class Inside(Indexed):
    """Whether the index lies inside all of its windows."""


@dataclass(frozen=True, eq=False)
class Load(Indexed):
    parameter: Parameter


@dataclass(frozen=True, eq=False)
class Scan(Indexed):
    """The source, combined over the points up to this one. The index counts them, in their order."""

    source: Value
    combine: Running

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.source.axes | self.index.axes


@dataclass(frozen=True, eq=False)
class Unary(Value):
    source: Value

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.source,)


@dataclass(frozen=True, eq=False)
class Cast(Unary):
    pass


@dataclass(frozen=True, eq=False)
class Reduce(Unary):
    combine: Combine
    over: frozenset[Axis]

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return self.source.axes - self.over


@dataclass(frozen=True, eq=False)
class Dot(Value):
    """An element of a GEMM: the products of two 16-bit floats, summed in fp32 over the depth axes.

    What its operands compute is the GEMM's prologue, and what is computed from it is the epilogue.
    """

    left: Value
    right: Value
    over: frozenset[Axis]

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.left, self.right)

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return (self.left.axes | self.right.axes) - self.over


@dataclass(frozen=True, eq=False)
class Apply(Value):
    op: str
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Bernoulli(Value):
    """Whether the 32 bits that ATen's dropout on a GPU draws for this position in memory are below `limit`.

    The threads of ATen's kernel take turns at vectors of elements. Each has a subsequence of Philox4x32-10
    to itself, and takes one word after another from it, beginning at the generator's offset.
    """

    seed: Value
    offset: Value
    position: Value
    threads: int
    vector: int  # a multiple of the four words that one value of the counter gives
    limit: int

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.seed, self.offset, self.position)


@dataclass(frozen=True)
class Complaint:
    """What eager raises for an index that is out of range."""

    error: type[IndexError] | type[RuntimeError]
    text: str  # it may have "{}" for the index, and "{size}"
    size: Size = 0

    def about(self, index: object, size: object) -> str:
        return self.text.format(index, size=size)


@dataclass(frozen=True, eq=False)
class Checked(Value):
    """An index or a label, in 64 bits. Where `valid` is false, the launch fails once it has ended."""

    label: Value
    valid: Value
    complaint: Complaint

    @property
    def operands(self) -> tuple[Value, ...]:
        return (self.label, self.valid)


def lift(operand: Operand, dtype: DType) -> Value:
    """A value, Python number or symbolic size as a value of the given type."""
    if isinstance(operand, Value):
        return operand.to(dtype)
    if isinstance(operand, Polynomial):
        return Position(DType.I64, affine((), operand)).to(dtype)
    if dtype is DType.BOOL:
        return Constant(dtype, str(int(bool(operand))))
    if dtype.is_float:
        return Constant(dtype.widened, repr(float(operand))).to(dtype)
    half = 2 ** (dtype.widened.bits - 1)
    return Constant(dtype.widened, str((int(operand) + half) % 2**dtype.widened.bits - half)).to(dtype)


def apply(op: str, *operands: Operand) -> Value:
    """Numbers take the type of the values beside them. The values must already agree."""
    (dtype,) = {operand.dtype for operand in operands if isinstance(operand, Value)}
    assert op in COSTS and dtype is dtype.widened, f"{op} on {dtype}"
    arguments = tuple(lift(operand, dtype) for operand in operands)
    if op == "mul" and lift(1, dtype) in arguments:
        return arguments[arguments[0] is lift(1, dtype)]
    return Apply(DType.BOOL if op in COMPARISONS else dtype, op, arguments)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    (dtype,) = {operand.dtype for operand in (if_true, if_false) if isinstance(operand, Value)}
    return Apply(dtype, "where", (condition, lift(if_true, dtype), lift(if_false, dtype)))


def inside(coordinates: Iterable[Index]) -> Value:
    """Whether each coordinate lies in its windows. At least one must have some."""
    return Inside(DType.BOOL, affine((at, 1) for at in coordinates if at.windows))


def lookup(position: Value, extent: Size) -> Index:
    """A computed integer as a coordinate. Outside `range(extent)` it counts as 0."""
    return Lookup(where((position >= 0) & (position < extent), position, 0), extent).index


def identity(combine: Combine | Running, dtype: DType) -> Value:
    """What a reduction or a scan starts from."""
    largest = math.inf if dtype.is_float else 2 ** (dtype.bits - 1) - 1
    smallest = -math.inf if dtype.is_float else -largest - 1
    starts = {"add": 0, "mul": 1, "logaddexp": smallest, "maximum": smallest, "minimum": largest}
    return lift(starts[combine], dtype)


def topological(roots: Iterable[Value]) -> list[Value]:
    """The roots and all that they depend on, operands first."""
    seen: dict[Value, None] = {}

    def visit(value: Value) -> None:
        if value not in seen:
            for operand in value.operands:
                visit(operand)
            seen[value] = None

    for root in roots:
        visit(root)
    return list(seen)


_OTHER_COSTS: dict[type[Value], int] = {Scan: 64, Bernoulli: 24}


def cost(values: Iterable[Value]) -> int:
    return sum(COSTS[v.op] if isinstance(v, Apply) else _OTHER_COSTS.get(type(v), 0) for v in values)


class Rewrite:
    """A memoised substitution of axes, which hands each rewritten load to `on_load` for replacement."""

    def __init__(self, mapping: Mapping[Axis, Index], on_load: Callable[[Load], Value] | None = None) -> None:
        self.mapping = mapping
        self.on_load = on_load
        self._done: dict[Value, Value] = {}

    def index(self, index: Index) -> Index:
        is_untouched = index.axes.isdisjoint(self.mapping) and not index.lookups
        return index if is_untouched else index.substitute(self.mapping, self)

    def axes(self, axes: frozenset[Axis]) -> frozenset[Axis]:
        return frozenset().union(*(self.mapping.get(axis, axis.index).axes for axis in axes))

    def __call__(self, value: Value) -> Value:
        if value not in self._done:
            self._done[value] = self._rebuild(value)
        return self._done[value]

    def _rebuild(self, value: Value) -> Value:
        match value:
            case Apply(dtype, op, arguments):
                return Apply(dtype, op, tuple(map(self, arguments)))
            case Load(dtype, index, parameter):
                load = Load(dtype, self.index(index), parameter)
                return self.on_load(load) if self.on_load else load
            case Scan(dtype, index, source, combine):
                return Scan(dtype, self.index(index), self(source), combine)
            case Indexed(dtype, index):
                return type(value)(dtype, self.index(index))
            case Cast(dtype, source):
                return self(source).to(dtype)
            case Reduce(dtype, source, combine, over):
                return Reduce(dtype, self(source), combine, self.axes(over))
            case Dot(dtype, left, right, over):
                return Dot(dtype, self(left), self(right), self.axes(over))
            case Bernoulli(dtype, seed, offset, position, threads, vector, limit):
                return Bernoulli(dtype, self(seed), self(offset), self(position), threads, vector, limit)
            case Checked(dtype, label, valid, complaint):
                return Checked(dtype, self(label), self(valid), complaint)
        return value
