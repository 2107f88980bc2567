"""Implements the collectives that return a handle. A name that ends in `_` writes to its argument."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._coordinator import Request
from ._handles import Arrival, Handle, untraced
from ._matching import Header
from ._process_sets import ProcessSet, global_process_set
from ._reductions import Average, Op, Reduction
from ._transfers import reduced_as

_only = operator.itemgetter(0)


@untraced
def allreduce_async(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    reduction = Reduction.chosen(op, prescale_factor, postscale_factor, average)
    return reduce([tensor], name, reduction, process_set).then(_only)


@untraced
def allreduce_async_(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[Tensor]:
    reduction = Reduction.chosen(op, prescale_factor, postscale_factor, average)
    return reduce([tensor], name, reduction, process_set, in_place=True).then(_only)


@untraced
def grouped_allreduce_async(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    reduction = Reduction.chosen(op, prescale_factor, postscale_factor, average)
    return reduce(tensors, name, reduction, process_set)


@untraced
def grouped_allreduce_async_(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    op: Op | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: ProcessSet = global_process_set,
) -> Handle[list[Tensor]]:
    reduction = Reduction.chosen(op, prescale_factor, postscale_factor, average)
    return reduce(tensors, name, reduction, process_set, in_place=True)


def reduce(
    tensors: Sequence[Tensor],
    name: str | None,
    reduction: Reduction,
    process_set: ProcessSet,
    in_place: bool = False,
) -> Handle[list[Tensor]]:
    """Starts one all-reduce for each dtype and device among the tensors."""
    tensors = list(tensors)
    packs: dict[tuple[torch.dtype, torch.device], list[int]] = {}
    for n, tensor in enumerate(tensors):
        packs.setdefault((tensor.dtype, tensor.device), []).append(n)
    requests = []
    for label, numbers in zip(_labels(name, len(packs)), packs.values(), strict=True):
        parts = [_readable(tensors[n]) for n in numbers]
        flats = [part.view(-1) for part in parts]
        needs_no_copy = in_place and len(flats) == 1 and reduction.prescale == 1
        flat = flats[0] if needs_no_copy else _packed(flats)
        shapes = [tuple(part.shape) for part in parts]
        requests.append(reduction_request(flat, shapes, label, reduction, group_size=len(tensors)))

    def finish(arrivals: list[Arrival]) -> list[Tensor]:
        results = list(tensors)
        for ((dtype, _), numbers), arrival in zip(packs.items(), arrivals, strict=True):
            flat = reduction.after(arrival.tensor, len(process_set.ranks)).to(dtype)
            for n, part in zip(numbers, flat.split([tensors[n].numel() for n in numbers]), strict=True):
                part = part.view(tensors[n].shape)
                results[n] = _overwritten(tensors[n], part) if in_place else part.data
        return results

    return process_set.submit(requests, finish)


def reduction_request(
    flat: Tensor,
    shapes: Sequence[tuple[int, ...]],
    name: str | None,
    reduction: Reduction,
    group_size: int,
    detail: Any = None,
) -> Request:
    """Requests an all-reduce that overwrites `flat`. The caller must then apply `reduction.after`."""
    _check_reducible(flat, reduction)
    terms = _terms(flat, group_size) | {"shapes": shapes, "reduction": reduction}
    payload = reduction.before(flat.to(reduced_as(flat.dtype)))
    return Request(Header("allreduce", name, terms, detail), payload)


@untraced
def sparse_allreduce_async(
    tensor: Tensor, name: str | None, op: Op, process_set: ProcessSet = global_process_set
) -> Callable[[], Tensor]:
    """Returns a function that waits for the result, where the other collectives return a handle."""
    if not (reduction := Reduction.chosen(op, 1, 1)).is_linear:
        raise ValueError("sparse tensors can only be summed or averaged")
    tensor = tensor.detach().coalesce()
    handle = gather([tensor.indices().t(), tensor.values()], name, process_set)

    def finish(gathered: list[tuple[Tensor, list[int]]]) -> Tensor:
        (indices, _), (values, _) = gathered
        values = reduction.after(values, len(process_set.ranks))
        return torch.sparse_coo_tensor(indices.t(), values, tensor.shape, check_invariants=True)

    return handle.then(finish).result


@untraced
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[Tensor]:
    return grouped_allgather_async([tensor], name, process_set).then(_only)


@untraced
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[list[Tensor]]:
    return gather(tensors, name, process_set).then(lambda gathered: [rows for rows, _ in gathered])


def gather(
    tensors: Sequence[Tensor], name: str | None, process_set: ProcessSet
) -> Handle[list[tuple[Tensor, list[int]]]]:
    """Gathers all ranks' rows of each tensor, and how many came from each. A scalar counts as a row."""
    requests = []
    for label, tensor in zip(_labels(name, len(tensors)), tensors, strict=True):
        rows = torch.atleast_1d(_readable(tensor))
        terms = _terms(rows, len(tensors)) | {"rows of shape": tuple(rows.shape[1:])}
        requests.append(Request(Header("allgather", label, terms, len(rows)), rows))

    def unpadded(slabs: Tensor, counts: list[int]) -> tuple[Tensor, list[int]]:
        if min(counts) == max(counts):
            return slabs.flatten(0, 1).data, counts
        return torch.cat([slab[:count] for slab, count in zip(slabs, counts, strict=True)]), counts

    return process_set.submit(requests, lambda arrivals: [unpadded(*arrival) for arrival in arrivals])


