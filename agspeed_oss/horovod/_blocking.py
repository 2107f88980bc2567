"""Implements the collectives that wait for their result. Those that return new tensors are differentiable.

Each gradient is scaled as Horovod scales it, since learning rates were tuned for that.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from . import _collectives
from ._compression import Compression, Compressor
from ._coordinator import Request
from ._handles import untraced
from ._matching import JOIN, Header
from ._process_sets import ProcessSet, global_process_set
from ._reductions import Average, Op, Reduction, Sum

Derivative = Callable[[Sequence[Tensor]], Sequence[Tensor]]


@untraced
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    how = average, name, compression, op, prescale_factor, postscale_factor, process_set
    return grouped_allreduce([tensor], *how)[0]


@untraced
def allreduce_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Tensor:
    return grouped_allreduce_([tensor], average, name, op, prescale_factor, postscale_factor, process_set)[0]


@untraced
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    reduction = Reduction.chosen(op, prescale_factor, postscale_factor, average)
    return _compressed(tensors, compression, lambda small: _reduce(small, name, reduction, process_set))


@untraced
def grouped_allreduce_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> list[Tensor]:
    how = average, name, op, prescale_factor, postscale_factor, process_set
    return _collectives.grouped_allreduce_async_(tensors, *how).result()


def _reduce(
    tensors: Sequence[Tensor], name: str | None, reduction: Reduction, process_set: ProcessSet
) -> list[Tensor]:
    def derivative(gradients: Sequence[Tensor]) -> list[Tensor]:
        _require_linear(reduction)
        return _reduce(gradients, _in_backward(name), reduction, process_set)

    return _linked(tensors, _collectives.reduce(tensors, name, reduction, process_set).result(), derivative)


@untraced
def allgather(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    return grouped_allgather([tensor], name, process_set)[0]


@untraced
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Tensor]:
    gathered, place = _collectives.gather(tensors, name, process_set).result(), process_set.place()
    layouts = [(counts, tensor.shape) for (_, counts), tensor in zip(gathered, tensors, strict=True)]

    def derivative(gradients: Sequence[Tensor]) -> list[Tensor]:
        means = _reduce(gradients, _in_backward(name), Reduction(Average), process_set)
        return [x.split(counts)[place].view(shape) for x, (counts, shape) in zip(means, layouts, strict=True)]

    return _linked(tensors, [rows for rows, _ in gathered], derivative)


@untraced
def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    def derivative(gradients: Sequence[Tensor]) -> list[Tensor]:
        (mean,) = _reduce(gradients, _in_backward(name), Reduction(Average), process_set)
        return [mean * (dist.get_rank() == root_rank)]

    received = _collectives.broadcast_async(tensor, root_rank, name, process_set).result()
    return _linked([tensor], [received], derivative)[0]


@untraced
def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Tensor:
    return _collectives.broadcast_async_(tensor, root_rank, name, process_set).result()


@untraced
def alltoall(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Tensor | tuple[Tensor, Tensor]:
    """With `splits`, it also returns how many rows came from each rank."""
    received, received_splits = _collectives.alltoall_async(tensor, splits, name, process_set).result()
    counts, rows = received_splits.tolist(), len(tensor)

    def derivative(gradients: Sequence[Tensor]) -> list[Tensor]:
        sent, _ = alltoall(gradients[0], counts, _in_backward(name), process_set)
        unsent = rows - len(sent)
        return [torch.cat([sent, sent.new_zeros(unsent, *sent.shape[1:])]) if unsent > 0 else sent]

    (received,) = _linked([tensor], [received], derivative)
    return received if splits is None else (received, received_splits)


@untraced
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    how = name, compression, op, process_set, prescale_factor, postscale_factor
    return grouped_reducescatter([tensor], *how)[0]


@untraced
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor = Compression.none,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    reduction = Reduction.chosen(op, prescale_factor, postscale_factor)

    def derivative(gradients: Sequence[Tensor]) -> list[Tensor]:
        _require_linear(reduction)
        scale = prescale_factor * postscale_factor * (len(process_set.ranks) if reduction.op is Sum else 1)
        return grouped_allgather([each * scale for each in gradients], _in_backward(name), process_set)

    def scattered(small: Sequence[Tensor]) -> list[Tensor]:
        return _linked(small, _collectives.scatter(small, name, reduction, process_set).result(), derivative)

    return _compressed(tensors, compression, scattered)


@untraced
def barrier(process_set: ProcessSet = global_process_set) -> None:
    agree("barrier", {}, process_set)


@untraced
def join(device: int = -1) -> int:
    """Keeps the others' all-reduces going until every rank has joined. Returns the last to do so."""
    coordinator = global_process_set.own_coordinator()
    if device < 0:
        device = torch.accelerator.current_device_index() if torch.accelerator.is_available() else 0
    coordinator.join_device = device
    global_process_set.submit([Request(Header(JOIN, None, {}, time.time()))], list).result()
    return coordinator.last_to_join


def agree(kind: str, terms: dict[str, Any], process_set: ProcessSet) -> None:
    """Waits until every rank has made this call, and raises on all if their terms differ."""
    process_set.submit([Request(Header(kind, None, terms))], list).result()


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: list[Tensor], derivative: Derivative, *_: Tensor) -> tuple[Tensor, ...]:
        ctx.derivative = derivative
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.derivative(gradients)


def _linked(inputs: Sequence[Tensor], results: list[Tensor], derivative: Derivative) -> list[Tensor]:
    """Tells autograd that the results came from the inputs."""
    return list(_Link.apply(results, derivative, *inputs)) if results else []


def _compressed(
    tensors: Sequence[Tensor], compression: Compressor, collective: Callable[[list[Tensor]], list[Tensor]]
) -> list[Tensor]:
    pairs = [compression.compress(tensor) for tensor in tensors]
    results = zip(collective([small for small, _ in pairs]), pairs, strict=True)
    return [compression.decompress(result, context) for result, (_, context) in results]


def _in_backward(name: str | None) -> str | None:
    return name and f"gradient of {name}"


def _require_linear(reduction: Reduction) -> None:
    if not reduction.is_linear:
        raise NotImplementedError(f"{reduction.op.name} has no gradient; only Sum and Average have")
