"""Uniform, normal and Bernoulli draws. Like dropout's masks, they are functions of a seed and a position.

ATen keeps a draw with a generator of its own, with tensors for parameters, in fp64, or of a single number.
"""

import math
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.lower.site import Site, lowers

from .dropout import bits_in_kernel, fresh_seed, seeded_bits, seeded_mask
from .registry import decomposes, define

aten = torch.ops.aten

_DIGITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24}


def _fraction_like(like: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(like, dtype=torch.float32)


def _seeded_fraction(like: Tensor, seed: Tensor, digits: int) -> Tensor:
    return _fraction_like(like).copy_(seeded_bits(like, seed) >> (32 - digits)).mul_(2.0**-digits)


# In [0, 1), with that many binary digits. Only the shape and layout of `like` matter.
seeded_fraction = define(
    "seeded_fraction(Tensor like, Tensor seed, int digits) -> Tensor", _seeded_fraction, _fraction_like
)


@lowers(seeded_fraction)
def _lower_fraction(site: Site, _like: View, seed: View, digits: int) -> View:
    nest = site.nest()
    bits = bits_in_kernel(nest, seed) >> (32 - digits)
    return site.store(nest, bits.to(DType.I32).to(DType.F32) * 2.0**-digits)


def _is_covered(like: Tensor, generator: Any, *parameters: Any) -> bool:
    are_numbers = all(isinstance(each, int | float) and math.isfinite(each) for each in parameters)
    return are_numbers and generator is None and like.dtype in _DIGITS and bool(like.numel() > 1)


@decomposes(aten.uniform.default)
def uniform(like: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    if not _is_covered(like, generator, low, high) or not 0 <= high - low <= torch.finfo(like.dtype).max:
        return NotImplemented
    fraction = seeded_fraction(like, fresh_seed(like), _DIGITS[like.dtype])
    if (low, high) == (0, 1):
        return fraction.to(like.dtype)
    drawn = (fraction * (high - low) + low).to(like.dtype)
    return torch.where(drawn >= high, low, drawn)  # rounding may reach the end that is left out


@decomposes(aten.normal_functional.default)
def normal(like: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    """By Box and Muller's transform."""
    if not _is_covered(like, generator, mean, std) or std < 0:
        return NotImplemented
    far, turn = (seeded_fraction(like, fresh_seed(like), _DIGITS[torch.float32]) for _ in range(2))
    return ((torch.log1p(-far) * -2).sqrt() * (turn * math.tau).cos() * std + mean).to(like.dtype)


@decomposes(aten.bernoulli.p)
def bernoulli(like: Tensor, p: float, *, generator: Any = None) -> Any:
    if not _is_covered(like, generator, p) or not 0 < p < 1:
        return NotImplemented
    return (~seeded_mask(like, fresh_seed(like), p)).to(like.dtype)


def _fills(draw: Any, make: Any, op: Any) -> None:
    @decomposes(op)
    def rule(shape: Any, **how: Any) -> Any:
        return NotImplemented if how.get("pin_memory") else draw(make(shape, **how))


_fills(uniform, aten.empty.memory_format, aten.rand.default)
_fills(uniform, aten.empty_like.default, aten.rand_like.default)
_fills(normal, aten.empty.memory_format, aten.randn.default)
_fills(normal, aten.empty_like.default, aten.randn_like.default)
