"""Translates torch's symbolic integers, which describe dynamic shapes, into the IR's polynomials."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch

from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.compat.graphs import example_size

from ..ir.formulas import Formula, Operator, apply
from ..ir.program import Derived, Given
from ..ir.sizes import Size, Symbol, product

# By the names of sympy's classes, and of those that torch adds to them.
_OPERATORS: dict[str, Operator] = {
    **{"Add": "add", "Mul": "mul", "Max": "max", "Min": "min"},
    **{"FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod"},
}


class SymbolTable:
    """A forward graph and its backward graphs share one table. What is no polynomial becomes a symbol."""

    def __init__(self) -> None:
        self._symbols: dict[sympy.Expr, Symbol] = {}

    def __str__(self) -> str:
        return str(self._symbols)

    def size(self, value: int | torch.SymInt) -> Size:
        return value if isinstance(value, int) else self._polynomial(value.node.expr, value.node.shape_env)

    def _polynomial(self, expression: sympy.Expr, shape_env: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Add:
            return sum(self._polynomial(term, shape_env) for term in expression.args)
        if expression.is_Mul:
            return product(self._polynomial(factor, shape_env) for factor in expression.args)
        if expression.is_Pow and expression.exp.is_Integer and expression.exp > 0:
            return product([self._polynomial(expression.base, shape_env)] * int(expression.exp))
        if expression not in self._symbols:
            if not expression.is_Symbol:
                for base in sorted(expression.free_symbols, key=str):
                    self._polynomial(base, shape_env)
            example = example_size(expression, shape_env)
            if example is None:
                raise CompileError("a size depends on the contents of a tensor")
            lowest = shape_env.bound_sympy(expression).lower
            minimum = int(lowest) if lowest.is_Integer else None
            self._symbols[expression] = Symbol(f"s{len(self._symbols)}", example, minimum)
        return self._symbols[expression].size

    def definitions(self, given: dict[Size, Given]) -> dict[Symbol, Given | Derived]:
        """Defines every symbol that follows from the given sizes, in an order that evaluates."""
        known: dict[Symbol, Given | Derived] = {}
        bases: dict[sympy.Expr, Symbol] = {}
        for expression, symbol in self._symbols.items():
            if symbol.size in given:
                known[symbol] = given[symbol.size]
            elif not expression.is_Symbol and expression.free_symbols <= bases.keys():
                known[symbol] = _Derived(expression, {base: bases[base] for base in expression.free_symbols})
            if symbol in known and expression.is_Symbol:
                bases[expression] = symbol
        return known


@dataclass(frozen=True)
class _Derived:
    expression: sympy.Expr
    bases: dict[sympy.Expr, Symbol]

    @property
    def formula(self) -> Formula | None:
        def translated(part: sympy.Expr) -> Formula | None:
            if part.is_Integer or part.is_Symbol:
                return int(part) if part.is_Integer else self.bases[part].size
            name, arguments = _OPERATORS.get(type(part).__name__), part.args
            if part.is_Pow and part.exp.is_Integer and part.exp > 0:
                name, arguments = "mul", [part.base] * int(part.exp)
            operands: list[Any] = [*map(translated, arguments)]
            return None if name is None or None in operands else apply(name, *operands)

        return translated(self.expression)

    def __call__(self, given: Mapping[Symbol, int]) -> int:
        values = {base: sympy.Integer(given[symbol]) for base, symbol in self.bases.items()}
        return int(self.expression.xreplace(values))

    def __str__(self) -> str:
        names = {base: sympy.Symbol(s.name, **base.assumptions0) for base, s in self.bases.items()}
        return str(self.expression.xreplace(names))
