"""Compresses tensors for a collective. Any object with the two methods of `Compressor` will do."""

from __future__ import annotations

from typing import Any, Protocol

import torch
from torch import Tensor


class Compressor(Protocol):
    def compress(self, tensor: Tensor, /) -> tuple[Tensor, Any]: ...
    def decompress(self, tensor: Tensor, context: Any, /) -> Tensor: ...


class _Cast:
    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def compress(self, tensor: Tensor) -> tuple[Tensor, torch.dtype]:
        return tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() else tensor, tensor.dtype

    def decompress(self, tensor: Tensor, context: torch.dtype) -> Tensor:
        return tensor if tensor.dtype == context else tensor.to(context)


class Compression:
    none = _Cast(None)
    fp16 = _Cast(torch.float16)
