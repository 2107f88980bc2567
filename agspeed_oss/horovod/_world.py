"""Joins and leaves the job, tells this rank's place in it, and makes the groups behind its process sets."""

from __future__ import annotations

import atexit
import itertools
import socket
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import cast

import torch
import torch.distributed as dist

from . import _environment, _streams
from ._blocking import agree
from ._coordinator import Coordinator
from ._objects import allgather_object
from ._process_sets import ProcessSet, global_process_set, require_init


@dataclass
class _World:
    owns_default_group: bool = False
    process_sets: dict[int, ProcessSet] = field(default_factory=dict)
    local_ranks: list[int] = field(default_factory=list)  # of every rank
    local_sizes: list[int] = field(default_factory=list)


_world = _World()
_starts = itertools.count()


def init(comm: Sequence[int] | None = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Joins the job, and makes torch.distributed's default group if there is none. Every rank calls it."""
    if isinstance(process_sets, str) and process_sets.lower() != "dynamic":
        raise ValueError(f"process_sets takes a list of them, or 'dynamic', not {process_sets!r}")
    ranks = list(range(dist.get_world_size() if dist.is_initialized() else _environment.store()[2]))
    if comm is not None and not (isinstance(comm, Sequence) and list(comm) in ([], ranks)):
        raise NotImplementedError("`comm` is not supported: pass process_sets=[hvd.ProcessSet(ranks)]")
    if not is_initialized():
        if not dist.is_initialized():
            store, rank, size = _environment.store()
            store = dist.PrefixStore(f"start {next(_starts)}", store)
            dist.init_process_group(_backends(), None, _environment.timeout(), size, rank, store)
            _world.owns_default_group = True
        global_process_set.ranks = ranks
        _open(global_process_set)
        atexit.register(shutdown)
        _learn_places()
    for process_set in () if isinstance(process_sets, str) else process_sets or ():
        if process_set.process_set_id is None:
            add_process_set(process_set)


def shutdown() -> None:
    """Leaves the job without waiting for any other rank. `init` may be called again."""
    atexit.unregister(shutdown)
    for process_set in reversed([*_world.process_sets.values()]):
        _close(process_set)
    if _world.owns_default_group and dist.is_initialized():
        dist.destroy_process_group()
    _world.owns_default_group = False


def is_initialized() -> bool:
    return global_process_set.process_set_id is not None


def rank() -> int:
    return global_process_set.place()


def size() -> int:
    require_init()
    return len(global_process_set.ranks)


def local_rank() -> int:
    return _world.local_ranks[rank()]


def local_size() -> int:
    return _world.local_sizes[rank()]


def cross_rank() -> int:
    """Returns this rank's place among those that have its local rank."""
    return _world.local_ranks[: rank()].count(local_rank())


def cross_size() -> int:
    return _world.local_ranks.count(local_rank())


def is_homogeneous() -> bool:
    """Says whether every host has the same number of ranks."""
    return set(_world.local_sizes) == {local_size()}


def add_process_set(process_set: ProcessSet | Iterable[int]) -> ProcessSet:
    """Makes a process set usable. Every rank of the job calls it, with the same ranks."""
    if not isinstance(process_set, ProcessSet):
        process_set = ProcessSet(process_set)
    ranks = process_set.ranks
    agree("add_process_set", {"ranks": ranks}, global_process_set)
    if not ranks or len(set(ranks) & set(range(size()))) != len(ranks):
        raise ValueError(f"a process set needs different ranks from 0 to {size() - 1}, not {ranks}")
    if any(ranks == other.ranks for other in _world.process_sets.values()):
        raise ValueError(f"there already is a process set of ranks {ranks}")
    _open(process_set)
    return process_set


def remove_process_set(process_set: ProcessSet) -> bool:
    """Every rank of the job calls this. It returns False if the set is the global one, or is not in use."""
    if not process_set.process_set_id:
        return False
    agree("remove_process_set", {"ranks": process_set.ranks}, global_process_set)
    _close(process_set)
    return True


def _backends() -> str:
    device = torch.accelerator.current_accelerator(check_available=True)
    backend = dist.Backend.default_device_backend_map.get(device.type) if device else None
    return f"cpu:gloo,{device.type}:{backend}" if device and backend else "gloo"


def _open(process_set: ProcessSet) -> None:
    ranks, timeout = process_set.ranks, _environment.timeout()
    fixed_count = _environment.setting("HOROVOD_NUM_NCCL_STREAMS")
    count = 1 if len(ranks) == 1 else fixed_count or max(_streams.COUNTS)
    made = [dist.new_group(ranks, timeout, backend) for backend in ["gloo", *[_backends()] * count]]
    if dist.get_rank() in ranks:
        control, *groups = cast(list[dist.ProcessGroup], made)
        streams = _streams.Streams(groups, fixed_count)
        process_set.coordinator = Coordinator(control, streams, timeout.total_seconds())
    process_set.process_set_id = next(n for n in itertools.count() if n not in _world.process_sets)
    _world.process_sets[process_set.process_set_id] = process_set


def _close(process_set: ProcessSet) -> None:
    _world.process_sets = {n: other for n, other in _world.process_sets.items() if other is not process_set}
    coordinator, process_set.coordinator, process_set.process_set_id = process_set.coordinator, None, None
    if coordinator:
        coordinator.close()


def _learn_places() -> None:
    hosts, told = zip(*allgather_object((socket.gethostname(), _environment.local_rank())), strict=True)
    sizes = Counter(hosts)
    _world.local_ranks = [hosts[:n].count(hosts[n]) if own is None else own for n, own in enumerate(told)]
    _world.local_sizes = [sizes[host] for host in hosts]
