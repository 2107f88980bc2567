"""Computes with the sizes and strides of tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..ir.dtypes import DType
from ..ir.program import View
from ..ir.sizes import Size, exact_quotient, hint, provably_at_most

DTYPES = {
    torch.bool: DType.BOOL,
    torch.uint8: DType.U8,
    torch.int8: DType.I8,
    torch.int16: DType.I16,
    torch.int32: DType.I32,
    torch.int64: DType.I64,
    torch.float16: DType.F16,
    torch.bfloat16: DType.BF16,
    torch.float32: DType.F32,
    torch.float64: DType.F64,
}

TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}

Sizes = tuple[Size, ...]


@dataclass(frozen=True)
class Traced:
    """A tensor as eager would lay it out."""

    dtype: DType
    device: torch.device
    sizes: Sizes
    strides: Sizes
    offset: Size


def memory_order(sizes: Sizes, strides: Sizes) -> list[int]:
    """Returns the dimensions from outermost to innermost. Those that take no space go first."""
    return sorted(range(len(sizes)), key=lambda d: (sizes[d] != 1 and strides[d] != 0, -hint(strides[d])))


def dense_strides(sizes: Sizes, order: Sequence[int] | None = None) -> Sizes:
    strides: list[Size] = [0] * len(sizes)
    step: Size = 1
    for dim in reversed(range(len(sizes)) if order is None else order):
        strides[dim], step = step, step * sizes[dim]
    return tuple(strides)


def channels_last(sizes: Sizes) -> Sizes:
    return dense_strides(sizes, [0, *range(2, len(sizes)), 1])


def has_strides(view: View | Traced, strides: Sizes) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(view.sizes, view.strides, strides, strict=True))


def may_overlap(first: View, second: View) -> bool:
    """Whether two views of one buffer may share an element."""

    def ends_before(view: View, other: View) -> bool:
        return provably_at_most(view.offset + view.span, other.offset)

    return not (ends_before(first, second) or ends_before(second, first))


def overlaps_itself(sizes: Sizes, strides: Sizes) -> bool:
    """Whether two positions may be one element, as in the windows of `unfold`."""
    reach = 0
    for stride, size in sorted(zip(map(hint, strides), map(hint, sizes), strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def reshaped(view: View, sizes: Sizes) -> View | None:
    """Returns the same elements in another shape, or None if strides cannot express that."""
    runs: list[tuple[Size, Size]] = []  # the length and stride of each stretch that is evenly spaced
    for size, stride in zip(view.sizes, view.strides, strict=True):
        if size != 1:
            merges = runs and runs[-1][1] == size * stride
            runs.append((runs.pop()[0] * size if merges else size, stride))
    strides: list[Size] = []
    step: Size = 1
    for size in reversed(sizes):
        if size != 1:
            left = exact_quotient(runs[-1][0], size) if runs else None
            if left is None:
                return None
            step = runs.pop()[1]
            if left != 1:
                runs.append((left, step * size))
        strides.append(step)
        step = step * size
    return None if runs else replace(view, sizes=sizes, strides=tuple(reversed(strides)))
