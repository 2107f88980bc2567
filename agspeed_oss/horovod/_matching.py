"""Pairs the ranks' operations by name.

Every rank keeps the same ledger, so all find the same matches in the same order, and none has to lead.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

JOIN = "join"
_WITH_JOINED_RANKS = ("allreduce", "barrier")


class Offer(NamedTuple):
    """What one rank says about an operation."""

    kind: str
    name: str | None  # those without one match in the order in which they were made
    terms: dict[str, Any]  # the same on every rank
    detail: Any = None  # this rank's own

    @property
    def title(self) -> str:
        """What it is matched by."""
        return self.kind if self.name is None else f"{self.kind} {self.name!r}"


Match = dict[int, Offer]  # by global rank, in order, and without the ranks that have joined


class Ledger:
    def __init__(self, ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._waiting: dict[str, dict[int, deque[Offer]]] = {}
        self._joined: Match = {}
        self.last_to_join = -1

    def enter(self, news: Sequence[Sequence[Offer]]) -> Iterator[Match]:
        """Takes each rank's new offers, and gives the matches that they complete."""
        joining = {}
        for rank, offers in zip(self._ranks, news, strict=True):
            for offer in offers:
                if offer.kind == JOIN:
                    joining[rank] = offer
                else:
                    self._waiting.setdefault(offer.title, {}).setdefault(rank, deque()).append(offer)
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
        """The ranks that the oldest operation of this title waits for."""
        queues = self._waiting.get(title, {})
        return [rank for rank in self._ranks if not queues.get(rank) and rank not in self._joined]

    def objection(self, match: Match) -> str | None:
        """Why the operation cannot run."""
        (first_rank, first), *others = match.items()
        if len(match) < len(self._ranks) and first.kind not in _WITH_JOINED_RANKS:
            joined = [rank for rank in self._ranks if rank not in match]
            return f"{first.title} needs data from ranks {joined}, which have called join()"
        for rank, offer in others:
            for term, value in first.terms.items():
                if (theirs := offer.terms.get(term)) != value:
                    return (
                        f"{first.title} has {term} {value} on rank {first_rank}, but {theirs} on rank {rank}"
                    )
        return None
