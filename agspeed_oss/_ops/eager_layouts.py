"""Corrects the ops whose traced result is laid out differently from the one that ATen really returns.

A caller may `view` a result, so its strides are part of its value. `test_opinfo.py` looks for more of
these among all of torch's ops.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch

aten = torch.ops.aten

Rule = Callable[..., Any]
Layout = Callable[..., Tensor | None]  # from the result and the arguments, a tensor in eager's layout

_in_progress = ContextVar[Rule | None]("in_progress", default=None)


def with_eager_layouts(rules: dict[Any, Rule]) -> dict[Any, Rule]:
    """Adds to the decompositions one for each of these ops that corrects its layout."""
    return rules | {op: functools.partial(_corrected, rules.get(op, op), how) for op, how in _LAYOUTS.items()}


def _corrected(compute: Rule, layout: Layout, *args: Any, **kwargs: Any) -> Any:
    if _in_progress.get() is compute:  # it is the op itself, and has come back to its rule
        return NotImplemented
    token = _in_progress.set(compute)
    try:
        results = compute(*args, **kwargs)
    finally:
        _in_progress.reset(token)
    if results is NotImplemented:
        return results
    first, *rest = results if isinstance(results, tuple) else (results,)
    if first.dim() > 1 and (model := layout(first, *args)) is not None:
        order = sorted(range(model.dim()), key=lambda dim: -_torch.example_size_of(model.stride()[dim]))
        if not (permuted := first.permute(order)).is_contiguous():
            first = permuted.contiguous().permute([*map(order.index, range(len(order)))])
    return (first, *rest) if rest else first


def _dense(result: Tensor, *_: Any) -> Tensor:
    return result.new_empty(result.shape)


def _elementwise(_result: Tensor, *operands: Any) -> Tensor:
    return functools.reduce(operator.mul, (each for each in operands if isinstance(each, Tensor))) * 1


def _like_the_input(result: Tensor, source: Tensor, *_: Any) -> Tensor | None:
    return torch.empty_like(source) if source.dim() == result.dim() else None


def _in_the_inputs_format(result: Tensor, source: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(result, memory_format=_torch.memory_format_of(source))


def _in_the_format_of_a_batch(result: Tensor, volumes: Tensor, *_: Any) -> Tensor | None:
    return _in_the_inputs_format(result, volumes) if volumes.dim() == 5 else None


def _as_if_joined(result: Tensor, source: Tensor, _shifts: Any, dims: Any = ()) -> Tensor:
    """On a CPU, ATen rolls along a dimension with `cat`."""
    return _in_the_inputs_format(result, source) if dims and result.is_cpu else _dense(result)


def _on_a_cpu(layout: Layout) -> Layout:
    return lambda result, *args: layout(result, *args) if result.is_cpu else None


_LAYOUTS: dict[Any, Layout] = {
    aten.copysign.Tensor: _elementwise,
    aten.div.Tensor_mode: _elementwise,
    aten.floor_divide.default: _elementwise,
    aten.xlogy.Tensor: _elementwise,
    aten.special_xlog1py.default: _elementwise,
    aten.binary_cross_entropy.default: _like_the_input,
    aten.isin.Tensor_Tensor: _dense,
    aten.rrelu_with_noise_functional.default: _dense,
    aten.normal.Tensor_Tensor: _dense,
    aten.repeat.default: _dense,
    aten.pow.Scalar: _dense,
    aten.angle.default: lambda result, source: _dense(result) if source.is_complex() else None,
    aten.roll.default: _as_if_joined,
    aten.log_sigmoid_forward.default: _on_a_cpu(_dense),
    aten._native_batch_norm_legit_functional.default: _on_a_cpu(_in_the_inputs_format),
    aten._native_batch_norm_legit.no_stats: _on_a_cpu(_in_the_inputs_format),
    aten._native_batch_norm_legit_no_training.default: _on_a_cpu(_in_the_inputs_format),
    aten.channel_shuffle.default: _on_a_cpu(_in_the_inputs_format),
    aten.reflection_pad3d.default: _on_a_cpu(_in_the_format_of_a_batch),
    aten.replication_pad3d.default: _on_a_cpu(_in_the_format_of_a_batch),
}
