"""Gives eager zeros for its saved activations, so that timing it needs less memory than a step does."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._compiler.target import Context, Target
from agspeed_oss._torch.dynamo.switches import refuses_saved_tensor_hooks


class OutOfTime(Exception):
    pass


def is_safe(module: GraphModule, target: Target) -> bool:
    """Whether eager's saved activations may be replaced by zeros, which takes hooks.

    ATen's derivatives accept any value. A checkpoint, a custom backward, or whatever follows a derivative in
    forward, may make an index or a probability of a zero. Only a host survives the assertion that follows.
    """
    if refuses_saved_tensor_hooks(module):
        return False
    differentiates = module.graph.find_nodes(op="call_function", target=torch.autograd.grad)
    return target.is_host or not (differentiates or len(_torch.graphs_in(module)) > 1)


class _Forgotten(NamedTuple):
    """It stands for a saved activation."""

    sizes: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    @staticmethod
    def of(tensor: torch.Tensor) -> _Forgotten | None:
        is_dense_float = tensor.is_floating_point() and tensor.layout is torch.strided
        if tensor.grad_fn is not None and is_dense_float and tensor.numel():
            return _Forgotten(tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        return None

    @property
    def span(self) -> int:
        return 1 + sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))


def everything(zeros: Callable[[int, torch.dtype], torch.Tensor], deadline: float) -> Context:
    """Gives backward zeros for the activations, so a run needs little memory and can only be quicker.

    The run stops at the first tensor that it saves or reloads after the deadline.
    """

    def check_time() -> None:
        if time.perf_counter() > deadline:
            raise OutOfTime

    def forget(tensor: torch.Tensor) -> _Forgotten | torch.Tensor:
        check_time()
        return _Forgotten.of(tensor) or tensor.detach()

    def invent(saved: _Forgotten | torch.Tensor) -> torch.Tensor:
        check_time()
        if isinstance(saved, torch.Tensor):
            return saved
        return zeros(saved.span.bit_length(), saved.dtype).as_strided(saved.sizes, saved.strides)

    return saved_tensors_hooks(forget, invent)


@contextlib.contextmanager
def the_first(wanted_bytes: int) -> Iterator[None]:
    """Frees so many bytes of a forward's first activations. Backward reads them last, and gets zeros."""
    seen, freed = weakref.WeakSet[torch.UntypedStorage](), list[int]()

    def forget(tensor: torch.Tensor) -> _Forgotten | torch.Tensor:
        if sum(freed) >= wanted_bytes:
            hooks.close()  # they would slow the rest down
        elif _torch.base_of(tensor).grad_fn and (forgotten := _Forgotten.of(tensor)):  # no view of a weight
            if (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                weakref.finalize(storage, freed.append, storage.nbytes())
            return forgotten
        return tensor.detach()

    def invent(saved: _Forgotten | torch.Tensor) -> torch.Tensor:
        if isinstance(saved, torch.Tensor):
            return saved
        zeros = torch.zeros(saved.span, dtype=saved.dtype, device=saved.device)
        return zeros.as_strided(saved.sizes, saved.strides)

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(saved_tensors_hooks(forget, invent))
        yield
