"""Lowers elementwise ops. Each is a formula over values that are already in the type it computes in."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_arg

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Polynomial
from agspeed_oss._compiler.ir.values import Constant, Value, apply, lift, where
from agspeed_oss._compiler.lower.layout import DTYPES, TORCH_DTYPES, channels_last, has_strides
from agspeed_oss._compiler.lower.nest import Nest
from agspeed_oss._compiler.lower.site import NO_KERNEL, Declined, Site, lowers

from .checks import decline_overflow
from .registry import decompose_as_torch_does

aten = torch.ops.aten
prims = torch.ops.prims

Formula = Callable[..., Value]


def _operand(nest: Nest, argument: Any, rounded_to: DType, dtype: DType) -> Any:
    if isinstance(argument, View):
        argument = nest.load(argument)
    if isinstance(argument, complex):
        raise Declined("an operand is complex")
    is_number = isinstance(argument, Value | int | float | Polynomial)
    return lift(argument, rounded_to).to(dtype) if is_number else argument


def elementwise(*ops: Any, types: str = "numbers", clamps: bool = False) -> Callable[[Formula], Formula]:
    """Register a formula that computes in the result's type. It takes "floats", "numbers" or "bits".

    An op that `clamps` has bounds among its arguments, which ATen requires to fit that type.
    """

    def register(formula: Formula) -> Formula:
        @lowers(*ops)
        def rule(site: Site, *arguments: Any) -> View:
            dtype = site.traced.dtype.widened
            if types == "floats" and not dtype.is_float:
                raise Declined("it has no kernel for integers")
            for bound in arguments if clamps else ():
                decline_overflow(bound, site.traced.dtype)
            if dtype is DType.BOOL and types == "numbers":
                dtype = DType.I32  # storing then turns the sum of two truths back into one
            # Integers wrap to the result's type first, as in eager. Floats keep what precision they have.
            nest, entering = site.nest(), dtype if dtype.is_float else site.traced.dtype
            return site.store(nest, formula(*(_operand(nest, a, entering, dtype) for a in arguments)))

        return formula

    return register


on_floats = partial(elementwise, types="floats")


def maximum(a: Value, b: Value | float) -> Value:
    return apply("maximum", a, b)


def minimum(a: Value, b: Value | float) -> Value:
    return apply("minimum", a, b)


exp, expm1, log, log1p, tanh, sqrt = (
    partial(apply, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt")
)

for _name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "sqrt", "floor", "ceil", "trunc"):
    on_floats(getattr(aten, _name).default)(partial(apply, _name))
for _name in ("neg", "abs", "maximum", "minimum"):
    elementwise(getattr(aten, _name).default)(partial(apply, _name))
for _name in ("and", "or", "xor", "not"):
    elementwise(getattr(aten, f"bitwise_{_name}"), types="bits")(partial(apply, _name))

elementwise(aten.mul.Tensor, aten.mul.Scalar)(operator.mul)
elementwise(aten.add.Tensor, aten.add.Scalar)(lambda a, b, alpha: a + b * alpha)
elementwise(aten.sub.Tensor, aten.sub.Scalar)(lambda a, b, alpha: a - b * alpha)
elementwise(aten.rsub.Tensor, aten.rsub.Scalar)(lambda a, b, alpha: b - a * alpha)
elementwise(aten.relu)(lambda x: maximum(x, 0))
elementwise(aten.clamp_min, clamps=True)(maximum)
elementwise(aten.clamp_max, clamps=True)(minimum)
elementwise(aten.threshold_backward)(lambda grad, x, threshold: where(x <= threshold, 0, grad))
elementwise(aten.sign, aten.sgn)(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
on_floats(aten.div.Tensor, aten.div.Scalar)(operator.truediv)
on_floats(aten.reciprocal)(lambda x: 1 / x)
on_floats(aten.round.default)(partial(apply, "rint"))
on_floats(aten.addcmul)(lambda x, a, b, scale: x + scale * a * b)
on_floats(aten.addcdiv)(lambda x, a, b, scale: x + scale * a / b)
on_floats(aten.log2)(lambda x: log(x) * (1 / math.log(2)))
on_floats(aten.log10)(lambda x: log(x) * (1 / math.log(10)))
on_floats(aten.tanh_backward)(lambda grad, y: grad * (1 - y * y))
on_floats(aten.sigmoid_backward)(lambda grad, y: grad * (1 - y) * y)


@on_floats(aten.rsqrt)
def rsqrt(x: Value) -> Value:
    return 1 / sqrt(x)


@elementwise(aten.clamp, aten.hardtanh, clamps=True)
def clamp(x: Value, low: Value | None, high: Value | None) -> Value:
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


@on_floats(aten.pow.Tensor_Scalar, aten.pow.Tensor_Tensor, aten.pow.Scalar)
def power(x: Value, exponent: Value) -> Value:
    """The special cases are eager's, so that infinities and signed zeros come out alike."""
    special: dict[float, Callable[[], Value]] = {
        0: lambda: lift(1, x.dtype),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: lambda: sqrt(x),
        -0.5: lambda: rsqrt(x),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if isinstance(exponent, Constant) and exponent.number in special:
        return special[exponent.number]()
    return apply("pow", x, exponent)


@on_floats(aten.hypot)
def hypotenuse(x: Value, y: Value) -> Value:
    """Scaling by a power of two is exact, and keeps the squares in range."""
    x, y = apply("abs", x), apply("abs", y)
    exponents = math.frexp(_largest(x))[1]
    limit, shift = 2.0 ** (exponents * 4 // 10), 2.0 ** (exponents * 7 // 10)
    is_huge, is_tiny = maximum(x, y) > limit, maximum(x, y) < 1 / limit

    def scaled(value: Value, if_huge: float) -> Value:
        return value * where(is_huge, if_huge, where(is_tiny, 1 / if_huge, lift(1, x.dtype)))

    a, b = scaled(x, 1 / shift), scaled(y, 1 / shift)
    return where((x > _largest(x)) | (y > _largest(y)), math.inf, scaled(sqrt(a * a + b * b), shift))


@on_floats(aten.atan2)
def angle_of(y: Value, x: Value) -> Value:
    """Symmetries bring the tangent within tan(pi / 8) of zero, where Taylor's series converges quickly."""
    width, height, bound = apply("abs", x), apply("abs", y), math.tan(math.pi / 8)
    short, long = minimum(width, height), maximum(width, height)
    tangent = where(apply("eq", long, 0), 0, where(apply("eq", short, long), 1, short / long))
    is_far = tangent > bound
    t = where(is_far, (tangent - 1) / (tangent + 1), tangent)
    terms = math.ceil(math.log(torch.finfo(TORCH_DTYPES[x.dtype]).eps, bound * bound))
    tail = lift(0, x.dtype)
    for n in range(terms, 0, -1):
        tail = (tail + (-1) ** n / (2 * n + 1)) * (t * t)
    angle = t + t * tail
    angle = where(is_far, math.pi / 4 + angle, angle)
    angle = where(height > width, math.pi / 2 - angle, angle)
    angle = where(_has_sign_bit(x), math.pi - angle, angle)
    return where(_has_sign_bit(y), angle * -1, angle)


def _has_sign_bit(x: Value) -> Value:
    return (x < 0) | (1 / x < 0)


@elementwise(aten.remainder.Scalar)
def fraction(x: Value, divisor: Value) -> Value:
    """`x % 1 == 0` is how a distribution asks for whole numbers."""
    if not (isinstance(divisor, Constant) and divisor.number == 1):
        raise Declined(NO_KERNEL)
    return x - apply("floor", x) if x.dtype.is_float else x * 0


@on_floats(aten.sigmoid)
def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


@on_floats(aten.silu)
def silu(x: Value) -> Value:
    return x / (1 + exp(-x))


@on_floats(aten.silu_backward)
def silu_backward(grad: Value, x: Value) -> Value:
    return grad * sigmoid(x) * (1 + x * (1 - sigmoid(x)))


_GELU_SLOPE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _fast(function: str, x: Value) -> Value:
    return apply(f"fast_{function}" if x.dtype is DType.F32 else function, x)


def _normal_cdf(x: Value, approximate: str) -> Value:
    if approximate == "tanh":
        return sigmoid(x * (2 * _GELU_SLOPE + 2 * _GELU_SLOPE * _GELU_CUBIC * (x * x)))  # (1 + tanh(y)) / 2
    return 0.5 * (1 + _fast("erf", x * math.sqrt(0.5)))


@on_floats(aten.gelu)
def gelu(x: Value, approximate: str) -> Value:
    return x * _normal_cdf(x, approximate)


@on_floats(aten.gelu_backward)
def gelu_backward(grad: Value, x: Value, approximate: str) -> Value:
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = 2 * cdf * (1 - cdf) * (_GELU_SLOPE * (1 + 3 * _GELU_CUBIC * (x * x)))
    else:
        density = _fast("exp", -0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))
    return grad * (cdf + x * density)


def _predicate(op: Any, formula: Formula) -> None:
    """Comparisons round their operands to a common type first, as eager does."""

    @lowers(op)
    def rule(site: Site, *arguments: Any) -> View:
        examples = map_arg(site.node.args, lambda node: node.meta["val"])
        first, last = (0 if isinstance(e, torch.SymInt) else e for e in (examples[0], examples[-1]))
        common = DTYPES.get(torch.result_type(first, last))  # type: ignore[arg-type]
        if common is None:
            raise Declined("kernels cannot compare this type")
        nest, wide = site.nest(), DType.I32 if common is DType.BOOL else common.widened
        return site.store(nest, formula(*(_operand(nest, a, common, wide) for a in arguments)))


for _name in ("lt", "le", "gt", "ge"):
    _predicate(getattr(aten, _name), getattr(operator, _name))
for _name in ("eq", "ne"):
    _predicate(getattr(aten, _name), partial(apply, _name))
for _name in ("and", "or", "xor", "not"):
    _predicate(
        getattr(aten, f"logical_{_name}"), lambda *xs, op=_name: apply(op, *(x.to(DType.BOOL) for x in xs))
    )
_predicate(aten.isnan, lambda x: apply("ne", x, x))
_predicate(aten.isposinf, lambda x: x > _largest(x))
_predicate(aten.isneginf, lambda x: x < -_largest(x))


def _largest(x: Value) -> float:
    if not x.dtype.is_float:
        raise Declined("it has no kernel for integers")
    return torch.finfo(TORCH_DTYPES[x.dtype]).max


@lowers(aten.where.self)
def select(site: Site, condition: View, if_true: View | float, if_false: View) -> View:
    nest, dtype = site.nest(), site.traced.dtype
    choices = (_operand(nest, choice, dtype, dtype.widened) for choice in (if_true, if_false))
    return site.store(nest, where(nest.load(condition).to(DType.BOOL), *choices))


@lowers(aten.masked_fill)
def masked_fill(site: Site, view: View, mask: View, fill: View | float) -> View:
    decline_overflow(fill, view.dtype)
    return select(site, mask, fill, view)


@lowers(aten.clone)
def clone(site: Site, source: View, *_: Any) -> View:
    """An image stays in channels-last. If eager changes its layout for a view's sake, that view will too."""
    is_image = 0 not in source.strides and len(source.sizes) >= 4
    nest = site.nest(source if is_image and has_strides(source, channels_last(source.sizes)) else None)
    return site.store(nest, nest.load(source))


@lowers(aten._to_copy, aten.lift_fresh_copy, prims.convert_element_type)
def convert(site: Site, source: View, *_: Any) -> View:
    nest = site.nest()
    return site.store(nest, nest.load(source))


@lowers(aten.copy.default, aten.fill.Tensor)
def overwrite(site: Site, _old: View, source: View, *_: Any) -> View:
    return convert(site, source)


decompose_as_torch_does("""
    elu elu_backward celu glu_backward glu hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardtanh_backward leaky_relu leaky_relu_backward mish mish_backward softplus softplus_backward
    log_sigmoid_forward log_sigmoid_backward threshold _prelu_kernel _prelu_kernel_backward lerp nan_to_num
    isinf xlogy logit logit_backward
""")
