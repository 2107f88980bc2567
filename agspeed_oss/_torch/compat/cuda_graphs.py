"""Wraps the private calls that it takes to capture, replay and time a CUDA graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..patches import Patch

LOANS = Patch(
    "loans of a CUDA graph's memory",
    loss="nothing is replayed as a CUDA graph",
    needs=("torch._C:_storage_Use_Count", "torch._C:_construct_storage_from_data_pointer"),
)


def users_of(storage: torch.UntypedStorage) -> int:
    """Counts the tensors that lie in the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def unowned_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    """Returns one at the same address, which neither keeps the memory nor frees it."""
    construct: Any = torch._C._construct_storage_from_data_pointer
    return construct(storage.data_ptr(), storage.device, storage.nbytes())


def copy_together(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies in one launch, if all tensors are dense and of one type."""
    torch._foreach_copy_(list(destinations), list(sources))


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def drop_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def hold_pool(pool: tuple[int, int], device: torch.device) -> Callable[[], None]:
    """Creates a private pool of the allocator, and returns the function that lets it go."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    torch._C._cuda_endAllocateToPool(device.index, pool)
    return partial(torch._C._cuda_releasePool, device.index, pool)


@contextlib.contextmanager
def allocating_to(pool: tuple[int, int], device: torch.device) -> Iterator[None]:
    """It avoids `torch.cuda.MemPool`, which the collector may free in a capture, where that is fatal."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        stop_allocating_to(pool, device)


def stop_allocating_to(pool: tuple[int, int], device: torch.device) -> None:
    """Older versions of torch leave this undone after a capture that failed. Newer ones raise here."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
