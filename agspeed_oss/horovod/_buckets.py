"""Packs gradients into buckets, each of which travels in one all-reduce."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._collectives import reduction_request, sparse_allreduce_async
from ._compression import Compressor
from ._handles import Arrival, Handle
from ._process_sets import ProcessSet
from ._reductions import Reduction
from ._transfers import as_bytes

MOST_BYTES = 25 << 20
_FIRST_BYTES, _GROWTH = 1 << 20, 4

_ABSENT, _DENSE, _SPARSE = range(3)  # what a rank tells the others about each gradient

_namesakes = Counter[tuple[Any, ...]]()


@dataclass(frozen=True)
class ReduceConfig:
    """Says among which ranks, and how, an optimizer's gradients are reduced."""

    process_set: ProcessSet
    reduction: Reduction
    compression: Compressor
    sparse_as_dense: bool


def split(parameters: list[Tensor], most_bytes: int, groups: Mapping[Tensor, int]) -> Iterator[list[Tensor]]:
    """Yields the buckets. The first layers' are small, since no backward work is left to overlap them."""
    alike: dict[tuple[int | None, torch.dtype, torch.device], list[Tensor]] = {}
    for parameter in parameters:
        alike.setdefault((groups.get(parameter), parameter.dtype, parameter.device), []).append(parameter)
    for (group, _, _), members in alike.items():
        bucket: list[Tensor] = []
        filled, room = 0, min(_FIRST_BYTES, most_bytes)
        for parameter in members:
            if group is None and bucket and filled + parameter.nbytes > room:
                yield bucket
                bucket, filled, room = [], 0, min(room * _GROWTH, most_bytes)
            bucket.append(parameter)
            filled += parameter.nbytes
        yield bucket


