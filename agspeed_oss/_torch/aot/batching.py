"""Gradients under `vmap`, as in a vectorised Jacobian. They have a hidden dimension, and no pointer."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from agspeed_oss._torch.compat.engine import is_batched
from agspeed_oss._torch.patches import Patch

from .tracing import TracedInputs

_UNBATCHING = Patch(
    "batched gradients",
    loss="a vectorised Jacobian, or `is_grads_batched=True`, raises an error",
    needs=(
        "torch._C._functorch:is_batchedtensor",
        "torch._C._functorch:is_legacy_batchedtensor",
        "torch.autograd.function:BackwardCFunction.maybe_clear_saved_tensors",
    ),
)
_LIBRARY = torch.library.Library("agspeed_batching", "DEF")
_current = threading.local()


def accept_batched_gradients(traced: TracedInputs) -> None:
    """Given a batch of gradients, this graph's backward will run once for each."""
    if not _UNBATCHING.obstacle and (function := traced.autograd_function()):
        function.backward = staticmethod(_unbatching(function.backward))


def _unbatching(backward: Callable[..., Any]) -> Callable[..., Any]:
    def unbatching_backward(context: Any, *arguments: Any) -> Any:
        is_boxed = len(arguments) == 1 and isinstance(arguments[0], list)  # depends on torch's version
        if not any(map(_is_batched, arguments[0] if is_boxed else arguments)):
            return backward(context, *arguments)
        gradients = list(arguments[0] if is_boxed else arguments)
        positions = [position for position, gradient in enumerate(gradients) if _is_batched(gradient)]
        found: list[Tensor | None] = []

        def run(*sample: Tensor) -> tuple[Tensor, ...]:
            for position, gradient in zip(positions, sample, strict=True):
                gradients[position] = gradient
            found[:] = backward(context, list(gradients)) if is_boxed else backward(context, *gradients)
            return tuple(torch.empty(1) if result is None else result for result in (*found, None))

        # With a spare result, the op returns a tuple even for one input.
        op = _op_without_batching_rule(len(positions), len(context.needs_input_grad) + 1)
        with (
            mock.patch.object(_current, "run", run, create=True),
            mock.patch.object(context, "maybe_clear_saved_tensors", lambda: None),
        ):
            stacks: Sequence[Tensor] = op(*(gradients[position] for position in positions))
        return tuple(None if result is None else stack for result, stack in zip(found, stacks, strict=False))

    return unbatching_backward


def _is_batched(value: Any) -> bool:
    return isinstance(value, Tensor) and is_batched(value)


@functools.cache
def _op_without_batching_rule(arguments: int, results: int) -> Any:
    """Both of torch's vmaps run such an op on each sample, and stack the results. They take no lists."""
    name, parameters = f"run_{arguments}_{results}", ", ".join(f"Tensor t{n}" for n in range(arguments))
    _LIBRARY.define(f"{name}({parameters}) -> ({', '.join(['Tensor'] * results)})")
    _LIBRARY.impl(name, lambda *sample: _current.run(*sample), "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return getattr(torch.ops.agspeed_batching, name)
