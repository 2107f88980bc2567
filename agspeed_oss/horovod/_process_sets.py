"""Defines process sets: subsets of the job's ranks that run collectives among themselves."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch.distributed as dist

from ._coordinator import Coordinator, Request
from ._handles import Arrival, Handle

T = TypeVar("T")


class ProcessSet:
    """A process set can be used once `init` or `add_process_set` has given it an id."""

    def __init__(self, ranks_or_comm: Iterable[int]) -> None:
        try:
            self.ranks = sorted(map(operator.index, ranks_or_comm))
        except TypeError:
            raise ValueError(f"a process set takes a list of ranks, not {ranks_or_comm!r}") from None
        self.process_set_id: int | None = None
        self.coordinator: Coordinator | None = None  # on its own ranks

    def __repr__(self) -> str:
        return f"ProcessSet(process_set_id={self.process_set_id}, ranks={self.ranks})"

    def size(self) -> int | None:
        return None if self.process_set_id is None else len(self.ranks)

    def rank(self) -> int | None:
        """Returns this process's place in the set."""
        return None if self.process_set_id is None else self.place()

    def included(self) -> bool:
        require_init()
        return dist.get_rank() in self.ranks

    def place(self) -> int:
        self.own_coordinator()
        return self.ranks.index(dist.get_rank())

    def own_coordinator(self) -> Coordinator:
        if self.coordinator is None:
            require_init()
            if self.process_set_id is None:
                raise ValueError(f"{self} was removed, or never passed to hvd.init or hvd.add_process_set")
            raise ValueError(f"rank {dist.get_rank()} is not in {self}")
        return self.coordinator

    def submit(self, requests: Sequence[Request], finish: Callable[[list[Arrival]], T]) -> Handle[T]:
        self.own_coordinator().submit(requests)
        return Handle(requests, finish)


global_process_set = ProcessSet([])


def require_init() -> None:
    if global_process_set.process_set_id is None:
        raise ValueError("call hvd.init() first")
