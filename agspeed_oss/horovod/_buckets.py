"""Gradients that travel in one all-reduce."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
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
class Route:
    process_set: ProcessSet
    reduction: Reduction
    compression: Compressor
    sparse_as_dense: bool


def split(
    parameters: Sequence[Tensor], most_bytes: int, groups: Mapping[Tensor, int]
) -> Iterator[list[Tensor]]:
    """Into buckets. The first layers' gradients come last, when nothing hides them, so theirs are small."""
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
    """It is matched by name, so each rank sends it when its own backward has filled it."""

    def __init__(self, parameters: Mapping[Tensor, str], route: Route) -> None:
        self.parameters, self._route = parameters, route
        self._name = _name_for(parameters, route.process_set)
        self._flat = torch.empty(0)
        self._slots: list[Tensor] = []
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
        route = self._route
        parts, contexts, kinds = [], {}, []
        for parameter, name in self.parameters.items():
            gradient = parameter.grad
            kind = _ABSENT if gradient is None else _SPARSE if gradient.is_sparse else _DENSE
            if not route.sparse_as_dense and (
                kind == _SPARSE or (not kind and parameter in self._empty_sparse)
            ):
                self._send_sparse(parameter, f"{self._name}: {name}")
                continue
            dense = torch.zeros_like(parameter) if gradient is None else gradient.to_dense()
            part, contexts[parameter] = route.compression.compress(dense)
            parts.append(part)
            kinds.append(kind)
        if parts:
            self._pack(parts)
            request = reduction_request(
                self._flat, self._shapes, self._name, route.reduction, len(parts), bytes(kinds)
            )
            self._dense = route.process_set.submit([request], lambda arrivals: arrivals[0]), contexts
        self._as_sent = [_Snapshot.of(parameter) for parameter in self.parameters]

    def changed_since_sent(self) -> str | None:
        """Returns the name of a parameter whose gradient has. It waits for the device only once."""
        names, differences = [*self.parameters.values()], []
        for (parameter, name), snapshot in zip(self.parameters.items(), self._as_sent, strict=True):
            gradient = parameter.grad
            if gradient is not snapshot.gradient or (
                gradient is not None and gradient._version != snapshot.version
            ):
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
        route, (handle, contexts) = self._route, dense
        flat, kinds = handle.result()
        self._flat.copy_(route.reduction.after(flat, len(route.process_set.ranks)))
        for n, (parameter, context) in enumerate(contexts.items()):
            total = route.compression.decompress(self._slots[n], context)
            if parameter.grad is not None and not parameter.grad.is_sparse:
                parameter.grad.copy_(total)
            elif (kind := max(of_rank[n] for of_rank in kinds)) == _SPARSE:
                parameter.grad = total.to_sparse(1)
            elif kind == _DENSE:
                parameter.grad = torch.empty_like(parameter).copy_(total)

    def _send_sparse(self, parameter: Tensor, name: str) -> None:
        gradient = self._empty_sparse[parameter] if parameter.grad is None else parameter.grad
        self._empty_sparse[parameter] = torch.zeros_like(gradient)
        route = self._route
        self._sparse[parameter] = sparse_allreduce_async(
            gradient, name, route.reduction.op, route.process_set
        )

    def _pack(self, parts: list[Tensor]) -> None:
        """Into memory that is kept, since new memory would take page faults in every step."""
        shapes, first = [tuple(part.shape) for part in parts], parts[0]
        if (shapes, first.dtype, first.device) != (self._shapes, self._flat.dtype, self._flat.device):
            sizes = [part.numel() for part in parts]
            self._shapes, self._flat = shapes, first.new_empty(sum(sizes))
            self._slots = [
                slot.view(shape) for slot, shape in zip(self._flat.split(sizes), shapes, strict=True)
            ]
        for slot, part in zip(self._slots, parts, strict=True):
            slot.copy_(part)


class _Snapshot(NamedTuple):
    """Neither `GradScaler.unscale_` nor a write through `.data` bumps a version. They change a checksum."""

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
    """Two buckets match only if they hold the same names in the same order, and belong to the same twin."""
    names = list(parameters.values())
    digest = zlib.crc32(repr([(name, tuple(p.shape)) for p, name in parameters.items()]).encode())
    _namesakes[key := (digest, *process_set.ranks)] += 1
    return f"gradients of {names[0]} to {names[-1]} ({digest:08x}, optimizer {_namesakes[key]})"
