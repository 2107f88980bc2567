"""Dropout and other Bernoulli masks, which are eager's for the same state of the generator.

On a CPU, `csrc/twister.cpp` draws the mask, and kernels apply it. On a GPU, kernels do both: see `gpu.py`.
"""

from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch
from agspeed_oss._compiler.lower.library_calls import leave_to_the_library

from ..registry import decompose_as_torch_does, decomposes, define

aten = torch.ops.aten


def _fake_mask(size: list[int], order: list[int], *_: Any, device: torch.device) -> Tensor:
    return torch.empty_permuted(size, order, dtype=torch.bool, device=device)


# True where `bernoulli_(probability)` puts a one in a tensor of that type, with dimensions in that order.
bernoulli_mask = define(
    "bernoulli_mask(SymInt[] size, int[] order, float probability, ScalarType dtype, *, Device device)"
    " -> Tensor",
    None,
    _fake_mask,
    torch.Tag.nondeterministic_seeded,
)
leave_to_the_library(bernoulli_mask, aten.native_dropout)
decompose_as_torch_does("native_dropout_backward")


def mask_like(like: Tensor, probability: float) -> Tensor:
    """The mask of `empty_like(like).bernoulli_(probability)`. It depends on no element of `like`."""
    dense = torch.empty_like(like)
    order = [*range(like.dim())]
    if not dense.is_contiguous():
        order.sort(key=lambda dim: -_torch.example_size_of(dense.stride()[dim]))
    return bernoulli_mask(like.shape, order, probability, like.dtype, device=like.device)


@decomposes(aten.native_dropout.default)
def dropout(x: Tensor, probability: float, train: bool | None) -> Any:
    if train is not False and probability == 1:  # `F.dropout` draws nothing then
        return x * 0, torch.zeros_like(x, dtype=torch.bool)
    if train is False or not (x.is_cpu and x.is_floating_point() and 0 < probability < 1):
        return NotImplemented
    kept = mask_like(x, 1 - probability)
    return x * kept * (1 / (1 - probability)), kept