class Bucket:
    """Buckets are matched by name, so each rank sends one when its own backward has filled it."""

    def __init__(self, parameters: Mapping[Tensor, str], config: ReduceConfig) -> None:
        self.parameters, self._config = parameters, config
        self._name = _name_for(parameters, config.process_set)
        self._flat = torch.empty(0)
        self._views: list[Tensor] = []
        self._shapes: list[tuple[int, ...]] = []
        self._empty_sparse: dict[Tensor, Tensor] = {}  # sent where a parameter's sparse gradient is absent
        self._as_sent: list[_Snapshot] = []
        self._dense: tuple[Handle[Arrival], dict[Tensor, Any]] | None = None
        self._sparse: dict[Tensor, Callable[[], Tensor]] = {}

    @property
    def is_sent(self) -> bool:
        return bool(self._as_sent)

    @torch.no_grad()
    def send(self) -> None:
        config = self._config
        parts, contexts, kinds = [], {}, []
        for parameter, name in self.parameters.items():
            gradient = parameter.grad
            kind = _ABSENT if gradient is None else _SPARSE if gradient.is_sparse else _DENSE
            is_sparse = kind == _SPARSE or (kind == _ABSENT and parameter in self._empty_sparse)
            if is_sparse and not config.sparse_as_dense:
                self._send_sparse(parameter, f"{self._name}: {name}")
                continue
            dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            part, contexts[parameter] = config.compression.compress(dense)
            parts.append(part)
            kinds.append(kind)
        if parts:
            self._pack(parts)
            request = reduction_request(
                self._flat, self._shapes, self._name, config.reduction, len(parts), bytes(kinds)
            )
            self._dense = config.process_set.submit([request], lambda arrivals: arrivals[0]), contexts
        self._as_sent = [_Snapshot.of(parameter) for parameter in self.parameters]

    def changed_since_sent(self) -> str | None:
        """Names a parameter whose gradient changed after it was sent. It waits for the device only once."""
        names, differences = [*self.parameters.values()], []
        for (parameter, name), snapshot in zip(self.parameters.items(), self._as_sent, strict=True):
            grad = parameter.grad
            if grad is not snapshot.gradient or (grad is not None and grad._version != snapshot.version):
                return name
            differences.append(snapshot.checksum != _checksum(parameter))
        changed = torch.stack(differences).tolist()
        return names[changed.index(True)] if any(changed) else None

    def discard(self) -> None:
        """Waits for what was sent, since the next transfer has the same name and the same memory."""
        dense, sparse = self._dense, self._sparse
        self._dense, self._sparse, self._as_sent = None, {}, []
        for result in [*sparse.values(), *([dense[0].result] if dense else [])]:
            result()

    @torch.no_grad()
    def receive(self) -> None:
        dense, sparse = self._dense, self._sparse
        self._dense, self._sparse, self._as_sent = None, {}, []
        for parameter, result in sparse.items():
            total = result()
            parameter.grad = total if parameter.grad is not None or total._nnz() else None
        if dense is None:
            return
        config, (handle, contexts) = self._config, dense
        flat, kinds = handle.result()
        self._flat.copy_(config.reduction.after(flat, len(config.process_set.ranks)))
        for n, (parameter, context) in enumerate(contexts.items()):
            total = config.compression.decompress(self._views[n], context)
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(total)
            elif (kind := max(of_rank[n] for of_rank in kinds)) == _SPARSE:
                parameter.grad = total.to_sparse(1)
            elif kind == _DENSE:
                parameter.grad = torch.empty_like(parameter).copy_(total)

    def _send_sparse(self, parameter: Tensor, name: str) -> None:
        gradient = self._empty_sparse[parameter] if parameter.grad is None else parameter.grad
        self._empty_sparse[parameter] = torch.zeros_like(gradient)
        op, process_set = self._config.reduction.op, self._config.process_set
        self._sparse[parameter] = sparse_allreduce_async(gradient, name, op, process_set)

    def _pack(self, parts: list[Tensor]) -> None:
        """Copies the parts into memory that is kept, since new memory would page-fault in every step."""
        shapes, first = [tuple(part.shape) for part in parts], parts[0]
        if (shapes, first.dtype, first.device) != (self._shapes, self._flat.dtype, self._flat.device):
            sizes = [part.numel() for part in parts]
            self._shapes, self._flat = shapes, first.new_empty(sum(sizes))
            self._views = [x.view(shape) for x, shape in zip(self._flat.split(sizes), shapes, strict=True)]
        for view, part in zip(self._views, parts, strict=True):
            view.copy_(part)


class _Snapshot(NamedTuple):
    """Notices a change to a gradient. `unscale_` and writes through `.data` show only in the checksum."""

    gradient: Tensor | None
    version: int
    checksum: Tensor

    @classmethod
    def of(cls, parameter: Tensor) -> _Snapshot:
        gradient = parameter.grad
        return cls(gradient, 0 if gradient is None else gradient._version, _checksum(parameter))


def _checksum(parameter: Tensor) -> Tensor:
    """Adds up the gradient's bits as integers, which holds for NaNs and in whatever order they are added."""
    if (gradient := parameter.grad) is None:
        return parameter.new_zeros((), dtype=torch.int64)
    values = gradient._values() if gradient.is_sparse else gradient
    order = sorted(range(values.dim()), key=values.stride, reverse=True)  # channels-last needs no copy
    data = as_bytes(values.detach().resolve_conj().permute(order).contiguous())
    # A sum of 64-bit words needs no cast, which would take longer than the sum.
    is_aligned = not (len(data) % 8 or data.storage_offset() % 8)
    return data.view(torch.int64 if is_aligned else torch.int16).sum()


def _name_for(parameters: Mapping[Tensor, str], process_set: ProcessSet) -> str:
    """Names a bucket by its parameters in order, and by its optimizer's number among those with the same."""
    names = list(parameters.values())
    digest = zlib.crc32(repr([(name, tuple(p.shape)) for p, name in parameters.items()]).encode())
    _namesakes[key := (digest, *process_set.ranks)] += 1
    return f"gradients of {names[0]} to {names[-1]} ({digest:08x}, optimizer {_namesakes[key]})"
