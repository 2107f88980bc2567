"""Wraps the private calls that it takes to capture, replay and time a CUDA graph."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor


def users_of(storage: torch.UntypedStorage) -> int:
    """Counts the tensors that lie in the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def copy_together(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copies in one launch, if all tensors are dense and of one type."""
    torch._foreach_copy_(list(destinations), list(sources))


def keep_gpu_busy(cycles: int) -> None:
    torch.cuda._sleep(cycles)


def drop_blas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stop_allocating_to(pool: tuple[int, int], device: torch.device) -> None:
    """Older versions of torch leave this undone after a capture that failed. Newer ones raise here."""
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        torch._C._cuda_releasePool(device.index, pool)
