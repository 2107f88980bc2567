"""An operation that is under way. The thread that waits for it does its last, local part."""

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
    """Inside a compiled model, a call breaks the graph and runs as it is written."""
    return cast(F, torch.compiler.disable(function))


class Arrival(NamedTuple):
    tensor: Tensor
    details: list[Any]  # of each rank that has not joined


class Handle(Generic[T]):
    def __init__(self, requests: Sequence[Request], finish: Callable[[list[Arrival]], T]) -> None:
        self._requests, self._finish = requests, finish
        self._result: list[T] = []

    def then(self, function: Callable[[T], Any]) -> Handle[Any]:
        """A handle to use in place of this one."""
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
    if request.offer.kind != JOIN and futures.wait([request.started], _STALL_SECONDS).not_done:
        message = "%s has waited %g s: another rank is slow, or has not asked for it under that name"
        log.warning(message, request.offer.title, _STALL_SECONDS)
    match, transfer = request.started.result()
    if transfer is None:
        return None
    try:
        transfer.work.wait()
    except RuntimeError as error:
        raise HorovodInternalError(
            f"{request.offer.title} failed: a rank is gone or late ({error})"
        ) from error
    hand_over(transfer.received)
    return Arrival(transfer.received, [offer.detail for offer in match.values()])


@untraced
def poll(handle: Handle[Any]) -> bool:
    """Whether `synchronize` would return at once."""
    return handle.is_done()


@untraced
def synchronize(handle: Handle[T]) -> T:
    """Waits for the operation, and returns its result."""
    return handle.result()