@untraced
def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[Tensor]:
    return broadcast_async_(tensor.detach().clone(), root_rank, name, process_set)


@untraced
def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: ProcessSet = global_process_set
) -> Handle[Tensor]:
    """`root_rank` is a rank of the whole job, in any process set."""
    process_set.own_coordinator()
    if (root := operator.index(root_rank)) not in process_set.ranks:
        raise ValueError(f"the root, rank {root}, is not in {process_set}")
    terms = _terms(tensor, 1) | {"shape": tuple(tensor.shape), "root": root}
    request = Request(Header("broadcast", name, terms), _readable(tensor))
    return process_set.submit([request], lambda arrivals: _overwritten(tensor, arrivals[0].tensor))


@untraced
def alltoall_async(
    tensor: Tensor,
    splits: Tensor | Sequence[int] | None = None,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Handle[tuple[Tensor, Tensor]]:
    """Sends `splits[n]` rows to the set's rank n. Gives the rows that came, and how many came from each."""
    place, rows = process_set.place(), _rows(tensor, "alltoall")
    counts = _row_counts(splits, len(rows), len(process_set.ranks))
    terms = _terms(rows, 1) | {"rows of shape": tuple(rows.shape[1:])}
    device = splits.device if isinstance(splits, Tensor) else "cpu"

    def finish(arrivals: list[Arrival]) -> tuple[Tensor, Tensor]:
        received, all_counts = arrivals[0]
        return received, torch.tensor([sent[place] for sent in all_counts], dtype=torch.int32, device=device)

    return process_set.submit([Request(Header("alltoall", name, terms, counts), rows[: sum(counts)])], finish)


def _row_counts(splits: Tensor | Sequence[int] | None, rows: int, ranks: int) -> list[int]:
    if splits is None:
        if rows % ranks:
            raise ValueError(f"{rows} rows do not divide among {ranks} ranks: pass `splits`")
        return [rows // ranks] * ranks
    counts = torch.as_tensor(splits).tolist()
    are_counts = isinstance(counts, list) and all(type(n) is int and n >= 0 for n in counts)
    if not are_counts or len(counts) != ranks:
        raise ValueError(f"`splits` must be {ranks} whole numbers, one for each rank, not {counts}")
    if sum(counts) > rows:
        raise ValueError(f"`splits` asks for {sum(counts)} rows, of a tensor that has {rows}")
    return counts


@untraced
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[Tensor]:
    handle = grouped_reducescatter_async([tensor], name, op, process_set, prescale_factor, postscale_factor)
    return handle.then(_only)


@untraced
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: Op = Average,
    process_set: ProcessSet = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[list[Tensor]]:
    return scatter(tensors, name, Reduction.chosen(op, prescale_factor, postscale_factor), process_set)


def scatter(
    tensors: Sequence[Tensor], name: str | None, reduction: Reduction, process_set: ProcessSet
) -> Handle[list[Tensor]]:
    """Starts a reduce-scatter. Where the rows do not divide, the first ranks get one more."""
    place, ranks = process_set.place(), len(process_set.ranks)
    requests = []
    for label, tensor in zip(_labels(name, len(tensors)), tensors, strict=True):
        rows = _rows(tensor, "reducescatter")
        _check_reducible(rows, reduction)
        counts = [len(rows) // ranks + (n < len(rows) % ranks) for n in range(ranks)]
        terms = _terms(rows, len(tensors)) | {"shape": tuple(rows.shape), "reduction": reduction}
        payload = rows if reduction.prescale == 1 else reduction.before(_packed([rows]))
        requests.append(Request(Header("reducescatter", label, terms, counts), payload))

    def reduced(rows: Tensor, counts: list[list[int]]) -> Tensor:
        return reduction.after(reduction.over_rows(rows.unflatten(0, (ranks, counts[0][place]))), ranks)

    return process_set.submit(requests, lambda arrivals: [reduced(*arrival) for arrival in arrivals])


def _labels(name: str | None, count: int) -> list[str | None]:
    """Names a group's members. The first has the plain name, so that groups of unequal size meet and fail."""
    return [name if name is None or n == 0 else f"{name}[{n}]" for n in range(count)]


def _terms(tensor: Tensor, group_size: int) -> dict[str, Any]:
    return {"group size": group_size, "type": tensor.dtype, "device": tensor.device.type}


def _check_reducible(tensor: Tensor, reduction: Reduction) -> None:
    if tensor.dtype == torch.bool or (tensor.is_complex() and not reduction.is_linear):
        raise ValueError(f"{reduction.op.name} is not defined for tensors of {tensor.dtype}")


def _rows(tensor: Tensor, kind: str) -> Tensor:
    if tensor.dim() == 0:
        raise ValueError(f"{kind} splits the first dimension, which a scalar does not have")
    return _readable(tensor)


@torch.inference_mode(False)  # the coordinator's thread could not write to an inference tensor
def _readable(tensor: Tensor) -> Tensor:
    """Returns the values contiguous and detached, in the tensor's own memory where that is possible."""
    if tensor.layout != torch.strided:
        raise ValueError("this takes a dense tensor; sparse_allreduce_async takes a sparse one")
    data = tensor.data.resolve_conj().resolve_neg()
    return data.clone(memory_format=torch.contiguous_format) if data.is_inference() else data.contiguous()


@torch.inference_mode(False)
def _packed(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts)


def _overwritten(tensor: Tensor, values: Tensor) -> Tensor:
    if values.data_ptr() != tensor.data_ptr():
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(values)
    return tensor
