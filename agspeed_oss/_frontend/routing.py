"""Which calls are better left to eager, judged before Dynamo sees them."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import nn

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._support.options import Options

SHORT_BATCHES_FORGIVEN = 2
ONE_SHORT_BATCH_IN = 8  # calls; more than that, and the batch size really varies
SHORT_BATCHES_THAT_PAY = 100  # for a compilation
_KEY_VALUE_CACHES = ("past_key_values", "cache")
_CACHE_WORDS = re.compile("cache|past|mems|input_pos|start_pos")


class Route(Enum):
    DYNAMO = auto()
    EAGER = auto()
    EVALUATION = auto()  # eager, until it has run often enough


@dataclass(frozen=True)
class Kind:
    """As much of a call as is cheap to look at."""

    shapes: tuple[torch.Size, ...]
    is_training: bool
    autocast: Hashable


class Router:
    def __init__(self, options: Options) -> None:
        self._is_auto = options.backend == "auto"
        self._faster_in_eager: set[Kind] = set()
        self._usual_batch: int | None = None
        self._calls = self._short_batches = 0
        self._spares_short_batches = self._is_auto and options.memory_budget == 1

    def route(
        self, model: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any], is_verified: bool
    ) -> Route:
        tensors = tensors_in(args, kwargs)
        if _torch.another_tracer_is_active() or any(t.is_meta or _torch.is_fake(t) for t in tensors):
            return Route.EAGER
        if not torch.is_grad_enabled():
            if any(kwargs.get(name) is not None for name in _KEY_VALUE_CACHES):
                return Route.EAGER  # decoding changes its shapes in every call
            if self._is_auto and not _is_training(model, args):
                return Route.EAGER if _may_hold_a_cache(args, kwargs) else Route.EVALUATION
        if not (self._faster_in_eager or self._spares_short_batches):
            return Route.DYNAMO
        kind = _kind(model, args, tensors)
        stays_eager = kind in self._faster_in_eager or (
            self._spares_short_batches and not is_verified and self._is_rare(kind)
        )
        return Route.EAGER if stays_eager else Route.DYNAMO

    def note_usual_call(self) -> None:
        """One that it was not asked about, since a graph was waiting for it."""
        self._calls += 1

    def note_faster_in_eager(
        self, model: nn.Module | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Such calls skip Dynamo's guards too from now on."""
        self._faster_in_eager.add(_kind(model, args, tensors_in(args, kwargs)))

    def _is_rare(self, kind: Kind) -> bool:
        """An epoch's short last batch would cost a whole compilation."""
        # A checkpoint must save the same tensors when it recomputes, so it takes the same route.
        may_be_replayed = _torch.saved_tensor_hooks_are_active()
        batch = next((shape[0] for shape in kind.shapes if shape), 0)
        self._usual_batch = self._usual_batch or batch
        self._calls += 1
        self._short_batches += batch < self._usual_batch
        allowed = min(SHORT_BATCHES_FORGIVEN + self._calls // ONE_SHORT_BATCH_IN, SHORT_BATCHES_THAT_PAY)
        if may_be_replayed or self._short_batches > allowed or torch.are_deterministic_algorithms_enabled():
            self._spares_short_batches = False
        return self._spares_short_batches and batch < self._usual_batch


def tensors_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]


def _may_hold_a_cache(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Under whatever name, or under none: as an object, or as a pair of tensors for each layer."""
    values = [*args, *kwargs.values()]
    inner = (item for value in values if isinstance(value, list | tuple) for item in value)
    return (
        any(
            _CACHE_WORDS.search(name) and value is not None and value is not False
            for name, value in kwargs.items()
        )
        or any("cache" in type(leaf).__name__.lower() for leaf in leaves(values))
        or any(isinstance(item, list | tuple) and tensors_in((item,), {}) for item in inner)
    )


def _is_training(model: nn.Module | None, args: tuple[Any, ...]) -> bool:
    modules = [value for value in (model, *args) if isinstance(value, nn.Module)]
    return not modules or any(module.training for module in modules)


def _kind(model: nn.Module | None, args: tuple[Any, ...], tensors: list[torch.Tensor]) -> Kind:
    return Kind(tuple(tensor.shape for tensor in tensors), _is_training(model, args), autocast_state())
