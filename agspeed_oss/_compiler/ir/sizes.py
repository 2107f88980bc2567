"""Sizes, strides and offsets are plain integers, or under dynamic shapes polynomials in symbols.

Fusion asks only three questions of a size (is it equal, does it divide, is it smaller), thousands of
times per graph. Polynomials in a canonical form answer them in microseconds, where sympy takes
milliseconds. Every "yes" here is a proof; example values (hints) only steer costs.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Symbol:
    name: str
    hint: int
    minimum: int | None

    @property
    def size(self) -> Polynomial:
        return Polynomial((((self,), 1),))


Monomial = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """A polynomial has its leading term first. It is never a constant, since those are plain `int`s."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return _collect([*self.terms, *_terms(other)])

    def __mul__(self, other: Size) -> Size:
        return _collect((tuple(sorted(a + b)), x * y) for a, x in self.terms for b, y in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def spelled(self, number: Callable[[int], str] = str) -> str:
        """Returns text that is valid Python and C++, and safe as an operand."""
        products = (
            "*".join([number(factor)] * (factor != 1 or not monomial) + [s.name for s in monomial])
            for monomial, factor in self.terms
        )
        text = " + ".join(products)
        return text if text.isidentifier() else f"({text})"

    __str__ = spelled


Size = int | Polynomial


def _terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    return size.terms if isinstance(size, Polynomial) else (((), size),)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: dict[Monomial, int] = defaultdict(int)
    for monomial, factor in terms:
        totals[monomial] += factor
    kept = sorted((term for term in totals.items() if term[1]), key=lambda term: (-len(term[0]), term[0]))
    return Polynomial(tuple(kept)) if kept and kept[0][0] else totals[()]


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def hint(size: Size) -> int:
    """The value that the size had when the graph was traced."""
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(s.hint for s in monomial) for monomial, factor in size.terms)


def evaluate(size: Size, values: Mapping[Symbol, int]) -> int:
    if isinstance(size, int):
        return size
    return sum(factor * math.prod(values[s] for s in monomial) for monomial, factor in size.terms)


def symbols_of(sizes: Iterable[Size]) -> set[Symbol]:
    return {symbol for size in sizes for monomial, _ in _terms(size) for symbol in monomial}


def divide(dividend: Size, divisor: Size) -> tuple[Size, Size]:
    """A quotient and remainder with `dividend == quotient * divisor + remainder`, by long division."""
    if isinstance(dividend, int) and isinstance(divisor, int):
        return divmod(dividend, divisor)
    leading, leading_factor = _terms(divisor)[0]
    quotient: Size = 0
    while True:
        for monomial, factor in _terms(dividend):
            if abs(factor) >= abs(leading_factor) and Counter(leading) <= Counter(monomial):
                rest = tuple(sorted((Counter(monomial) - Counter(leading)).elements()))
                step = _collect([(rest, factor // leading_factor)])
                quotient, dividend = quotient + step, dividend - step * divisor
                break
        else:
            return quotient, dividend


def exact_quotient(dividend: Size, divisor: Size) -> Size | None:
    if divisor == 0:
        return None
    quotient, remainder = divide(dividend, divisor)
    return quotient if remainder == 0 else None


def provably_at_most(small: Size, large: Size) -> bool:
    gap = large - small
    if isinstance(gap, int):
        return gap >= 0
    # Count each symbol from its minimum. If no coefficient is then negative, neither is the gap.
    shifted: Size = 0
    for monomial, factor in gap.terms:
        if any(symbol.minimum is None for symbol in monomial):
            return False
        shifted = shifted + factor * product(symbol.size + (symbol.minimum or 0) for symbol in monomial)
    return all(factor >= 0 for _, factor in _terms(shifted))
