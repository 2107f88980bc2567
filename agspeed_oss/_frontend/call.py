"""Says what can be seen cheaply of one call of a model or function, before Dynamo looks at it."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.target import autocast_state

_KEY_VALUE_CACHES = ("past_key_values", "cache")
_CACHE_WORDS = re.compile("cache|past|mems|input_pos|start_pos")


@dataclass(slots=True)
class Call:
    model: nn.Module | None
    function: Callable[..., Any]  # as the user wrote it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def tensors(self) -> list[Tensor]:
        if not self.kwargs and all(type(value) is Tensor for value in self.args):
            return [*self.args]
        return _tensors_in((self.args, self.kwargs))

    def signature(self) -> Hashable:
        """Calls with one signature are taken to gain alike from compiling."""
        shapes = [tensor.shape for tensor in self.tensors()]
        return *shapes, torch.is_grad_enabled(), self.is_training(), autocast_state()

    def is_training(self) -> bool:
        if self.model is not None and self.model.training:
            return True
        modules = [value for value in (self.model, *self.args) if isinstance(value, nn.Module)]
        return not modules or any(module.training for module in modules)

    def has_tensors_without_data(self) -> bool:
        return any(tensor.is_meta or _torch.is_fake(tensor) for tensor in self.tensors())

    def names_a_cache(self) -> bool:
        return any(self.kwargs.get(name) is not None for name in _KEY_VALUE_CACHES)

    def may_hold_a_cache(self) -> bool:
        """A key-value cache may come under any name, as an object, or as a pair of tensors for each layer."""
        values = [*self.args, *self.kwargs.values()]
        given = (name for name, value in self.kwargs.items() if value is not None and value is not False)
        inner = (item for value in values if isinstance(value, list | tuple) for item in value)
        return (
            any(map(_CACHE_WORDS.search, given))
            or any("cache" in type(leaf).__name__.lower() for leaf in leaves(values))
            or any(isinstance(item, list | tuple) and _tensors_in(item) for item in inner)
        )


def _tensors_in(nested: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(nested) if isinstance(leaf, Tensor)]
