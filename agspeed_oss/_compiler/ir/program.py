"""A program is a list of instructions, kernel launches and library calls, over variables written once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Protocol

from .dtypes import DType
from .formulas import Formula
from .kernel import Kernel
from .sizes import Size, Symbol


@dataclass(frozen=True, eq=False)
class Variable:
    """Any Python object that the program holds. Only library calls can use one that is no `Buffer`."""


@dataclass(frozen=True, eq=False)
class Buffer(Variable):
    """A tensor that kernels can address."""

    dtype: DType
    device: Any
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]

    @property
    def whole(self) -> View:
        return View(self, self.sizes, self.strides, 0)


@dataclass(frozen=True)
class View:
    buffer: Buffer
    sizes: tuple[Size, ...]
    strides: tuple[Size, ...]
    offset: Size

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    @property
    def span(self) -> Size:
        """How many elements lie from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))


@dataclass(frozen=True)
class Origin:
    """The graph node that an instruction came from."""

    position: int
    op: str
    source_line: str | None


@dataclass(frozen=True, eq=False)
class Launch:
    kernel: Kernel
    buffers: tuple[Buffer, ...]  # one for each of the kernel's parameters
    origins: frozenset[Origin]

    @cached_property
    def reads(self) -> Sequence[Buffer]:
        return self.buffers[: -len(self.kernel.stores)]

    @cached_property
    def writes(self) -> Sequence[Buffer]:
        return self.buffers[-len(self.kernel.stores) :]

    @cached_property
    def operands(self) -> list[View]:
        return [buffer.whole for buffer in self.reads]


@dataclass(frozen=True, eq=False)
class Call:
    """A library call: an op that is no kernel of ours. Its arguments and results may be nested."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any
    origin: Origin
    fallback_reason: str | None = None  # None where a library call is what we want
    has_effects: bool = False  # it draws random numbers or communicates, so its order matters
    writes_to_inputs: bool = False

    def __post_init__(self) -> None:
        # Calls of one shape share a routine, which tells its operands apart by identity.
        args, kwargs = mapped(lambda x: replace(x) if isinstance(x, View) else x, (self.args, self.kwargs))
        vars(self).update(args=args, kwargs=kwargs)

    @property
    def is_view(self) -> bool:
        return getattr(self.target, "is_view", False)

    @cached_property
    def reads(self) -> Sequence[Variable]:
        return variables_in([self.args, self.kwargs])

    @cached_property
    def writes(self) -> Sequence[Variable]:
        return variables_in(self.results)

    @cached_property
    def operands(self) -> list[View]:
        return [leaf for leaf in leaves([self.args, self.kwargs]) if isinstance(leaf, View)]


Instruction = Launch | Call


@dataclass(frozen=True)
class Given:
    """A symbol that is an input itself, or one of an input's sizes or strides."""

    input: int
    what: Literal["value", "size", "stride"]
    dim: int = 0

    def __str__(self) -> str:
        part = "" if self.what == "value" else f"{self.what} {self.dim} of "
        return f"{part}input {self.input}"


class Derived(Protocol):
    """A symbol that is no polynomial of earlier ones, such as a quotient."""

    @property
    def formula(self) -> Formula | None:
        """It is None if the executor cannot compute the symbol, as where a float is rounded."""

    def __call__(self, given: Mapping[Symbol, int]) -> int: ...


@dataclass
class Program:
    inputs: list[Variable] = field(default_factory=list)
    symbols: dict[Symbol, Given | Derived] = field(default_factory=dict)  # in an order that evaluates
    constants: dict[Variable, Any] = field(default_factory=dict)
    instructions: list[Instruction] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)  # from a result to the input it replaces
    incoming_gradients: set[Buffer] = field(default_factory=set)  # these inputs come with any strides
    returns_gradients: bool = False

    @property
    def written_inputs(self) -> list[Buffer]:
        """The inputs that a kernel overwrites, or that are the first argument of a copy at the end."""
        by_calls = [i.args[0] for i in self.instructions if isinstance(i, Call) and i.writes_to_inputs]
        return [v for v in (*self.overwrites.values(), *variables_in(by_calls)) if isinstance(v, Buffer)]


def aliases_of(variables: Iterable[Variable], instructions: Iterable[Instruction]) -> set[Variable]:
    """Returns the views that library calls make of the variables, such as a complex tensor's real one."""
    given, found = set(variables), set[Variable]()
    for inst in instructions:
        if isinstance(inst, Call) and inst.is_view and (inst.reads[0] in given or inst.reads[0] in found):
            found.update(inst.writes)
    return found


def origins_of(instructions: Iterable[Instruction]) -> list[Origin]:
    found = {origin for i in instructions for origin in (i.origins if isinstance(i, Launch) else [i.origin])}
    return sorted(found, key=lambda origin: origin.position)


def source_lines(instructions: Iterable[Instruction]) -> list[str]:
    return list(dict.fromkeys(each.source_line for each in origins_of(instructions) if each.source_line))


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves(item)
    else:
        yield nested


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, list | tuple):
        return (list if isinstance(nested, list) else tuple)(mapped(function, item) for item in nested)
    if isinstance(nested, dict):
        return {key: mapped(function, item) for key, item in nested.items()}
    return function(nested)


def variables_in(nested: Any) -> list[Variable]:
    found = (leaf.buffer if isinstance(leaf, View) else leaf for leaf in leaves(nested))
    return list(dict.fromkeys(leaf for leaf in found if isinstance(leaf, Variable)))
