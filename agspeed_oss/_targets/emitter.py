"""The renderers' base class keeps nested scopes, and writes each value once, as far out as it can go."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.index import Axis, points
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._compiler.ir.values import Apply, Constant, Value


@dataclass
class Scope:
    bound: frozenset[Axis]
    lines: list[str] = field(default_factory=list)
    names: dict[Value, str] = field(default_factory=dict)


class Emitter(ABC):
    INDENT: str
    QUOTIENT: str
    spelled: Callable[[Size], str] = str

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.scopes = [Scope(frozenset())]
        self._numbers = itertools.count()

    @abstractmethod
    def expression(self, value: Value) -> str:
        """Source that computes a value, other than a reduction. Only the values that it names are written."""

    @abstractmethod
    def assignment(self, name: str, expression: str) -> str: ...

    def line(self, text: str) -> None:
        self.scopes[-1].lines.append(text)

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    @contextmanager
    def nested(
        self, opening: str | None, closing: str | None = None, binds: Iterable[Axis] = ()
    ) -> Iterator[None]:
        """A block, or without an opening just a scope. It joins its parent last, after all hoisted lines."""
        self.scopes.append(scope := Scope(self.scopes[-1].bound.union(binds)))
        yield
        self.scopes.pop()
        body = [opening, *(self.INDENT + line for line in scope.lines)] if opening else scope.lines
        self.scopes[-1].lines += body + ([closing] if closing else [])

    def define(self, value: Value, expression: str, depth: int = -1) -> str:
        scope = self.scopes[depth]
        name = scope.names[value] = self.fresh("v")
        scope.lines.append(self.assignment(name, expression))
        return name

    def name(self, value: Value) -> str:
        for scope in self.scopes:
            if value in scope.names:
                return scope.names[value]
        return self.define(value, self.expression(value), self._outermost_scope(value))

    def _outermost_scope(self, value: Value) -> int:
        """Returns the depth of the scope that has the value, or else of the first with all that it needs."""
        for depth, scope in enumerate(self.scopes):
            if value in scope.names:
                return depth
        outermost = next(depth for depth, scope in enumerate(self.scopes) if value.axes <= scope.bound)
        return max([outermost, *map(self._outermost_scope, value.operands)])

    def unflatten(self, position: str, axes: Sequence[Axis]) -> None:
        """Define the axes from one number that counts through all of their points."""
        for place, axis in enumerate(axes):
            step = points(axes[place + 1 :])
            digit = position if step == 1 else f"{position} {self.QUOTIENT} {self.spelled(step)}"
            digit = f"{digit} % {self.spelled(axis.extent)}" if place else digit
            self.line(self.assignment(str(axis), digit))


def sigmoids_exp(denominator: Value) -> Value | None:
    """Returns the `exp(x)` in fp32's `1 + exp(x)`, which each target has a cheaper way to compute."""
    match denominator:
        case Apply(DType.F32, "add", (Constant(_, "1.0"), Apply(_, "exp") as exp)):
            return exp
    return None
