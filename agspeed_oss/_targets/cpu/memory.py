"""Allocates CPU tensors from our pool, and estimates what fresh pages cost."""

import math
import mmap
import time
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

POOLED_FROM_BYTES = 1 << 16  # malloc reuses smaller blocks by itself, and is quicker to call

FRESH_SHARE = 0.5  # of the memory that ResNet-50's convolutions took from malloc, about this much was fresh


def empty(sizes: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    """Allocates a tensor, by default a contiguous one."""
    strides = strides or [math.prod(sizes[dim + 1 :]) for dim in range(len(sizes))]
    if math.prod(sizes) * dtype.itemsize >= POOLED_FROM_BYTES:
        return torch.ops.agspeed.pooled_empty.default(sizes, strides, dtype)
    return torch.empty_strided(sizes, strides, dtype=dtype, device="cpu")


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype is dtype:
        return tensor
    return empty(tensor.shape, dtype, torch.empty_like(tensor, device="meta").stride()).copy_(tensor)


def unbacked_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """Pages that are never written take no memory."""
    return torch.frombuffer(mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)


def page_fault_seconds(results: Sequence[Tensor | None]) -> float:
    """What those of the tensors that came from malloc are likely to cost in a step.

    Timed alone, a routine gets back the block that it has just freed. In a step its result outlives many
    others, and malloc often has to fetch fresh pages for it.
    """
    large = (tensor for tensor in results if tensor is not None and tensor.nbytes >= POOLED_FROM_BYTES)
    unpooled_bytes = sum(tensor.nbytes for tensor in large if not torch.ops.agspeed.pool_owns(tensor))
    return FRESH_SHARE * unpooled_bytes * _seconds_per_fresh_byte() / torch.get_num_threads()


@cache
def _seconds_per_fresh_byte(pages: int = 256) -> float:
    def measure() -> float:
        start = time.perf_counter()
        with mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE) as block:
            block[:: mmap.PAGESIZE] = bytes(pages)
        return (time.perf_counter() - start) / (pages * mmap.PAGESIZE)

    return min(measure() for _ in range(3))


def release_spare_memory() -> None:
    """Gives back the pool's idle blocks. The pool has malloc do the same whenever it grows."""
    if trim := getattr(torch.ops.agspeed, "pool_trim", None):  # there is no pool before the first graph
        trim()
