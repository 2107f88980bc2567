"""Attention, forward and backward. Tensors are [batch, head, position, feature]."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _ops
from .._memory import empty
from .native import Library, integers

_Heads = ctypes.c_int64 * 3
FEWEST_TASK_QUERIES = 96  # each task packs the keys and values anew


class Attention(ctypes.Structure):
    """See attention.cpp."""

    _fields_ = (
        *((name, _Heads) for name in ("query", "key", "value", "mask", "out")),
        ("extra", _Heads * 3),
        *integers("batches", "heads", "key_heads", "queries", "keys", "width", "value_width"),
        *integers("unmasked", "causal", "drop_threshold", "task_queries", "workers"),
        *((name, ctypes.c_double) for name in ("scale", "kept_scale")),
    )


def _run(
    library: Library,
    function: str,
    inputs: Sequence[Tensor],
    mask: Tensor | None,
    seed: Tensor | None,
    others: Sequence[Tensor | None],
    probability: float,
    causal: bool,
    scale: float | None,
) -> None:
    query, key, value = map(_in_rows, inputs)
    (batches, heads, queries, width), keys = query.shape, key.shape[2]
    if mask is not None:
        mask = _in_rows(mask.to(query.dtype).expand(*mask.shape[:-1], keys)).expand(
            batches, heads, queries, keys
        )
    workers = torch.get_num_threads()
    task_queries = max(-(-queries // -(-4 * workers // (batches * heads))), FEWEST_TASK_QUERIES)
    strides = [(0, 0, 0) if t is None else t.stride()[:3] for t in (query, key, value, mask, *others)]
    problem = Attention(
        *strides[:5],
        tuple(strides[5:]),
        *(batches, heads, key.shape[1], queries, keys, width, value.shape[3]),
        *(keys, causal, _ops.drop_threshold(probability), task_queries, workers),
        *(width**-0.5 if scale is None else scale, 1 / (1 - probability)),
    )
    library.call(function, problem, query, key, value, mask, seed, *others)


def _in_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def _new(sizes: Sequence[int], dtype: torch.dtype) -> Tensor:
    """With each position's heads together, as the projections around attention have them."""
    batches, heads, positions, *features = sizes
    return empty((batches, positions, heads, *features), dtype).transpose(1, 2)


def attention(
    library: Library,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    probability: float,
    causal: bool,
    scale: float | None,
    logarithms: Tensor | None = None,
) -> Tensor:
    out = _new((*query.shape[:3], value.shape[3]), query.dtype)
    _run(library, "attention", (query, key, value), mask, seed, (out, logarithms), probability, causal, scale)
    return out


def attention_backward(
    library: Library,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    probability: float,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    gradients = [_new(tensor.shape, tensor.dtype) for tensor in (query, key, value)]
    others = (_in_rows(grad), *gradients)
    _run(library, "attention_backward", (query, key, value), mask, seed, others, probability, causal, scale)
    return gradients


# The same two, in the place of ATen's flash attention for CPUs, which has no dropout.


def flash_attention(
    library: Library,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    logarithms = _new(query.shape[:3], torch.float32)  # ATen's backward needs them, and may be the one chosen
    return attention(
        library, query, key, value, attn_mask, None, dropout_p, is_causal, scale, logarithms
    ), logarithms


def flash_attention_backward(
    library: Library,
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _out: Tensor,
    _logarithms: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> list[Tensor]:
    return attention_backward(library, grad, query, key, value, attn_mask, None, dropout_p, is_causal, scale)
