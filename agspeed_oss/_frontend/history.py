"""Remembers what the dispatcher needs to know about the earlier calls of a model or function."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from agspeed_oss import _torch
from agspeed_oss._torch.compat.state import under_ddp
from agspeed_oss._torch.dynamo.direct_calls import DirectCalls

from .background import FirstCalls
from .call import Call
from .dynamic_shapes import padded_lengths, shapes_in
from .eager_checkpoints import EagerCheckpoints
from .evaluation import Evaluation
from .session import Session

SHORT_BATCHES_FORGIVEN = 2
ONE_SHORT_BATCH_IN = 8  # calls; more than that, and the batch size really varies
SHORT_BATCHES_THAT_PAY = 100  # for a compilation

Function = Callable[..., Any]


class CallHistory:
    def __init__(self, session: Session, capture: Callable[[Session], Function]) -> None:
        """`capture` gives a `run(function, *args, **kwargs)` under Dynamo, which has no graphs yet."""
        self.session, self.evaluation = session, Evaluation(session)
        self.unprofitable: set[Hashable] = set()  # signatures of calls in which no graph ran compiled
        self.eager_checkpoints = EagerCheckpoints()
        self.first_calls = FirstCalls(session)
        self._capture = capture
        self._usual_batch = self._calls = self._short_batches = 0
        self._spares_short_batches = True
        self.forget_graphs()

    def forget_graphs(self) -> None:
        self._captured: dict[tuple[Session, bool], Function] = {}
        self._direct: DirectCalls | None = None
        self._graphs_in_direct = 0

    def under_dynamo(self, session: Session, call: Call) -> Function:
        """Under DDP, Dynamo splits the graph so that all-reduces overlap backward. That needs a new trace."""
        if (key := (session, under_ddp())) not in self._captured:
            if not self._captured and session is self.session:
                varied = session.shapes.see(shapes_in(call.args, call.kwargs))
                session.shapes.guesses = padded_lengths(call.tensors()) | varied
            self._captured[key] = self._capture(session)
        return partial(self._captured[key], call.function)

    def find_direct(self, call: Call) -> Function | None:
        """Returns Dynamo's code for the call, if that is one whole graph whose guards hold."""
        if self._direct is None or under_ddp():
            return None
        if (run := self._direct.find(call.function, call.args, call.kwargs)) is None:
            return None
        self._calls += 1
        return partial(run, call.function)

    def update_direct(self) -> None:
        """Takes in the graphs that are new. Where one runs eagerly, `unprofitable` is the shorter path."""
        record = self.session.record
        if self._graphs_in_direct != len(record.graphs) and record.tuning_done and not under_ddp():
            self._graphs_in_direct = len(record.graphs)
            self._direct = (
                None if record.has_eager_graphs else DirectCalls(self._captured[self.session, False])
            )

    def is_a_rare_short_batch(self, call: Call) -> bool:
        """Counts the call. An epoch's short last batch would cost a whole compilation."""
        if not self._spares_short_batches:
            return False
        batch = next((tensor.shape[0] for tensor in call.tensors() if tensor.dim()), 0)
        self._usual_batch = self._usual_batch or batch
        self._calls += 1
        self._short_batches += batch < self._usual_batch
        allowed = min(SHORT_BATCHES_FORGIVEN + self._calls // ONE_SHORT_BATCH_IN, SHORT_BATCHES_THAT_PAY)
        self._spares_short_batches = self._short_batches <= allowed and not (
            _torch.route_must_stay()
            or _torch.backward_is_running()  # a custom function's rows need not be the batch
            or torch.are_deterministic_algorithms_enabled()
        )
        return self._spares_short_batches and batch < self._usual_batch
