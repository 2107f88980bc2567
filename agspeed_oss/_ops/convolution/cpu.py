"""A CPU's routines for a convolution: ATen's, and ours as a product, by Winograd's method, or depthwise."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agspeed_oss._compiler.ir.program import Buffer, Call, View
from agspeed_oss._compiler.ir.sizes import hint, product
from agspeed_oss._compiler.lower.layout import channels_last, has_strides
from agspeed_oss._compiler.routine import Offers, Sizes, Work, offers
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.binaries import Pass, in_passes
from agspeed_oss._targets.cpu.routines import Binary, Source

from ..product.cpu import SOURCE as PRODUCT
from ..product.matrix import MATRIX_H, MOST_TAPS, TILES_H, Matrix
from . import winograd
from .geometry import Depthwise, Geometry, is_depthwise
from .winograd import Winograd

aten = torch.ops.aten

_HERE = Path(__file__).parent
DEPTHWISE = Source((MATRIX_H, _HERE / "depthwise.cpp"), (Matrix, Depthwise))
WINOGRAD = Source((MATRIX_H, TILES_H, _HERE / "winograd.cpp"), (Matrix, Winograd), ("-DAG_FP32_WORDS",))


class _Convolution(NamedTuple):
    """A call in either direction. `output` is forward's result, or its gradient."""

    output: Any
    image: View
    weight: View
    bias: Any
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    transposed: bool
    output_padding: list[int]
    groups: int

    @staticmethod
    def of(call: Call) -> _Convolution:
        is_forward = call.target is aten.convolution.default
        return _Convolution(call.results, *call.args) if is_forward else _Convolution(*call.args[:-1])

    def geometry(self) -> Geometry:
        wide, narrow = (self.output, self.image) if self.transposed else (self.image, self.output)
        rank, weight = len(wide.sizes) - 2, self.weight
        settings = (tuple(each) * (rank // len(each)) for each in (self.stride, self.padding, self.dilation))
        sizes: Any = wide.sizes, narrow.sizes, weight.sizes, channels_last(weight.sizes), *settings
        return Geometry(*sizes, self.groups, weight.dtype.bits // 8, torch.get_num_threads())  # type: ignore[call-arg]


@offers(aten.convolution.default, aten.convolution_backward.default, on="cpu")
def _convolution_routines(call: Call, cache: Cache) -> Offers:
    if not routines.is_worth_tuning(call):
        return {}
    found, given = routines.torchs_own(call), _Convolution.of(call)
    weight, tensors = given.weight, [*call.operands, *(b.whole for b in call.writes if isinstance(b, Buffer))]
    multiply_adds = hint(
        product((given.image if given.transposed else given.output).sizes) * product(weight.sizes[1:])
    )
    if (
        all(isinstance(size, int) for size in (given.groups, *weight.sizes))
        and hint(product(weight.sizes[2:])) <= MOST_TAPS
        and len(given.image.sizes) == len(weight.sizes) <= 5
        and all(has_strides(t, channels_last(t.sizes) if len(t.sizes) > 1 else (1,)) for t in tensors)
        and (call.target is aten.convolution.default or call.results[2] is None)
        and routines.is_worth_compiling(multiply_adds)
    ):
        source = DEPTHWISE if is_depthwise(weight.sizes, given.groups) else PRODUCT
        found["ours"] = routines.compiled(source, call, cache, prepare)
        if winograd.suits(
            [*map(hint, given.image.sizes)], weight.sizes, [*given.stride, *given.dilation, given.groups]
        ):
            found["winograd"] = routines.compiled(WINOGRAD, call, cache, prepare)
    return found


def prepare(binary: Binary, call: Call, sizes: Sizes) -> Work:
    return in_passes(list(_passes(binary, call, _Convolution(*sizes(_Convolution.of(call))).geometry())))


def _passes(binary: Binary, call: Call, geometry: Geometry) -> Iterator[Pass]:
    given, by_winograd = _Convolution.of(call), binary.name == WINOGRAD.name

    def for_image(widens: bool, *tensors: Any) -> Iterator[Pass]:
        for walks in geometry.widening() if widens else [geometry.narrowing()]:
            problem: Any = geometry.problem(walks, widens)
            problem = Winograd.for_image(problem) if by_winograd else problem
            yield binary.pass_of(binary.name, problem, *routines.positions(call, *tensors))

    if call.target is aten.convolution.default:
        yield from for_image(given.transposed, given.image, given.weight, given.bias, given.output)
        return
    image_gradient, weight_gradient, _ = call.results
    if weight_gradient:
        wide, narrow = (given.output, given.image) if given.transposed else (given.image, given.output)
        problem: Any = geometry.problem(geometry.narrowing(), widens=False, for_weight=True)
        if binary.name == PRODUCT.name:
            yield binary.pass_of(
                "product", problem, *routines.positions(call, narrow, wide, None, weight_gradient)
            )
        else:
            problem = Winograd.for_weight(problem) if by_winograd else problem
            yield binary.pass_of(
                f"{binary.name}_gradient", problem, *routines.positions(call, wide, narrow, weight_gradient)
            )
    if image_gradient:
        yield from for_image(not given.transposed, given.output, given.weight, None, image_gradient)
