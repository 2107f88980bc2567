"""Closes the gaps between Triton's interpreter and a GPU, so that one source runs on both.

It is imported only under TRITON_INTERPRET=1. The interpreter has no libdevice, truncates to bf16 where a GPU
rounds, multiplies its bits in a `dot`, ignores `device_assert`, and takes an atomic's operands for
contiguous. In Triton 3.6, a loop bound fails under recent NumPy.
"""

import dataclasses
import types
from collections.abc import Callable
from typing import Any

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter


def _on_tiles(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def call(*tiles: Any) -> Any:
        result = function(*(torch.from_numpy(numpy.array(tile.handle.data)) for tile in tiles)).numpy()
        dtype = tiles[0].dtype
        return tl.tensor(interpreter.TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)))

    return call


_SAME_NAME = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "pow", "floor", "ceil", "trunc")

libdevice = types.SimpleNamespace(
    nearbyint=_on_tiles(torch.round), **{name: _on_tiles(getattr(torch, name)) for name in _SAME_NAME}
)

_builder = interpreter.interpreter_builder
_stock_cast = _builder.cast_impl


def _cast(source: Any, target: Any) -> Any:
    kinds = source.dtype.scalar, target.scalar
    if kinds == (tl.float32, tl.bfloat16):
        data = torch.from_numpy(numpy.array(source.data)).bfloat16().view(torch.uint16)
    elif kinds == (tl.bfloat16, tl.float32):
        data = torch.from_numpy(numpy.array(source.data)).view(torch.bfloat16).float()
    else:
        return _stock_cast(source, target)
    return interpreter.TensorHandle(data.numpy(), target.scalar)


_stock_dot = _builder.create_dot


def _dot(left: Any, right: Any, *rest: Any) -> Any:
    return _stock_dot(_cast(left, tl.float32), _cast(right, tl.float32), *rest)


_stock_atomic = _builder.create_atomic_rmw


def _atomic(op: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
    tiles = (interpreter.TensorHandle(t.data.copy(order="C"), t.dtype) for t in (pointers, values, mask))
    return _stock_atomic(op, *tiles, *rest)


_stock_patch = interpreter._patch_lang_tensor


def _patch_tensor(tensor: type, scope: Any) -> None:
    _stock_patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())


interpreter._patch_lang_tensor = _patch_tensor
_builder.cast_impl, _builder.create_dot, _builder.create_atomic_rmw = _cast, _dot, _atomic
_builder.options = dataclasses.replace(_builder.options, debug=True, sanitize_overflow=False)
