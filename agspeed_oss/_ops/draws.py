"""Uniform, normal and Bernoulli draws. Like dropout's masks, they are functions of a seed and a position.

ATen keeps a draw with a generator of its own, with tensors for parameters, in fp64, or of a single number.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.dtypes import DType
from agspeed_oss._compiler.ir.program import View
from agspeed_oss._compiler.lower.site import Site, lowers

from .dropout import bits_in_kernel, fresh_seed, seeded_bits, seeded_mask
from .registry import decomposes, define

aten = torch.ops.aten

Seeds = Callable[[Tensor], Tensor]  # the next seed on a tensor's device
Rule = Callable[..., Any]  # takes `Seeds` and an op's arguments, and may return NotImplemented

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


def _uniform(seed_for: Seeds, like: Tensor, low: float = 0, high: float = 1, *, generator: Any = None) -> Any:
    if not _is_covered(like, generator, low, high) or not 0 <= high - low <= torch.finfo(like.dtype).max:
        return NotImplemented
    fraction = seeded_fraction(like, seed_for(like), _DIGITS[like.dtype])
    if (low, high) == (0, 1):
        return fraction.to(like.dtype)
    drawn = (fraction * (high - low) + low).to(like.dtype)
    return torch.where(drawn >= high, low, drawn)  # rounding may reach the end that is left out


def _normal(seed_for: Seeds, like: Tensor, mean: float = 0, std: float = 1, *, generator: Any = None) -> Any:
    """By Box and Muller's transform."""
    if not _is_covered(like, generator, mean, std) or std < 0:
        return NotImplemented
    far, turn = (seeded_fraction(like, seed_for(like), _DIGITS[torch.float32]) for _ in range(2))
    return ((torch.log1p(-far) * -2).sqrt() * (turn * math.tau).cos() * std + mean).to(like.dtype)


def _bernoulli(seed_for: Seeds, like: Tensor, p: float = 0.5, *, generator: Any = None) -> Any:
    if not _is_covered(like, generator, p) or not 0 < p < 1:
        return NotImplemented
    return (~seeded_mask(like, seed_for(like), p)).to(like.dtype)


def _new(rule: Rule, make: Any, seed_for: Seeds, shape: Any, **how: Any) -> Any:
    return NotImplemented if how.get("pin_memory") else rule(seed_for, make(shape, **how))


def _in_place(rule: Rule, seed_for: Seeds, like: Tensor, *args: Any, **kwargs: Any) -> Any:
    drawn = rule(seed_for, like, *args, **kwargs)
    return drawn if drawn is NotImplemented else like.copy_(drawn)


_TRACED: dict[Any, Rule] = {
    aten.uniform.default: _uniform,
    aten.normal_functional.default: _normal,
    aten.bernoulli.p: _bernoulli,
    aten.rand.default: partial(_new, _uniform, aten.empty.memory_format),
    aten.rand_like.default: partial(_new, _uniform, aten.empty_like.default),
    aten.randn.default: partial(_new, _normal, aten.empty.memory_format),
    aten.randn_like.default: partial(_new, _normal, aten.empty_like.default),
}
for _op, _rule in _TRACED.items():
    decomposes(_op)(partial(_rule, fresh_seed))

# An eager run that must draw what a compiled one drew meets these.
FROM_SEEDS: dict[Any, Rule] = _TRACED | {
    aten.uniform_.default: partial(_in_place, _uniform),
    aten.normal_.default: partial(_in_place, _normal),
    aten.bernoulli_.float: partial(_in_place, _bernoulli),
}
