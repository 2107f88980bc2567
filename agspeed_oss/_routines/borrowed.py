"""Torch's own routines, called in ways that eager does not: into the pool, through oneDNN, or in fp32."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._memory import empty


def blas(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    out = empty((*a.shape[:-1], b.shape[-1]), a.dtype)
    return torch.matmul(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)


def onednn(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return _torch.onednn_linear(a, b.t(), bias)


def in_fp32(
    routine: Callable[..., Any], dtype: torch.dtype, narrow: list[bool], *args: Any, **kwargs: Any
) -> Any:
    """For a processor without 16-bit arithmetic. `narrow` says which results go back to `dtype`."""

    def widen(value: Any) -> Any:
        is_narrow = isinstance(value, Tensor) and value.dtype is dtype
        return converted(value, torch.float32) if is_narrow else value

    results = routine(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
    if isinstance(results, Tensor):
        return converted(results, dtype)
    return [
        converted(result, dtype) if wanted and result is not None else result
        for result, wanted in zip(results, narrow, strict=True)
    ]


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return empty(tensor.shape, dtype, torch.empty_like(tensor, device="meta").stride())


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype is dtype else _like(tensor, dtype).copy_(tensor)


def embedding_backward(grad: Tensor, indices: Tensor, rows: int, padding: int, _by_frequency: bool) -> Tensor:
    """Most of the table is zeros, and in fresh memory most of the time goes to faulting those in."""
    table = empty((rows, grad.shape[-1]), grad.dtype).zero_()
    table.index_add_(0, indices.reshape(-1), grad.reshape(-1, grad.shape[-1]))
    if padding >= 0:
        table[padding] = 0
    return table
