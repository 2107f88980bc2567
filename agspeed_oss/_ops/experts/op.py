"""Defines the grouped GEMM, in which each group of rows meets a matrix of its own, and its gradients.

`ends` says where each group ends. Rows behind the last group belong to none.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.lower.library_calls import leave_to_the_library
from agspeed_oss._torch.dynamo.fake_impls import register_fake_impl

from ..registry import define, differentiate, is_narrow_on_a_cpu, replaces

DISORDERED = "the offsets of a grouped GEMM must not be negative or decrease, but offset {} does"


def _groups(ends: Tensor) -> Iterator[slice]:
    for number, (begin, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end < begin:
            raise RuntimeError(DISORDERED.format(number))
        yield slice(begin, end)


def _gemm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    result = _gemm_fake(rows, matrices, ends).zero_()
    for group, matrix in zip(_groups(ends), matrices, strict=True):
        torch.mm(rows[group], matrix, out=result[group])
    return result


def _gemm_fake(rows: Tensor, matrices: Tensor, _ends: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


def _outer_gemm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    result = _outer_gemm_fake(left, right, ends)
    for group, matrix in zip(_groups(ends), result, strict=True):
        torch.mm(left[group].T, right[group], out=matrix)
    return result


def _outer_gemm_fake(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


# `rows[group] @ matrices[number]` for each group, and zeros behind the last.
grouped_gemm = define("grouped_gemm(Tensor rows, Tensor matrices, Tensor ends) -> Tensor", _gemm, _gemm_fake)
# `left[group].T @ right[group]` for each group.
grouped_outer_gemm = define(
    "grouped_outer_gemm(Tensor left, Tensor right, Tensor ends) -> Tensor", _outer_gemm, _outer_gemm_fake
)


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _gemm_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """The matrices' gradient is laid out as they are, so that autograd need not copy it."""
    rows, matrices, ends = ctx.saved_tensors
    if matrices.stride(2) == 1:
        for_matrices = grouped_outer_gemm(rows, grad, ends)
    else:
        for_matrices = grouped_outer_gemm(grad, rows, ends).mT
    return grouped_gemm(grad, matrices.mT, ends), for_matrices, None


def _outer_gemm_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    left, right, ends = ctx.saved_tensors
    return grouped_gemm(right, grad.mT, ends), grouped_gemm(left, grad, ends), None


differentiate(grouped_gemm, _gemm_gradients, _save)
differentiate(grouped_outer_gemm, _outer_gemm_gradients, _save)
leave_to_the_library(grouped_gemm, grouped_outer_gemm, torch.ops.aten._grouped_mm)


def _is_narrow(tensor: Tensor) -> bool:
    return (tensor.is_cpu or tensor.is_cuda) and tensor.dtype is not torch.float64


def _if_covered(
    a: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Tensor | None = None, out_dtype: Any = None
) -> Tensor | None:
    """Computes the forms of torch's op that have groups. For a bad call it returns None, and torch raises."""
    if offs is None or bias is not None or out_dtype not in (None, a.dtype):
        return None
    is_well_formed = (
        a.device == mat2.device == offs.device
        and _is_narrow(a)
        and a.is_floating_point()
        and a.dtype is mat2.dtype
        and (offs.dim(), offs.dtype) == (1, torch.int32)
        and (a.dim(), mat2.dim()) in ((2, 3), (2, 2), (3, 2))
        and a.shape[-1] == mat2.shape[-2]
        and all(x.shape[0] == offs.shape[0] for x in (a, mat2) if x.dim() == 3)
    )
    if not is_well_formed:
        return None
    if mat2.dim() == 3:
        return grouped_gemm(a, mat2, offs)
    if a.dim() == 2:
        return grouped_outer_gemm(a.T, mat2, offs)
    return grouped_gemm(mat2.T, a.mT, offs).T.contiguous()


@replaces(torch._grouped_mm, is_narrow_on_a_cpu)
def grouped_mm(*args: Any, **kwargs: Any) -> Tensor:
    result = _if_covered(*args, **kwargs)
    return torch._grouped_mm(*args, **kwargs) if result is None else result


# Torch traces its op only in 16 bits, although it runs in fp32 too. So transformers gives a tracer its own.
def _traced_on_a_cpu(_node: Any, a: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    return _if_covered(a, *args, **kwargs) if a.is_cpu else None


register_fake_impl(torch._grouped_mm, _traced_on_a_cpu)


@replaces("transformers.grouped_mm_fallback", _is_narrow)
def grouped_mm_fallback(input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    result = _if_covered(input, weight, offs)
    return torch.ops.transformers.grouped_mm_fallback(input, weight, offs) if result is None else result
