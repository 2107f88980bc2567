"""Writes complex ops in terms of real ones.

A real operand gets an imaginary part of zero, and goes through the same formula, as in eager. A shortcut
would change the signs of zeros, on which `angle` depends.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partialmethod
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from agspeed_oss._compiler.ir.program import leaves

aten = torch.ops.aten


@dataclass(frozen=True)
class Real:
    """A real tensor in the graph. Arithmetic on it adds nodes."""

    node: Node
    emit: Callable[..., Real]  # takes an op and its arguments

    def call(self, op: Any, *args: Any, **kwargs: Any) -> Real:
        return self.emit(op, self, *args, **kwargs)

    __add__ = partialmethod(call, aten.add.Tensor)
    __sub__ = partialmethod(call, aten.sub.Tensor)
    __mul__ = partialmethod(call, aten.mul.Tensor)
    __truediv__ = partialmethod(call, aten.div.Tensor)
    __neg__ = partialmethod(call, aten.neg.default)


class Pair(NamedTuple):
    """The two parts of a complex tensor, which have its shape. A number's parts have no dimensions."""

    real: Real
    imag: Real


class Formula(NamedTuple):
    """It takes all of the op's arguments by position. Those at `promoted` come as pairs."""

    function: Callable[..., Pair | Real | None]  # None leaves the node to ATen
    promoted: tuple[int, ...]


FORMULAS: dict[Any, Formula] = {}


def formula(*ops: Any, promoted: tuple[int, ...] = (0,)) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        FORMULAS.update(dict.fromkeys(ops, Formula(function, promoted)))
        return function

    return register


def _where(condition: Real, if_true: Real, if_false: Real) -> Real:
    return condition.call(aten.where.self, if_true, if_false)


def _zero_where(condition: Real, x: Real) -> Real:
    return x.call(aten.masked_fill.Scalar, condition, 0)


def _is_zero(x: Real) -> Real:
    return x.call(aten.eq.Scalar, 0)


def _scaled(z: Pair, alpha: Any) -> Pair:
    if isinstance(alpha, Node):  # a size
        return Pair(z.real * alpha, z.imag * alpha)
    if alpha == 1:
        return z
    a, b = complex(alpha).real, complex(alpha).imag
    return Pair(z.real * a - z.imag * b, z.real * b + z.imag * a)


@formula(aten.add.Tensor, aten.add.Scalar, promoted=(0, 1))
def add(z: Pair, w: Pair, alpha: Any) -> Pair:
    w = _scaled(w, alpha)
    return Pair(z.real + w.real, z.imag + w.imag)


@formula(aten.sub.Tensor, aten.sub.Scalar, promoted=(0, 1))
def subtract(z: Pair, w: Pair, alpha: Any) -> Pair:
    w = _scaled(w, alpha)
    return Pair(z.real - w.real, z.imag - w.imag)


formula(aten.rsub.Tensor, aten.rsub.Scalar, promoted=(0, 1))(lambda z, w, alpha: subtract(w, z, alpha))


