"""Splits an optimized model's graphs at the buckets, as under DDP, so that all-reduces overlap backward."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss._frontend.optimize import optimized_modules
from agspeed_oss._torch.compat.distributed import (
    call_with_hooks,
    intercept_calls,
    is_intercepted,
    split_as_under_ddp,
)

_LEAST_BYTES = 1 << 20  # Dynamo's first bucket, which no other may be smaller than


class Overlap:
    """Keeps the optimized models' graphs split for as long as it lives."""

    def __init__(self, bucket_bytes: int) -> None:
        self._bucket_bytes = max(bucket_bytes, _LEAST_BYTES)
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._split: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        weakref.finalize(self, _release, self._split)

    def find_models(self, trained: Container[Tensor]) -> None:
        """A model that is optimized after the optimizer was made is found in the first step."""
        for model in optimized_modules():
            if model not in self._seen and not is_intercepted(model):
                self._seen.add(model)
                if sum(p.nbytes for p in model.parameters() if p in trained) > _LEAST_BYTES:
                    intercept_calls(model, partial(_call, weakref.ref(model), self._bucket_bytes))
                    self._split.add(model)


def _call(model: Callable[[], Any], bucket_bytes: int, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return call_with_hooks(model(), *args, **kwargs)
    with split_as_under_ddp(bucket_bytes):
        return call_with_hooks(model(), *args, **kwargs)


def _release(models: weakref.WeakSet[nn.Module]) -> None:
    for model in models:
        intercept_calls(model, None)
