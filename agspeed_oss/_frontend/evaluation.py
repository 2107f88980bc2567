"""Evaluation runs eagerly, until compiling it would have paid for itself. Each further graph must pay too."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._support import logs
from agspeed_oss._support.record import Record
from agspeed_oss._torch.dynamo.dynamic_shapes import DynamicShape

from . import graph
from .dynamic_shapes import merged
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
        self._session = _OptionalSession(training.options, training.record, identity=training.identity)
        self._captured: Callable[..., Any] | None = None
        self._is_hopeless = False
        self._eager_calls, self._eager_seconds = 0, 0.0  # since the last compilation
        self._patterns: dict[tuple[int, int], DynamicShape] = {}  # by a tensor's position and rank

    def __call__(
        self,
        model: nn.Module | None,
        plain: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        # When the switch comes depends on the clock, and it changes the rounding.
        if self._is_hopeless or torch.are_deterministic_algorithms_enabled():
            return plain(*args, **kwargs)
        session = self._session
        session.sizes.guesses, session.may_trace = self._guesses(args, kwargs), self._has_paid()
        if session.may_trace and self._captured is None:
            self._is_hopeless = _skips_padding(model, *args)
            self._captured = None if self._is_hopeless else graph.capture(session)
        compiled_calls, graphs, start = (
            session.compiled_calls,
            len(session.record.graphs),
            time.perf_counter(),
        )
        result = self._captured(plain, *args, **kwargs) if self._captured else plain(*args, **kwargs)
        was_eager = session.compiled_calls == compiled_calls
        if session.may_trace and (was_eager or len(session.record.graphs) > graphs):
            self._eager_calls, self._eager_seconds, self._is_hopeless = 0, 0.0, session.compiled_calls == 0
            session.confirm_suspicions()
            if compiled_calls == 0 and not was_eager:
                logs.announce(f"{session.record.model} has been evaluated often enough to compile that too")
        elif was_eager:
            self._eager_calls += 1
            self._eager_seconds += time.perf_counter() - start
        return result

    def _has_paid(self) -> bool:
        record = self._session.record
        return self._eager_calls >= LEAST_CALLS and self._eager_seconds * _saving(record) >= _cost(record)

    def _guesses(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[tuple[int, ...], DynamicShape]:
        """Sizes that have varied while it ran eagerly are symbols from the first graph on."""
        guesses = {}
        for position, value in enumerate(leaves((args, kwargs))):
            if _torch.is_plain_tensor(value) and not value.is_nested:
                key, shape = (position, value.dim()), tuple(value.shape)
                guesses[shape] = self._patterns[key] = merged(self._patterns.get(key, shape), shape)
        return guesses


def _cost(record: Record) -> float:
    return max(COST_OF_FORWARD * record.start_up_seconds or UNKNOWN_COST, LEAST_COST)


def _saving(record: Record) -> float:
    """What training's graphs have gained so far is the best guess."""
    eager, ours = record.raced_seconds
    return 1 - ours / eager if eager else UNKNOWN_SAVING


def _skips_padding(*values: Any) -> bool:
    """In eager evaluation, nn.TransformerEncoder gives zeros for padding. Traced, it computes that too."""
    modules = (part for value in values if isinstance(value, nn.Module) for part in value.modules())
    return any(getattr(part, "use_nested_tensor", False) for part in modules)
