"""Predicts which shapes are dynamic. That spares a compilation for the first ones, and changes no result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._torch.dynamo.dynamic_shapes import DynamicShape
from agspeed_oss._trace import tracing

STATIC_AFTER_CALLS = 100  # at the same sizes
ROUND_LENGTHS = 8  # nobody picks a fixed length that is no multiple of this,
SHORT_LENGTHS = 64  # or only a short one

Shapes = dict[int, tuple[int, ...]]  # of the tensors in a call, by their positions among its values


class DynamicShapes:
    """It predicts from earlier runs of the model, and then from `guesses`."""

    def __init__(self, model: str, cache: Callable[[], Cache]) -> None:
        self.guesses: dict[tuple[int, ...], DynamicShape] = {}  # by shape
        self._model, self._cache = model, cache
        self._shapes: dict[str, tuple[int, ...]] = {}  # by key, as tracing last met them
        self._noted: dict[str, DynamicShape] = {}
        self._seen: dict[tuple[int, int], DynamicShape] = {}  # by a tensor's position and rank

    def see(self, call: Shapes) -> dict[tuple[int, ...], DynamicShape]:
        """Returns guesses for the call. A size that has varied while calls ran eagerly is dynamic at once."""
        guesses = {}
        for position, shape in call.items():
            key = position, len(shape)
            self._seen[key] = pattern = merged(self._seen.get(key, shape), shape)
            if None in pattern:
                guesses[shape] = pattern
        return guesses

    def expect(self, place: str, shape: tuple[int, ...]) -> DynamicShape:
        self._shapes[key := self._key(place)] = shape
        # A static kernel may round differently, so what ran earlier must then make no difference.
        stored = None if torch.are_deterministic_algorithms_enabled() else self._cache().load(key)
        if stored and _fits(shape, pattern := tuple(stored["pattern"])):
            return pattern
        return self.guesses.get(shape, shape)

    def note(self, place: str, pattern: DynamicShape) -> None:
        self._noted[self._key(place)] = pattern

    def remember(self, nodes: int) -> dict[str, tuple[int, ...]]:
        """Stores the dynamic shapes of a traced graph for the next run. Returns what `forget` takes."""
        noted, self._noted = self._noted, {}
        if nodes < tracing.WORTH_STORING_FROM:
            return {}
        for key, pattern in noted.items():
            self._cache().store(key, {"pattern": pattern})
        return {key: self._shapes[key] for key in noted}

    def forget(self, shapes: dict[str, tuple[int, ...]]) -> None:
        """The shapes have not varied after all, and static ones give the faster graph."""
        for key, shape in shapes.items():
            self._cache().store(key, {"pattern": shape})

    def _key(self, place: str) -> str:
        return digest("varying sizes", self._model, place, torch.is_grad_enabled())


def _fits(shape: tuple[int, ...], pattern: DynamicShape) -> bool:
    return len(shape) == len(pattern) and merged(pattern, shape) == pattern


def merged(pattern: DynamicShape, shape: tuple[int, ...]) -> DynamicShape:
    return tuple(old if old == new else None for old, new in zip(pattern, shape, strict=True))


def shapes_in(*values: Any) -> Shapes:
    tensors = ((n, value) for n, value in enumerate(leaves(values)) if _torch.is_plain_tensor(value))
    return {position: tuple(tensor.shape) for position, tensor in tensors if not tensor.is_nested}


def padded_lengths(tensors: Sequence[Tensor]) -> dict[tuple[int, ...], DynamicShape]:
    """Guesses that a batch which was padded to its longest row is followed by one of another length."""
    batches = {tensor.shape for tensor in tensors if _masks_such_padding(tensor)}
    return {tuple(t.shape): (t.shape[0], None, *t.shape[2:]) for t in tensors if t.shape[:2] in batches}


def _masks_such_padding(mask: Tensor) -> bool:
    if (
        type(mask) is not Tensor
        or mask.dtype not in (torch.bool, torch.int32, torch.int64)
        or mask.dim() != 2
    ):
        return False
    if (
        mask.layout is not torch.strided
        or mask.shape[1] < SHORT_LENGTHS
        or mask.shape[1] % ROUND_LENGTHS == 0
    ):
        return False
    steps = (mask[:, 1:] != mask[:, :-1]).sum(1)  # a padded row has one, and the longest none
    return bool(((mask == 0) | (mask == 1)).all()) and set(steps.tolist()) == {0, 1}
