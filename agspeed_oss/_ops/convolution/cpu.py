"""A convolution's autotuning candidates on a CPU: ATen, and our implicit GEMM, Winograd and depthwise."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import Buffer, Call, View, leaves
from agspeed_oss._compiler.ir.sizes import hint, product, symbols_of
from agspeed_oss._compiler.lower.layout import channels_last, has_strides
from agspeed_oss._compiler.routine import BoundRoutine, Candidates, Routine, Sizes, register_candidates
from agspeed_oss._ops.gemm.cpu import sources_for
from agspeed_oss._ops.gemm.matrix import HEADERS, MOST_TAPS
from agspeed_oss._ops.precompile import precompiles
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu import routines
from agspeed_oss._targets.cpu.binaries import Structure, in_passes
from agspeed_oss._targets.cpu.routines import Binary, Source

from . import winograd
from .depthwise import Depthwise, Slabs
from .geometry import Geometry, is_depthwise
from .winograd import Winograd

aten = torch.ops.aten

_HERE = Path(__file__).parent
_HEADERS = *HEADERS, _HERE / "stacks.h"
DEPTHWISE = Source("depthwise", (*_HEADERS, _HERE / "depthwise.cpp"), (Slabs, Depthwise))
WINOGRAD = Source("winograd", (*_HEADERS, _HERE / "winograd.cpp"), (Winograd,))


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

    @property
    def has_fixed_geometry(self) -> bool:
        images = *self.image.sizes[1:], *self.output.sizes[1:]
        return not symbols_of([*images, *self.stride, *self.padding, *self.dilation])

    def geometry(self) -> Geometry:
        wide, narrow = (self.output, self.image) if self.transposed else (self.image, self.output)
        rank, weight = len(wide.sizes) - 2, self.weight
        settings = (tuple(each) * (rank // len(each)) for each in (self.stride, self.padding, self.dilation))
        sizes: Any = wide.sizes, narrow.sizes, weight.sizes, channels_last(weight.sizes), *settings
        return Geometry(*sizes, self.groups)  # type: ignore[call-arg]


def _direct_sources(weight: Any, groups: int, dtype: DType, work: float = math.inf) -> dict[str, Source]:
    return {"ours": DEPTHWISE} if is_depthwise(weight, groups) else sources_for(dtype, work)


@precompiles(torch.conv1d, torch.conv2d, torch.conv3d, on="cpu")
def _start_convolution(dtype: DType, cache: Cache, *args: Any) -> None:
    if len(args) == 7 and isinstance(args[-1], int):  # as nn's layers call it
        image, weight, _, stride, _, dilation, groups = args
        for source in _direct_sources(weight, groups, dtype).values():
            routines.start_early(source, dtype, cache)
        if winograd.suits(image, weight, [*leaves((stride, dilation, groups))]):
            routines.start_early(WINOGRAD, dtype, cache)


@register_candidates(aten.convolution.default, aten.convolution_backward.default, on="cpu")
def _convolution_candidates(call: Call, cache: Cache) -> Candidates:
    given = _Convolution.of(call)
    weight, tensors = given.weight, [*call.operands, *(b.whole for b in call.writes if isinstance(b, Buffer))]
    narrow = given.image if given.transposed else given.output
    multiply_adds = hint(product(narrow.sizes) * product(weight.sizes[1:]))
    is_worth_ours = routines.is_worth_ours(weight.dtype, multiply_adds)
    if not (is_worth_ours or routines.is_worth_autotuning(call)):
        return {}
    found = routines.torchs_own(call)
    if (
        all(isinstance(size, int) for size in (given.groups, *weight.sizes))
        and hint(product(weight.sizes[2:])) <= MOST_TAPS
        and len(given.image.sizes) == len(weight.sizes) <= 5
        and all(has_strides(t, channels_last(t.sizes) if len(t.sizes) > 1 else (1,)) for t in tensors)
        and (call.target is aten.convolution.default or call.results[2] is None)
        and is_worth_ours
    ):
        sources = _direct_sources(weight.sizes, given.groups, weight.dtype, multiply_adds)
        shape, steps = [*map(hint, given.image.sizes)], [*given.stride, *given.dilation, given.groups]
        if routines.is_worth_compiling(multiply_adds) and winograd.suits(shape, weight.sizes, steps):
            sources["winograd"] = WINOGRAD
        found |= routines.compiled(sources, call, cache, describe)
    return found


def describe(binary: Binary, call: Call) -> Routine:
    """The batch may be of any size. Where an image's own sizes vary, Python lays out its taps for each."""
    given = _Convolution.of(call)
    if given.has_fixed_geometry:
        return _in_passes(binary, call, given.geometry())

    def at_these_sizes(sizes: Sizes) -> BoundRoutine:
        bound = _in_passes(binary, call, _Convolution(*sizes(given)).geometry())(sizes)
        return replace(bound, serves_any_sizes=False)

    return at_these_sizes


def _in_passes(binary: Binary, call: Call, geometry: Geometry) -> Routine:
    given = _Convolution.of(call)
    passes = {WINOGRAD.name: _by_winograd, DEPTHWISE.name: _depthwise}.get(binary.name, _as_gemms)
    if call.target is aten.convolution.default:
        task = _Task(given.transposed, given.image, given.weight, given.bias, given.output, None, None)
    else:
        for_image, for_weight, _ = call.results
        widens = not given.transposed
        task = _Task(widens, given.output, given.weight, None, for_image, given.image, for_weight)
    found = passes(task, geometry)
    return in_passes([binary.pass_of(name, p, *routines.positions(call, *used)) for name, p, used in found])


class _Task(NamedTuple):
    """Either direction convolves `seen` into `out`. Backward also correlates it with `partner`."""

    widens: bool
    seen: View
    weight: View
    bias: View | None
    out: Buffer | None
    partner: View | None
    for_weight: Buffer | None

    @property
    def wide_and_narrow(self) -> tuple[View | None, View | None]:
        return (self.partner, self.seen) if self.widens else (self.seen, self.partner)


_Passes = Iterator[tuple[str, Structure, Sequence[Any]]]


def _as_gemms(task: _Task, geometry: Geometry) -> _Passes:
    if task.for_weight:
        wide, narrow = task.wide_and_narrow
        problem = geometry.gemm(geometry.narrowing(), widens=False, for_weight=True)
        yield "gemm", problem, (narrow, wide, None, task.for_weight)
    if task.out:
        for walks in geometry.widening() if task.widens else [geometry.narrowing()]:
            yield "gemm", geometry.gemm(walks, task.widens), (task.seen, task.weight, task.bias, task.out)


def _by_winograd(task: _Task, geometry: Geometry) -> _Passes:
    if task.for_weight:
        problem = Winograd.of(geometry, widens=False)
        yield "winograd_gradient", problem, (*task.wide_and_narrow, task.for_weight)
    if task.out:
        yield "winograd", Winograd.of(geometry, task.widens), (task.seen, task.weight, task.bias, task.out)


def _depthwise(task: _Task, geometry: Geometry) -> _Passes:
    yield "depthwise", Depthwise.of(geometry, task.widens), task[1:]
