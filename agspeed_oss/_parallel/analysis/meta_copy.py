"""Copies a model onto meta or fake tensors, so that it can be analyzed without its weights."""

from __future__ import annotations

import copy
from collections.abc import Callable
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


def rebuilt(module: nn.Module, make: Callable[[Tensor], Tensor]) -> nn.Module:
    """Returns a copy with `make(tensor)` for each parameter and buffer. Tied ones stay tied."""
    tensors = chain(module.parameters(), module.buffers())
    return copied(module, {id(tensor): in_place_of(tensor, make(tensor)) for tensor in tensors})


def copied(original: T, replacements: dict[int, Any]) -> T:
    """Returns a deep copy, in which the objects with the given ids are replaced."""
    with _WithoutHistory():
        return copy.deepcopy(original, replacements)


class _WithoutHistory(TorchFunctionMode):
    """torch refuses to copy a tensor that has a history, such as one in a key-value cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def meta_copy_of(model: nn.Module) -> nn.Module:
    return rebuilt(model, lambda tensor: blank(tensor, "meta"))


def blank(like: Tensor, device: torch.device | str) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def fake_like(like: Tensor, mode: Any, device: torch.device) -> Tensor:
    with mode:
        return blank(like, device).requires_grad_(like.requires_grad)


def in_place_of(old: Tensor, new: Tensor) -> Tensor:
    return nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new


def named_tensors(module: nn.Module, recurse: bool = True) -> dict[str, Tensor]:
    """Returns the parameters and buffers, a tied one under each of its names."""
    how: dict[str, Any] = {"recurse": recurse, "remove_duplicate": False}
    return dict(chain(module.named_parameters(**how), module.named_buffers(**how)))


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return named_tensors(module, recurse=False)
