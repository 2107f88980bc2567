"""Lowers the ops that make tensors from numbers and positions, such as `full` and `arange`."""

import math
from typing import Any

import torch
from torch.utils import deterministic

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.sizes import Size
from agspeed_oss._compiler.ir.values import Operand, Position, lift, where
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.lower.site import NO_KERNEL, Declined, Site, lowers

from .checks import decline_overflow

aten = torch.ops.aten


def _filled(site: Site, number: Operand) -> View:
    decline_overflow(number, site.traced.dtype)
    nest = site.nest()
    return site.store(nest, lift(number, site.traced.dtype))


@lowers(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero, aten._efficientzerotensor)
def zeros(site: Site, *_: Any) -> View:
    return _filled(site, 0)


@lowers(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
def empty(site: Site, *_: Any) -> View:
    """In deterministic mode, torch promises values that show up a read of what was never written."""
    dtype = site.traced.dtype
    if not (torch.are_deterministic_algorithms_enabled() and deterministic.fill_uninitialized_memory):  # type: ignore[attr-defined]
        return _filled(site, 0)
    if dtype.is_float:
        return _filled(site, math.nan)
    return _filled(site, True if dtype is DType.BOOL else torch.iinfo(TORCH_DTYPES[dtype]).max)


@lowers(aten.ones, aten.ones_like, aten.new_ones)
def ones(site: Site, *_: Any) -> View:
    return _filled(site, 1)


@lowers(aten.scalar_tensor)
def scalar_tensor(site: Site, number: Operand, *_: Any) -> View:
    return _filled(site, number)


@lowers(aten.full.default, aten.full_like, aten.fill.Scalar)
def full(site: Site, _shape: Any, number: Operand, *_: Any) -> View:
    return _filled(site, number)


@lowers(aten.fill.Tensor)
def fill(site: Site, _old: View, scalar: View) -> View:
    """It is how `x[:, 0] = 1` is traced."""
    if scalar.sizes or scalar.dtype is not site.traced.dtype:  # eager may refuse its value
        raise Declined(NO_KERNEL)
    nest = site.nest()
    return site.store(nest, nest.load(scalar))


@lowers(aten.new_full)
def new_full(site: Site, _like: Any, _shape: Any, number: Operand, *_: Any) -> View:
    return _filled(site, number)


@lowers(aten.arange.default)
def arange_to(site: Site, *_: Any) -> View:
    return arange(site, 0, None, 1)


@lowers(aten.arange.start)
def arange_from(site: Site, start: Operand, *_: Any) -> View:
    return arange(site, start, None, 1)


@lowers(aten.arange.start_step)
def arange(site: Site, start: Operand, _end: Any, step: Operand, *_: Any) -> View:
    nest = site.nest()
    count = Position(DType.I32 if site.traced.dtype is DType.I32 else DType.I64, nest.coordinates[0])
    if any(isinstance(number, float) for number in (start, step)):
        return site.store(nest, count.to(DType.F64) * step + start)
    return site.store(nest, count * step if start == 0 else count * step + start)


@lowers(aten.tril, aten.triu)
def triangle(site: Site, matrix: View, diagonal: Size) -> View:
    nest = site.nest()
    row, column = (Position(DType.I64, at) for at in nest.coordinates[-2:])
    kept = column <= row + diagonal if site.node.target is aten.tril.default else column >= row + diagonal
    return site.store(nest, where(kept, nest.load(matrix), 0))
