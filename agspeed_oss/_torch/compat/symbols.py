"""Turns dynamic shapes into plain data: what a trace assumes about them, and their values in a graph."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.types import py_sym_types

_SYMBOLIC = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}


def is_symbolic(value: object) -> bool:
    return isinstance(value, py_sym_types)


def depends_on_data(number: Any) -> bool:
    return not number.node.expr.free_symbols <= examples_in(number.node.shape_env).keys()


@dataclass(frozen=True)
class Formula:
    """Holds a symbolic number without its shape environment."""

    expression: sympy.Basic
    kind: type

    @staticmethod
    def of(number: Any) -> Any:
        """A plain number stays as it is."""
        return Formula(number.node.expr, number.node.pytype) if is_symbolic(number) else number

    def number_in(self, environment: Any) -> Any:
        from torch.fx.experimental.sym_node import SymNode

        example = self.kind(self.expression.xreplace(examples_in(environment)))
        return _SYMBOLIC[self.kind](SymNode(self.expression, environment, self.kind, example))


@dataclass(frozen=True)
class Symbols:
    """Holds each symbol's example value, and the range that the guards keep it in."""

    examples: dict[sympy.Symbol, sympy.Number]
    ranges: dict[sympy.Symbol, tuple[sympy.Basic, sympy.Basic]]

    def revived(self) -> Any:
        """Returns a fake mode in which the symbols keep their examples, and so give the same kernels."""
        from torch.fx.experimental.symbolic_shapes import ShapeEnv
        from torch.utils._sympy.value_ranges import ValueRanges

        environment = ShapeEnv()
        examples_in(environment).update(self.examples)
        environment.var_to_range.update({name: ValueRanges(*ends) for name, ends in self.ranges.items()})
        return torch._subclasses.FakeTensorMode(shape_env=environment)


class Assumptions:
    """Tracks what the frame that is being compiled assumes about its symbols. Dynamo guards all of it."""

    def __init__(self) -> None:
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        mode = getattr(torch._guards.TracingContext.try_get(), "fake_mode", None)
        self._environment = getattr(mode, "shape_env", None) or ShapeEnv()
        self._at_first, self._first_symbols = self._now(), set(examples_in(self._environment))

    def __str__(self) -> str:
        """Lists the assumptions that were made before this object was."""
        return str(sorted(map(str, self._at_first)))

    @property
    def symbols(self) -> Symbols:
        examples, ranges = dict(examples_in(self._environment)), self._environment.var_to_range
        return Symbols(examples, {name: (ranges[name].lower, ranges[name].upper) for name in examples})

    def added(self) -> list[sympy.Basic]:
        """Returns the newer assumptions, but for those on the size of an RNG state, which no call decides."""
        new = (claim for claim in self._now() if claim not in self._at_first)
        return [claim for claim in new if not claim.free_symbols.isdisjoint(self._first_symbols)]

    def hold(self, claims: list[sympy.Basic]) -> bool:
        """Whether the claims hold for the call that is being compiled."""
        examples = examples_in(self._environment)
        return all(claim.xreplace(examples) is sympy.true for claim in claims)

    def make(self, claims: list[sympy.Basic]) -> None:
        for claim in claims:
            self._environment.evaluate_expr(claim)

    def _now(self) -> dict[sympy.Basic, None]:
        """Returns all assumptions as an ordered set. A range can narrow without a guard."""
        claims = [guard.expr for guard in self._environment.guards]
        for name, (lowest, highest) in self.symbols.ranges.items():
            claims += [sympy.Ge(name, lowest, evaluate=False)] if _is_finite(lowest) else []
            claims += [sympy.Le(name, highest, evaluate=False)] if _is_finite(highest) else []
        return dict.fromkeys(claims)


def _is_finite(bound: sympy.Basic) -> bool:
    return bool(bound.is_Integer or bound.is_Float)


def examples_in(environment: Any) -> dict[sympy.Symbol, sympy.Number]:
    known = getattr(environment, "backed_var_to_val", None)
    return environment.var_to_val if known is None else known


def what_is_known_of(examples: Iterable[Any]) -> list[Any]:
    """Lists the symbolic numbers in the examples, each with the values and ranges of its symbols."""

    def known(symbol: sympy.Symbol, environment: Any) -> tuple[Any, ...]:
        return symbol, examples_in(environment).get(symbol), environment.var_to_range.get(symbol)

    layouts: Any = (
        (*x.shape, *x.stride(), x.storage_offset()) if torch.is_tensor(x) else (x,) for x in examples
    )
    nodes = (number.node for layout in layouts for number in layout if is_symbolic(number))
    return [
        (node.expr, *(known(symbol, node.shape_env) for symbol in sorted(node.expr.free_symbols, key=str)))
        for node in nodes
    ]
