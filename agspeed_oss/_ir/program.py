"""A whole graph: kernel launches and library calls in order, over variables that are written once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .dtypes import DType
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


@dataclass(frozen=True)
class Origin:
    """The graph node that a step came from."""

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


@dataclass(frozen=True, eq=False)
class Call:
    """A call to a library routine. Arguments and results may be nested in lists and tuples."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any
    origin: Origin
    fallback_reason: str | None = None  # None where a library call is what we want
    has_effects: bool = False  # it draws random numbers or communicates, so its order matters

    @cached_property
    def reads(self) -> Sequence[Variable]:
        return variables_in([self.args, self.kwargs])

    @cached_property
    def writes(self) -> Sequence[Variable]:
        return variables_in(self.results)


Step = Launch | Call


@dataclass
class Program:
    inputs: list[Variable] = field(default_factory=list)
    symbols: dict[Symbol, str] = field(default_factory=dict)  # Python expressions over `inputs`, in order
    steps: list[Step] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    returns_gradients: bool = False

    def __str__(self) -> str:
        names: dict[Variable, str] = {}

        def listed(variables: Iterable[Variable]) -> str:
            return ", ".join(names.setdefault(variable, f"b{len(names)}") for variable in variables)

        lines = [f"inputs {listed(self.inputs)}"]
        for step in self.steps:
            what = step.origin.op if isinstance(step, Call) else "kernel"
            lines.append(f"{listed(step.writes)} = {what}({listed(step.reads)})")
            if isinstance(step, Launch):
                lines += [f"    {line}" for line in str(step.kernel).splitlines()]
        return "\n".join([*lines, f"return {listed(variables_in(self.outputs))}"])


def origins_of(steps: Iterable[Step]) -> list[Origin]:
    found = {
        origin for step in steps for origin in (step.origins if isinstance(step, Launch) else [step.origin])
    }
    return sorted(found, key=lambda origin: origin.position)


def source_lines(steps: Iterable[Step]) -> list[str]:
    return list(dict.fromkeys(origin.source_line for origin in origins_of(steps) if origin.source_line))


def leaves(nested: Any) -> Iterator[Any]:
    if isinstance(nested, list | tuple | dict):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from leaves(item)
    else:
        yield nested


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, list | tuple):
        return (list if isinstance(nested, list) else tuple)(mapped(function, item) for item in nested)
    return function(nested)


def variables_in(nested: Any) -> list[Variable]:
    found = (leaf.buffer if isinstance(leaf, View) else leaf for leaf in leaves(nested))
    return list(dict.fromkeys(leaf for leaf in found if isinstance(leaf, Variable)))
