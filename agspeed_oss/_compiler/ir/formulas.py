"""Formulas are what the executor computes from a call's sizes: polynomials, and quotients and the like."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Literal

from .sizes import Polynomial, Size, Symbol

Operator = Literal["add", "mul", "floordiv", "mod", "max", "min"]

# They are in the order of `Formula::Operator` in csrc/numbers.h.
_OPERATORS = {
    **{name: getattr(operator, name) for name in ("add", "mul", "floordiv", "mod")},
    **{"max": max, "min": min},
}
_CODES = {name: code for code, name in enumerate([*_OPERATORS, "constant"])}


@dataclass(frozen=True, eq=False)
class Operation:
    operator: Operator
    left: Formula
    right: Formula


Formula = Size | Operation


def apply(name: Operator, *operands: Formula) -> Formula:
    """Combines the operands from the left. Integers give an integer."""

    def combine(a: Formula, b: Formula) -> Formula:
        return _OPERATORS[name](a, b) if isinstance(a, int) and isinstance(b, int) else Operation(name, a, b)

    return reduce(combine, operands)


def ceil_divide(dividend: Formula, divisor: int) -> Formula:
    return apply("floordiv", apply("add", dividend, divisor - 1), divisor)


def value_of(formula: Formula, number: Callable[[Size], int]) -> int:
    """Computes in Python what the executor would. `number` gives the value of a size."""
    if not isinstance(formula, Operation):
        return number(formula)
    return _OPERATORS[formula.operator](value_of(formula.left, number), value_of(formula.right, number))


class NumberTable:
    """A table begins with the given symbols. Each later number is a constant, or combines two before it."""

    def __init__(self, given: Iterable[Symbol]) -> None:
        self._positions: dict[Formula, int] = {symbol.size: n for n, symbol in enumerate(given)}
        self._given = len(self._positions)
        self._entries: dict[tuple[int, int, int], int] = {}

    def define(self, symbol: Symbol, formula: Formula) -> None:
        self._positions[symbol.size] = self.position(formula)

    def position(self, formula: Formula) -> int:
        if (position := self._positions.get(formula)) is None:
            position = self._positions[formula] = self._enter(formula)
        return position

    def encoded(self) -> tuple[tuple[int, int, int], ...]:
        return tuple(self._entries)

    def _enter(self, formula: Formula) -> int:
        if isinstance(formula, Operation):
            return self._entry(formula.operator, self.position(formula.left), self.position(formula.right))
        if not isinstance(formula, Polynomial):
            return self._entry("constant", int(formula), 0)
        terms = []
        for monomial, factor in formula.terms:
            factors = (self._positions[symbol.size] for symbol in monomial)
            terms.append(reduce(lambda a, b: self._entry("mul", a, b), factors, self.position(factor)))
        return reduce(lambda a, b: self._entry("add", a, b), terms)

    def _entry(self, name: str, a: int, b: int) -> int:
        return self._entries.setdefault((_CODES[name], a, b), self._given + len(self._entries))
