"""Pairs the ranks' operations by name.

Every rank keeps the same ledger, so all find the same matches in the same order, and none has to lead.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

JOIN = "join"
_WITH_JOINED_RANKS = ("allreduce", "barrier")


class Header(NamedTuple):
    """Describes an operation to the other ranks."""

    kind: str
    name: str | None  # those without one match in the order in which they were made
    terms: dict[str, Any]  # these must be the same on every rank
    detail: Any = None  # this may differ, as a number of rows does

    @property
    def title(self) -> str:
        """Returns the key by which the operation is matched."""
        return self.kind if self.name is None else f"{self.kind} {self.name!r}"


Match = dict[int, Header]  # by global rank, in order, and without the ranks that have joined


class Ledger:
    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._waiting: dict[str, dict[int, deque[Header]]] = {}
        self._joined: Match = {}
        self.last_to_join = -1

    def enter(self, news: Sequence[Sequence[Header]]) -> Iterator[Match]:
        """Takes each rank's new headers, and gives the matches that they complete."""
        joining = {}
        for rank, headers in zip(self._ranks, news, strict=True):
            for header in headers:
                if header.kind == JOIN:
                    joining[rank] = header
                else:
                    self._waiting.setdefault(header.title, {}).setdefault(rank, deque()).append(header)
        self._joined |= joining

        for title, queues in list(self._waiting.items()):
            while any(queues.values()) and not self.missing(title):
                yield {rank: queues[rank].popleft() for rank in self._ranks if queues.get(rank)}
            if not any(queues.values()):
                del self._waiting[title]

        if len(self._joined) == len(self._ranks):
            self.last_to_join = max(joining, key=lambda rank: joining[rank].detail)  # the time of day
            joined, self._joined = self._joined, {}
            yield joined

    def missing(self, title: str) -> list[int]:
        """Returns the ranks that the oldest operation of this title waits for."""
        queues = self._waiting.get(title, {})
        return [rank for rank in self._ranks if not queues.get(rank) and rank not in self._joined]

    def objection(self, match: Match) -> str | None:
        """Says why the operation cannot run, if it cannot."""
        (first_rank, first), *others = match.items()
        if len(match) < len(self._ranks) and first.kind not in _WITH_JOINED_RANKS:
            joined = [rank for rank in self._ranks if rank not in match]
            return f"{first.title} needs data from ranks {joined}, which have called join()"
        for rank, header in others:
            for term, value in first.terms.items():
                if (theirs := header.terms.get(term)) != value:
                    ours = f"{first.title} has {term} {value} on rank {first_rank}"
                    return f"{ours}, but {theirs} on rank {rank}"
        return None
