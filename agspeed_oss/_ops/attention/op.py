"""Our attention op for CPUs serves where ATen saves every score: dropout, a learned bias, or two widths.

Our backward computes the weights again, so it saves nothing but its inputs, dropout's mask among them.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from agspeed_oss._compiler.lower.library_calls import leave_to_the_library

from ..dropout import bernoulli_mask
from ..registry import define, differentiate, is_narrow_on_a_cpu, replace_within, replaces


def _heads_together(like: Tensor, width: int) -> Tensor:
    batches, heads, positions, _ = like.shape
    return like.new_empty((batches, positions, heads, width)).transpose(1, 2)


def _scale(query: Tensor, given: float | None) -> float:
    return query.shape[3] ** -0.5 if given is None else given


def _weights(
    query: Tensor,
    key: Tensor,
    mask: Tensor | None,
    kept: Tensor | None,
    probability: float,
    causal: bool,
    scale: float | None,
) -> tuple[Tensor, Tensor | float]:
    """Attention's weights, and what dropout multiplies them by."""
    scores = query @ key.mT * _scale(query, scale)
    if mask is not None:
        scores += mask
    if causal:
        scores.masked_fill_(scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    factors = 1.0 if kept is None else kept / (1 - probability)
    return torch.ops.aten._safe_softmax(scores, -1), factors


def _for_each_head(query: Tensor, *tensors: Tensor) -> list[Tensor]:
    return [t.float().repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (query, *tensors)]


def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> Tensor:
    q, k, v = _for_each_head(query, key, value)
    weights, factors = _weights(q, k, *rest)
    return _heads_together(query, value.shape[3]).copy_((weights * factors) @ v)


def _attention_backward(grad: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    query, key, value, *rest, for_mask = arguments
    q, k, v, g = _for_each_head(query, key, value, grad)
    weights, factors = _weights(q, k, *rest)
    for_scores = torch._softmax_backward_data(g @ v.mT * factors, weights, -1, torch.float32)
    for_products = for_scores * _scale(q, rest[-1])
    found = for_products @ k, for_products.mT @ q, (weights * factors).mT @ g
    gradients = (
        _heads_together(like, like.shape[3]).copy_(each.unflatten(1, (like.shape[1], -1)).sum(2))
        for like, each in zip((query, key, value), found, strict=True)
    )
    return *gradients, for_scores.to(query.dtype) if for_mask else None


def _fake_gradients(_grad: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    query, key, value, *_, for_mask = arguments
    for_scores = query.new_empty((*query.shape[:3], key.shape[2])) if for_mask else None
    return *(_heads_together(like, like.shape[3]) for like in (query, key, value)), for_scores


_ATTENTION = (
    "Tensor query, Tensor key, Tensor value, Tensor? mask, "
    "Tensor? kept, float probability, bool causal, float? scale"
)
attention = define(
    f"attention({_ATTENTION}) -> Tensor",
    _attention,
    lambda query, _key, value, *_: _heads_together(query, value.shape[3]),
)
# The last result is the gradient of the scores, of which the mask's is a sum.
attention_backward = define(
    f"attention_backward(Tensor grad, {_ATTENTION}, bool for_mask) -> (Tensor, Tensor, Tensor, Tensor?)",
    _attention_backward,
    _fake_gradients,
)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    *found, for_scores = attention_backward(grad, *saved, *ctx.settings, ctx.needs_input_grad[3])
    return *found, None if for_scores is None else for_scores.sum_to_size(saved[3].shape), *[None] * 4


differentiate(attention, _gradients, _save_inputs)
leave_to_the_library(attention, attention_backward)


@replaces(F.scaled_dot_product_attention, where=is_narrow_on_a_cpu)
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    autocast = torch.is_autocast_enabled("cpu")  # which knows nothing of our op
    dtype = torch.get_autocast_dtype("cpu") if autocast else query.dtype
    is_learned = attn_mask is not None and attn_mask.requires_grad
    is_covered = (
        isinstance(dropout_p, int | float)
        and 0 <= dropout_p < 1
        and (dropout_p > 0 or is_learned or query.shape[-1] != value.shape[-1])  # else it is flash attention
        and isinstance(scale, int | float | None)
        and all(tensor.dim() == 4 and tensor.numel() for tensor in (query, key, value))
        and (query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3])
        and query.shape[1] % key.shape[1] == 0
        # Without autocast, a mask keeps its fp32 precision beside 16-bit queries.
        and (attn_mask is None or autocast or attn_mask.dtype in (torch.bool, dtype))
    )
    if not is_covered:
        return F.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    if attn_mask is not None and attn_mask.dtype is torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=dtype).masked_fill(~attn_mask, -math.inf)
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    mask = None if attn_mask is None else attn_mask.to(dtype)
    kept, scores = None, (*query.shape[:3], key.shape[2])
    if dropout_p:  # ATen drops from contiguous weights in fp32
        kept = bernoulli_mask(scores, [0, 1, 2, 3], 1 - dropout_p, torch.float32, device=query.device)
    return attention(query, key, value, mask, kept, float(dropout_p), bool(is_causal), scale).contiguous()


replace_within([F.multi_head_attention_forward], F.scaled_dot_product_attention)
