"""A routine is one implementation of an instruction, and the autotuner chooses among several.

A kernel has a routine for each configuration. A library call has the candidates that op families register.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from agspeed_oss._support.cache import Cache

from .ir.program import Buffer, Call, Variable, View, leaves, mapped
from .ir.sizes import Polynomial, Symbol, evaluate

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Sizes:
    """The values of a program's symbols."""

    values: Mapping[Symbol, int]

    def __call__(self, nested: Any) -> Any:
        """Puts a number in the place of each size, and a view in that of each buffer."""
        return mapped(self._known, nested)

    def _known(self, value: Any) -> Any:
        match value:
            case Polynomial():
                return evaluate(value, self.values)
            case Buffer():
                return self._known(value.whole)
            case View():
                return View(value.buffer, *self((value.sizes, value.strides, value.offset)))
        return value


@dataclass(frozen=True)
class BoundRoutine:
    """A routine at known sizes.

    If it `fills`, `run` gets the instruction's operands and then its results. If not, it gets the operands,
    and returns the results. `thunk` does the same inside the executor.
    """

    run: Callable[[Sequence[Tensor]], Any]
    fills: bool = True
    thunk: Any = None
    calls_torch: bool = False  # the thunk is an op, which takes the call's own arguments
    serves_any_sizes: bool = False  # the thunk does, so other sizes need not come back to Python


class Routine(Protocol):
    def __call__(self, sizes: Sizes, /) -> BoundRoutine:
        """Binds the routine to sizes, and does now whatever depends only on those."""


def in_python(call: Call, function: Callable[..., Any]) -> Routine:
    """`function` takes the call's arguments, and returns its results."""

    def prepare(sizes: Sizes) -> BoundRoutine:
        def run(operands: Sequence[Tensor]) -> Any:
            args, kwargs = arguments_of(call, operands, sizes)
            return [tensor for _, tensor in results_of(call, function(*args, **kwargs))]

        return BoundRoutine(run, fills=False)

    return prepare


def filling(call: Call, function: Callable[..., Any]) -> Routine:
    """`function` takes the call's arguments, and its results as `out`."""

    def prepare(sizes: Sizes) -> BoundRoutine:
        def run(tensors: Sequence[Tensor]) -> None:
            args, kwargs = arguments_of(call, tensors, sizes)
            results = iter(tensors[len(call.operands) :])
            function(*args, **kwargs, out=mapped(lambda result: result and next(results), call.results))

        return BoundRoutine(run)

    return prepare


def by_torch(call: Call, op: Any = None) -> Routine:
    """Makes a routine of the call's own op, or else of `op`, which has its parameters and maybe `out`."""
    op = op or call.target
    routine = (filling if op.name().endswith(".out") else in_python)(call, op)

    def prepare(sizes: Sizes) -> BoundRoutine:
        bound = routine(sizes)
        thunk = thunk_calling(op, bound.fills)
        return BoundRoutine(bound.run, bound.fills, thunk, calls_torch=True, serves_any_sizes=True)

    return prepare


def thunk_calling(op: Any, fills: bool) -> Any:
    name, _, overload = op.name().partition(".")
    return torch.classes.agspeed_executor.Thunk.calling(name, overload, fills)


def arguments_of(
    call: Call, operands: Sequence[Tensor], sizes: Sizes, others: Mapping[Variable, Any] | None = None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """`others` has the values of the variables that are no buffers."""
    tensors = iter(operands)

    def actual(value: Any) -> Any:
        if isinstance(value, Variable):
            return (others or {})[value]
        return next(tensors) if isinstance(value, View) else sizes(value)

    return mapped(actual, call.args), mapped(actual, call.kwargs)


def results_of(call: Call, returned: Any) -> list[tuple[Variable, Any]]:
    """Pairs each of the call's writes with its value."""

    def pairs(declared: Any, found: Any) -> list[Any]:
        if isinstance(declared, list | tuple):
            return [pair for each in zip(declared, found, strict=True) for pair in pairs(*each)]
        return [] if declared is None else [(declared, found)]

    return pairs(call.results, returned)


@dataclass(frozen=True)
class Pending:
    """A routine whose code is still compiling."""

    wait: Callable[[], Routine | None]  # None if that fails


Candidates = dict[str, Routine | Pending]

CANDIDATES: dict[tuple[Any, str], list[Callable[[Call, Cache], Candidates]]] = defaultdict(list)


def register_candidates(*ops: Any, on: str | Sequence[str]) -> Callable[[Function], Function]:
    """Registers `find(call, cache)`, which names a call's candidates for autotuning on those devices.

    They must accept it at any sizes. The first is the default. With none, the call stays as it is.
    """

    def register(find: Function) -> Function:
        for op in ops:
            for kind in [on] if isinstance(on, str) else on:
                CANDIDATES[op, kind].append(find)
        return find

    return register


def candidates_for(call: Call, cache: Cache) -> Candidates:
    tensors = [*call.reads, *leaves(call.results)]
    buffers = [tensor for tensor in tensors if isinstance(tensor, Buffer)]
    if len({buffer.device for buffer in buffers}) != 1 or any(type(t) is Variable for t in tensors):
        return {}
    if any(0 in buffer.sizes for buffer in buffers):
        return {}
    registered = CANDIDATES.get((call.target, buffers[0].device.type), ())
    return {name: routine for find in registered for name, routine in find(call, cache).items()}
