"""Runs a compiled backward under `vmap`, whose gradients have a hidden dimension and no data pointer."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from agspeed_oss._torch.compat.engine import is_batched

from .interception import intercept_backward
from .tracing import TracedInputs

_LIBRARY = torch.library.Library("agspeed_batching", "DEF")
_current = threading.local()


def accept_batched_gradients(traced: TracedInputs) -> None:
    """Given a batch of gradients, this graph's backward will run once for each."""
    if function := traced.autograd_function():
        intercept_backward(function, _unbatched)


def _unbatched(node: Any, gradients: list[Any], own: Callable[[list[Any]], Any]) -> Sequence[Any]:
    positions = [n for n, each in enumerate(gradients) if isinstance(each, Tensor) and is_batched(each)]
    if not positions:
        return own(gradients)
    found: list[Tensor | None] = []

    def run(*sample: Tensor) -> tuple[Tensor, ...]:
        replaced = dict(zip(positions, sample, strict=True))
        found[:] = own([replaced.get(n, gradient) for n, gradient in enumerate(gradients)])
        return tuple(torch.empty(1) if result is None else result for result in (*found, None))

    # With a spare result, the op returns a tuple even for one input.
    op = _op_without_batching_rule(len(positions), len(node.needs_input_grad) + 1)
    with (
        mock.patch.object(_current, "run", run, create=True),
        mock.patch.object(node, "maybe_clear_saved_tensors", lambda: None),
    ):
        stacks: Sequence[Tensor] = op(*(gradients[n] for n in positions))
    return [None if result is None else stack for result, stack in zip(found, stacks, strict=False)]


@functools.cache
def _op_without_batching_rule(arguments: int, results: int) -> Any:
    """Both of torch's vmaps run such an op on each sample, and stack the results. They take no lists."""
    name, parameters = f"run_{arguments}_{results}", ", ".join(f"Tensor t{n}" for n in range(arguments))
    _LIBRARY.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})")
    _LIBRARY.impl(name, lambda *sample: _current.run(*sample), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.agspeed_batching, name)
