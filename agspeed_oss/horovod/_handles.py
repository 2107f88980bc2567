"""Defines the handle of an operation that is under way. The thread that waits does its last, local part."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from ._coordinator import Request
from ._errors import HorovodInternalError
from ._launches import hand_over
from ._matching import JOIN

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])

_STALL_SECONDS = 60

log = logging.getLogger("agspeed_oss")


def untraced(function: F) -> F:
    """Makes a function break the graph inside a compiled model, so that it runs as it is written."""
    return cast(F, torch.compiler.disable(function))


class Arrival(NamedTuple):
    tensor: Tensor
    details: list[Any]  # of each rank that has not joined


class Handle(Generic[T]):
    def __init__(self, requests: Sequence[Request], finish: Callable[[list[Arrival]], T]) -> None:
        self._requests, self._finish = requests, finish
        self._result: list[T] = []

    def then(self, function: Callable[[T], Any]) -> Handle[Any]:
        """Returns a handle that replaces this one, and applies `function` to the result."""
        return Handle(self._requests, lambda arrivals: function(self._finish(arrivals)))

    def is_done(self) -> bool:
        if not all(request.started.done() for request in self._requests):
            return False
        if any(request.started.exception() for request in self._requests):
            return True
        transfers = (request.started.result().transfer for request in self._requests)
        return all(transfer.work.is_completed() for transfer in transfers if transfer)

    def result(self) -> T:
        if not self._result:
            self._result.append(self._finish([*filter(None, map(_arrival, self._requests))]))
        return self._result[0]


def _arrival(request: Request) -> Arrival | None:
    # The last rank to join may be an epoch behind the first.
    if request.header.kind != JOIN and futures.wait([request.started], _STALL_SECONDS).not_done:
        message = "%s has waited %g s: another rank is slow, or has not asked for it under that name"
        log.warning(message, request.header.title, _STALL_SECONDS)
    match, transfer = request.started.result()
    if transfer is None:
        return None
    try:
        transfer.work.wait()
    except RuntimeError as error:
        title = request.header.title
        raise HorovodInternalError(f"{title} failed: a rank is gone or late ({error})") from error
    hand_over(transfer.received)
    return Arrival(transfer.received, [header.detail for header in match.values()])


@untraced
def poll(handle: Handle[Any]) -> bool:
    """Says whether `synchronize` would return at once."""
    return handle.is_done()


@untraced
def synchronize(handle: Handle[T]) -> T:
    """Waits for the operation, and returns its result."""
    return handle.result()
