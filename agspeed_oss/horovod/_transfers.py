"""Turns each matched operation into a call of torch.distributed.

Data that is only moved travels as bytes, so the back end need not know its type.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ._matching import Header, Match
from ._streams import Streams


class Transfer(NamedTuple):
    work: Any  # a `dist.Work`, which torch's annotations allow to be None
    received: Tensor  # once the work is done


def start(streams: Streams, payload: Tensor, match: Match) -> Transfer:
    return _KINDS[next(iter(match.values())).kind](streams, payload, match)


def neutral_payload(allreduce: Header, device_index: int) -> Tensor:
    """Returns the payload that a rank sends after it has joined."""
    terms = allreduce.terms
    dtype = reduced_as(terms["type"])
    size, device = sum(map(math.prod, terms["shapes"])), torch.device(terms["device"], device_index)
    return torch.full((size,), terms["reduction"].neutral(dtype), dtype=dtype, device=device)


def reduced_as(dtype: torch.dtype) -> torch.dtype:
    """Neither gloo nor NCCL adds 16-bit integers."""
    return torch.int32 if dtype == torch.int16 else dtype


def _allreduce(streams: Streams, flat: Tensor, match: Match) -> Transfer:
    op = next(iter(match.values())).terms["reduction"].torch_op
    return Transfer(dist.all_reduce(flat, op, streams.next_for(flat), async_op=True), flat)


def _broadcast(streams: Streams, tensor: Tensor, match: Match) -> Transfer:
    root = next(iter(match.values())).terms["root"]
    return Transfer(dist.broadcast(as_bytes(tensor), root, streams.first, async_op=True), tensor)


def _allgather(streams: Streams, rows: Tensor, match: Match) -> Transfer:
    """Each detail is a number of rows. Receives a slab from each rank, padded to the longest."""
    longest = max(header.detail for header in match.values())
    slabs = rows.new_empty(len(match), longest, *rows.shape[1:])
    if len(rows) < longest:
        rows = torch.cat([rows, rows.new_zeros(longest - len(rows), *rows.shape[1:])])
    work = dist.all_gather([as_bytes(slab) for slab in slabs], as_bytes(rows), streams.first, async_op=True)
    return Transfer(work, slabs)


def _alltoall(streams: Streams, rows: Tensor, match: Match) -> Transfer:
    """Each detail is the number of rows that its rank has for each rank."""
    splits, place = [header.detail for header in match.values()], streams.first.rank()
    coming, going = [counts[place] for counts in splits], splits[place]
    received = rows.new_empty(sum(coming), *rows.shape[1:])
    row_bytes = math.prod(rows.shape[1:]) * rows.element_size()
    coming, going = ([count * row_bytes for count in counts] for counts in (coming, going))
    into, data = as_bytes(received), as_bytes(rows)
    work = dist.all_to_all_single(into, data, coming, going, streams.first, async_op=True)
    return Transfer(work, received)


def as_bytes(contiguous: Tensor) -> Tensor:
    # Not `view(-1)`: a tensor of one element is contiguous whatever its stride.
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


# gloo's reduce-scatter moves as much as an all-reduce. An all-to-all moves half of that, in uneven parts too.
_KINDS = {
    "allreduce": _allreduce,
    "broadcast": _broadcast,
    "allgather": _allgather,
    "alltoall": _alltoall,
    "reducescatter": _alltoall,
}
