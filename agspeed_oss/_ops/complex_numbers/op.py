"""Defines the op that lays two real tensors out as the parts of a complex one, for the FFT to read."""

from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.ir.values import Position, where
from agspeed_oss._compiler.lower.library_calls import leave_to_the_library
from agspeed_oss._compiler.lower.site import Site, lowers
from agspeed_oss._ops.registry import decomposes, define

aten = torch.ops.aten

leave_to_the_library(aten._fft_r2c, aten._fft_c2r, aten._fft_c2c)


@decomposes(aten._conj.default)
def _conjugate_of_a_number(z: Tensor | complex) -> Any:
    """The gradient of `1j * x` has one. It would be traced as a view of nothing."""
    if isinstance(z, Tensor):
        return NotImplemented
    return torch.scalar_tensor(z.conjugate(), dtype=torch.complex128, device="cpu")


def _stacked(real: Tensor, imag: Tensor) -> Tensor:
    return torch.stack([real, imag], -1)


# Unlike `stack`, it is no concatenation to the partitioner, and its kernel needs no windows.
interleave = define("interleave(Tensor real, Tensor imag) -> Tensor", _stacked, _stacked)


@lowers(interleave)
def _lower_interleave(site: Site, real: View, imag: View) -> View:
    nest, dims = site.nest(), range(len(real.sizes))
    is_real = Position(DType.I32, nest.coordinates[-1]) < 1
    return site.store(nest, where(is_real, nest.load(real, dims), nest.load(imag, dims)))
