"""Guards a graph against inputs that share memory, where it writes to one of them.

A trace holds only for the offsets at which they overlapped, or for their not overlapping. Dynamo guards
neither.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch

Function = Callable[..., Any]


def guarded(
    first: Function, inputs: Sequence[Any], written: list[bool], another: Callable[[int], Function]
) -> Function:
    """Calls `first` for inputs that overlap as these do. `another` gets the count of traces, to add one."""
    tensors = [n for n, value in enumerate(inputs) if _torch.is_plain_tensor(value)]
    # Tracing replaces inputs that overlap by their base, and then cannot say which of them it writes to.
    writes = set(tensors) if len(written) != len(inputs) else {n for n in tensors if written[n]}
    if not writes:
        return first
    traces = {_overlaps(inputs, tensors, writes): first}

    def call(*inputs: Any) -> Any:
        if _torch.fake_mode_is_active():
            return first(*inputs)
        key = _overlaps(inputs, tensors, writes)
        if key not in traces:
            traces[key] = another(len(traces))
        return traces[key](*inputs)

    return call


def _overlaps(inputs: Sequence[Any], tensors: list[int], writes: set[int]) -> Hashable:
    storages = [inputs[n].untyped_storage() for n in tensors]
    if len(set(storages)) == len(storages):
        return ()
    sharers = defaultdict[torch.UntypedStorage, list[int]](list)
    for n, storage in zip(tensors, storages, strict=True):
        sharers[storage].append(n)
    groups = [
        group
        for group in sharers.values()
        if any(_meet(inputs[a], inputs[b]) for a in writes.intersection(group) for b in group if a != b)
    ]
    if not groups:
        return ()
    sizes = tuple(getattr(value, "shape", value) for value in inputs)  # a later trace has no symbols
    return sizes, *(tuple((n, *_placement(inputs[n])) for n in group) for group in groups)


def _placement(tensor: Tensor) -> tuple[Hashable, ...]:
    base = _torch.base_of(tensor)
    return tensor.storage_offset(), tensor.stride(), base.shape, base.stride(), base.storage_offset()


def _meet(first: Tensor, second: Tensor) -> bool:
    (start, end), (other_start, other_end) = _span(first), _span(second)
    return start < other_end and other_start < end


def _span(tensor: Tensor) -> tuple[Any, Any]:
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.storage_offset() * tensor.itemsize, (tensor.storage_offset() + reach + 1) * tensor.itemsize
