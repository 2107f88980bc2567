"""Keeps evaluation eager until compiling it would have paid for itself. Each further graph must pay too."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from agspeed_oss._support import logs
from agspeed_oss._support.record import Record

from .call import Call
from .dynamic_shapes import shapes_in
from .session import Session

log = logging.getLogger(__name__)

LEAST_CALLS = 8
LEAST_COST, UNKNOWN_COST = 2.0, 20.0  # seconds
COST_OF_FORWARD = 0.5  # as a share of what training took to start
UNKNOWN_SAVING = 0.25  # as a share of eager's time


class _OptionalSession(Session):
    """Nobody asked for its graphs, so even under `strict`, one that fails is no more than left to eager."""

    is_for_evaluation = True

    def fall_back(self, what: str, reason: str, cause: BaseException | None = None) -> None:
        log.debug("in evaluation, %s runs eagerly, because %s", what, reason)

    def note_graph_break(self, reason: str, place: str | None) -> None:
        pass

    def note_eager_layer(self, name: str) -> None:
        pass


class Evaluation:
    def __init__(self, training: Session) -> None:
        self.session = _OptionalSession(training.options, training.record, identity=training.identity)
        self._has_begun = self._has_run_compiled = self._is_hopeless = False
        self._eager_calls, self._eager_seconds = 0, 0.0  # since the last compilation

    def has_paid(self, call: Call) -> bool:
        """Says whether the call goes to Dynamo, and tells the session whether it may trace one more graph."""
        session, record = self.session, self.session.record
        # The moment of the switch depends on the clock, and it changes the rounding.
        if self._is_hopeless or torch.are_deterministic_algorithms_enabled():
            session.may_trace = False
            return False
        session.shapes.guesses = session.shapes.see(shapes_in(call.args, call.kwargs))
        has_saved_enough = self._eager_seconds * _saving(record) >= _cost(record)
        session.may_trace = self._eager_calls >= LEAST_CALLS and has_saved_enough
        if session.may_trace and not self._has_begun:
            self._has_begun = not _skips_padding(call.model, *call.args)
        return self._has_begun

    @contextlib.contextmanager
    def accounted(self) -> Iterator[None]:
        """Adds the time of an eager call to what compiling would have saved."""
        session, graphs, start = self.session, len(self.session.record.graphs), time.perf_counter()
        with session.collecting_decisions() as decisions:
            yield
        was_eager = all(route.is_eager for route, _ in decisions)
        if session.may_trace and (was_eager or len(session.record.graphs) > graphs):
            self._eager_calls, self._eager_seconds = 0, 0.0
            self._is_hopeless = was_eager and not self._has_run_compiled
            session.confirm_suspicions()
            if not (was_eager or self._has_run_compiled):
                logs.announce(f"{session.record.name} has been evaluated often enough to compile that too")
        elif was_eager:
            self._eager_calls += 1
            self._eager_seconds += time.perf_counter() - start
        self._has_run_compiled |= not was_eager


def _cost(record: Record) -> float:
    return max(COST_OF_FORWARD * record.start_up_seconds or UNKNOWN_COST, LEAST_COST)


def _saving(record: Record) -> float:
    """What training's graphs have gained so far is the best guess."""
    eager, ours = record.benchmarked_seconds
    return 1 - ours / eager if eager else UNKNOWN_SAVING


def _skips_padding(*values: Any) -> bool:
    """In eager evaluation, nn.TransformerEncoder gives zeros for padding. Traced, it computes that too."""
    modules = (part for value in values if isinstance(value, nn.Module) for part in value.modules())
    return any(getattr(part, "use_nested_tensor", False) for part in modules)