@formula(aten.mul.Tensor, aten.mul.Scalar, promoted=(0, 1))
def multiply(z: Pair, w: Pair) -> Pair:
    return Pair(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


@formula(aten.div.Tensor, aten.div.Scalar, promoted=(0, 1))
def divide(z: Pair, w: Pair) -> Pair:
    """Smith's method squares nothing, so it cannot overflow early. By zero, it divides each part by +0."""
    is_wide = w.real.call(aten.abs.default).call(aten.ge.Tensor, w.imag.call(aten.abs.default))
    large, small = _where(is_wide, w.real, w.imag), _where(is_wide, w.imag, w.real)
    is_zero = _is_zero(large).call(aten.logical_and.default, is_wide)  # NaN is not wide
    ratio = _zero_where(is_zero, small / large)
    scale = _zero_where(is_zero, large + small * ratio)
    real = _where(is_wide, z.real + z.imag * ratio, z.real * ratio + z.imag)
    imag = _where(is_wide, z.imag - z.real * ratio, z.imag * ratio - z.real)
    return Pair(real / scale, imag / scale)


@formula(aten.reciprocal.default)
def reciprocal(z: Pair) -> Pair:
    return divide(Pair(z.real.call(aten.ones_like.default), z.real.call(aten.zeros_like.default)), z)


@formula(aten.pow.Tensor_Scalar)
def power(z: Pair, exponent: Any) -> Pair | None:
    """Covers a square and its gradient."""
    if exponent == 1:
        return Pair(*(part.call(aten.clone.default) for part in z))
    return multiply(z, z) if exponent == 2 else None


@formula(aten.conj_physical.default, aten._conj_physical.default)
def conjugate(z: Pair) -> Pair:
    return Pair(z.real.call(aten.clone.default), -z.imag)


@formula(aten.abs.default)
def magnitude(z: Pair) -> Real:
    return z.real.call(aten.hypot.default, z.imag)


formula(aten.angle.default)(lambda z: z.imag.call(aten.atan2.default, z.real))


@formula(aten.sgn.default)
def direction(z: Pair) -> Pair:
    is_zero = _is_zero(length := magnitude(z))
    return Pair(*(_zero_where(is_zero, part / length) for part in z))


@formula(aten.polar.default, promoted=())
def polar(length: Real, angle: Real) -> Pair:
    return Pair(length * angle.call(aten.cos.default), length * angle.call(aten.sin.default))


@formula(aten.exp.default)
def exponential(z: Pair) -> Pair:
    """A real number's stays real, even if it overflows."""
    real, imag = polar(z.real.call(aten.exp.default), z.imag)
    return Pair(real, _where(_is_zero(z.imag), z.imag, imag))


@formula(aten.complex.default, promoted=())
def from_parts(real: Real, imag: Real) -> Pair:
    """Adding -0 broadcasts, and changes no value."""
    return Pair(
        real + imag.call(aten.full_like.default, -0.0), imag + real.call(aten.full_like.default, -0.0)
    )


@formula(aten.eq.Tensor, aten.eq.Scalar, promoted=(0, 1))
def equal(z: Pair, w: Pair) -> Real:
    real, imag = (a.call(aten.eq.Tensor, b) for a, b in zip(z, w, strict=True))
    return real.call(aten.logical_and.default, imag)


formula(aten.ne.Tensor, aten.ne.Scalar, promoted=(0, 1))(
    lambda z, w: equal(z, w).call(aten.logical_not.default)
)


@formula(aten.where.self, promoted=(1, 2))
def where(condition: Real, z: Pair, w: Pair) -> Pair:
    return Pair(_where(condition, z.real, w.real), _where(condition, z.imag, w.imag))


formula(aten.masked_fill.Scalar, aten.masked_fill.Tensor, promoted=(0, 2))(
    lambda z, mask, fill: where(mask, fill, z)
)


@formula(aten.constant_pad_nd.default)
def pad(z: Pair, padding: list[Any], fill: Any) -> Pair | None:
    if isinstance(fill, Node):
        return None
    fills = complex(fill).real, complex(fill).imag
    return Pair(*(x.call(aten.constant_pad_nd.default, padding, n) for x, n in zip(z, fills, strict=True)))


# Promotion has done the work of a cast.
formula(aten._to_copy.default, torch.ops.prims.convert_element_type.default)(
    lambda z, *_: Pair(*(part.call(aten.clone.default) for part in z))
)


def on_each_part(op: Any, *args: Any) -> Pair:
    """Applies an op that is linear over the reals."""
    emit = next(leaf for leaf in leaves(args) if isinstance(leaf, Real)).emit

    def picked(value: Any, part: int) -> Any:
        if isinstance(value, list):
            return [picked(item, part) for item in value]
        return value[part] if isinstance(value, Pair) else value

    return Pair(*(emit(op, *picked([*args], part)) for part in (0, 1)))


def _linear(ops: list[Any], arguments: int, promoted: tuple[int, ...] = (0,)) -> None:
    """Only that many arguments are passed on. The others choose a type or a layout, which parts need not."""
    for op in ops:
        formula(op, promoted=promoted)(lambda *args, op=op: on_each_part(op, *args[:arguments]))


_linear([aten.neg.default, aten.clone.default, aten.sum.default, aten.mean.default], 1)
_linear([aten.cat.default, aten.stack.default, aten.flip.default, aten.cumsum.default], 2)
_linear([aten.sum.dim_IntList, aten.mean.dim, aten.roll.default], 3)
_linear([aten.slice_backward.default, aten.select_backward.default], 6)
_linear([aten.slice_scatter.default, aten.select_scatter.default], 6, promoted=(0, 1))
_linear([aten.copy.default], 2, promoted=(0, 1))
