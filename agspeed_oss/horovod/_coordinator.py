"""Starts a process set's operations in one order on all of its ranks, whatever order they came in.

torch.distributed pairs collectives by their order, and Horovod by their names. So a thread on each rank tells
the others what it has been asked for, in rounds of one small all-gather. An operation needs every rank, so a
rank with none waiting can stay out of the next round: an idle job sends nothing.
"""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from . import _launches, _transfers
from ._errors import HorovodInternalError
from ._matching import JOIN, Header, Ledger, Match
from ._streams import Streams

_MESSAGE_BYTES, _LENGTH_BYTES = 1024, 4  # longer news takes a second all-gather
_PAUSE_SECONDS = 0.005  # after a round without news
_GRACE_SECONDS = 3  # for what is still under way at shutdown


class Started(NamedTuple):
    match: Match
    transfer: _transfers.Transfer | None  # a barrier and a join have none


class Request:
    """Holds one rank's side of an operation, which owns the contiguous payload until it is done."""

    def __init__(self, header: Header, payload: Tensor | None = None) -> None:
        self.header, self.payload = header, payload
        self.started: Future[Started] = Future()
        self.made_at = time.monotonic()
        self.ready = _launches.mark_ready(payload)


class Coordinator:
    def __init__(self, control: dist.ProcessGroup, streams: Streams, timeout_seconds: float) -> None:
        self._control, self._streams, self._timeout_seconds = control, streams, timeout_seconds
        self._rank = dist.get_rank()
        self._ledger = Ledger(dist.get_process_group_ranks(control))
        self._under_way: list[dist.Work] = []
        self._launcher = _launches.Launcher()
        self.join_device = 0

        self._changed = threading.Condition()  # guards the four below
        self._waiting: dict[str, deque[Request]] = {}
        self._untold: list[Header] = []
        self._is_closing = False
        self._failure: str | None = None

        self._thread = threading.Thread(target=self._serve, name="agspeed-horovod", daemon=True)
        self._thread.start()

    @property
    def last_to_join(self) -> int:
        return self._ledger.last_to_join

    def submit(self, requests: Sequence[Request]) -> None:
        with self._changed:
            if self._failure:
                raise HorovodInternalError(self._failure)
            for header in (request.header for request in requests):
                if header.name is not None and header.title in self._waiting:
                    raise ValueError(f"{header.title} is still waiting: use another name for this one")
            for request in requests:
                self._waiting.setdefault(request.header.title, deque()).append(request)
                self._untold.append(request.header)
            self._changed.notify()

    def close(self) -> None:
        """Stops the thread. One that is still blocked keeps its groups, since freeing them would block."""
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join(_GRACE_SECONDS)
        self._fail("it was shut down")
        self._thread.join(20 * _PAUSE_SECONDS)
        if dist.is_initialized():
            for group in (self._control, *self._streams.groups):
                dist.destroy_process_group(group)

    def _serve(self) -> None:
        try:
            had_news = True
            while (headers := self._next_headers(pause=not had_news)) is not None:
                news = _exchange(headers, self._control)
                had_news = any(news)
                self._start_all(self._ledger.enter(news))
                self._under_way = [work for work in self._under_way if not work.is_completed()]
        except Exception as error:
            self._fail(f"a rank is gone or late ({error})")
        with contextlib.suppress(RuntimeError):  # its handle reports that
            self._wait_for_transfers()

    def _next_headers(self, pause: bool) -> list[Header] | None:
        """Waits until this rank has a reason for a round. Returns None if it will never have one."""
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or self._is_closing)
            if pause:
                self._changed.wait_for(lambda: self._untold, _PAUSE_SECONDS)
            if not self._waiting:
                return None
            # Rounds go on while each rank waits for something else, so the group's timeout never comes.
            times = [queue[0].made_at for title, queue in self._waiting.items() if title != JOIN]
            if times and time.monotonic() - min(times) > self._timeout_seconds:
                raise TimeoutError(f"no match in {self._timeout_seconds:g} s")
            headers, self._untold = self._untold, []
            return headers

    def _start_all(self, matches: Iterable[Match]) -> None:
        with contextlib.ExitStack() as turn:
            has_turn = False
            for match in matches:
                if not has_turn and any(_launches.has_streams(o.terms.get("device")) for o in match.values()):
                    turn.enter_context(_launches.own_turn(self._control))
                    has_turn = True
                self._start(match)

    def _start(self, match: Match) -> None:
        header, objection = next(iter(match.values())), self._ledger.objection(match)
        if self._rank not in match:
            if header.kind == "allreduce" and not objection:
                with self._launcher.on(torch.device(header.terms["device"], self.join_device)):
                    self._transfer(_transfers.neutral_payload(header, self.join_device), match)
            return
        if header.kind == JOIN:
            self._wait_for_transfers()  # no handle waits for the transfers of a joined rank
        with self._changed:
            queue = self._waiting[header.title]
            request = queue.popleft()
            if not queue:
                del self._waiting[header.title]
        try:
            if objection:
                raise HorovodInternalError(objection)
            transfer = None
            if request.payload is not None:
                with self._launcher.on(request.payload.device, request.ready):
                    transfer = self._transfer(request.payload, match)
            request.started.set_result(Started(match, transfer))
        except Exception as error:
            request.started.set_exception(error)
            if not objection:  # this rank alone may have failed, and would be one collective behind
                raise

    def _transfer(self, payload: Tensor, match: Match) -> _transfers.Transfer:
        transfer = _transfers.start(self._streams, payload, match)
        self._under_way.append(transfer.work)
        return transfer

    def _wait_for_transfers(self) -> None:
        while self._under_way:
            self._under_way.pop().wait()

    def _fail(self, reason: str) -> None:
        with self._changed:
            self._failure = self._failure or f"this process set can no longer communicate: {reason}"
            while self._waiting:
                title, queue = self._waiting.popitem()
                missing = [rank for rank in self._ledger.missing(title) if rank != self._rank]
                message = f"{title} was waiting for ranks {missing}, but {reason}"
                for request in queue:
                    request.started.set_exception(HorovodInternalError(message))


def _exchange(headers: list[Header], control: dist.ProcessGroup) -> list[list[Header]]:
    """Works like `all_gather_object`, but usually in one collective where that takes two."""

    def gathered(data: bytes, length: int) -> list[bytes]:
        own = torch.frombuffer(bytearray(data[:length].ljust(length)), dtype=torch.uint8)
        rows = own.new_empty(control.size(), length)
        dist.all_gather(list(rows), own, control)
        return [view.tobytes() for view in rows.numpy()]

    body = pickle.dumps(headers)
    message = (_LENGTH_BYTES + len(body)).to_bytes(_LENGTH_BYTES, "little") + body
    messages = gathered(message, _MESSAGE_BYTES)
    longest = max(int.from_bytes(message[:_LENGTH_BYTES], "little") for message in messages)
    if longest > _MESSAGE_BYTES:
        messages = gathered(message, longest)
    return [pickle.loads(message[_LENGTH_BYTES:]) for message in messages]
