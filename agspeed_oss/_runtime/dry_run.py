"""Dry runs: the extra runs that benchmarks and checks need, and that the user's script must not notice."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch
from agspeed_oss._compiler.target import forked_rng, target_of


@contextmanager
def dry_run(device: torch.device) -> Iterator[None]:
    """Leaves the RNG, grad mode and the user's hooks untouched. The caller protects what the run writes."""
    with ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(forked_rng([device]))
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        # A GPU's backward would run on another thread, and wait there for the locks that this one holds.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch.is_anomaly_enabled():
            stack.enter_context(torch.autograd.set_detect_anomaly(False))
        if _torch.saved_tensor_hooks_are_active():
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach))
        yield


def time_dry_run(function: Callable[[], Any], device: torch.device) -> float:
    with dry_run(device):
        return target_of(device).wall_time(function, device)


def made_up(
    sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    """Makes an operand to time with. Floats are random, since a GPU's clock runs faster on zeros."""
    span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    memory = torch.zeros(max(span, 0), dtype=dtype, device=generator.device)
    if dtype.is_floating_point:
        memory.uniform_(-1, 1, generator=generator)
    return memory.as_strided(sizes, strides)


def blank_like(tensor: Tensor) -> Tensor:
    """Keeps the strides even of a tensor that is not dense, as `empty_like` would not."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride())
