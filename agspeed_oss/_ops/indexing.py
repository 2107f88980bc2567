"""Embeddings, gathers and scatters. They are library calls."""

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Call
from agspeed_oss._compiler.lower.library_calls import leave_to_the_library
from agspeed_oss._compiler.routine import Offers, by_torch, filling, offers
from agspeed_oss._support.cache import Cache
from agspeed_oss._targets.cpu.routines import is_worth_tuning

aten = torch.ops.aten

leave_to_the_library(aten.embedding, aten.embedding_dense_backward, aten.index, aten.index_put)
leave_to_the_library(aten.index_select, aten.index_add, aten.gather, aten.scatter_add)


@offers(aten.embedding_dense_backward.default, on="cpu")
def _embedding_backward_routines(call: Call, _cache: Cache) -> Offers:
    if not is_worth_tuning(call) or call.args[4]:
        return {}
    return {"aten": by_torch(call), "pooled": filling(call, _embedding_backward)}


def _embedding_backward(
    grad: Tensor, indices: Tensor, _rows: int, padding: int, _by_frequency: bool, out: Tensor
) -> None:
    """Most of the table is zeros, and in fresh memory most of the time goes to faulting those in."""
    out.zero_().index_add_(0, indices.reshape(-1), grad.reshape(-1, grad.shape[-1]))
    if padding >= 0:
        out[padding] = 0
