"""Captures forward and backward one after the other, so that together they need a plain step's memory.

Backward's graph reuses the block of each saved tensor after its last use, and the next capture in the pool
reuses them all. That is safe by two rules. Forward is replayed only if nothing of its pool is on loan.
Backward is replayed only if nobody else holds a saved tensor that its capture was free to overwrite.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Buffer
from agspeed_oss._compiler.target import DeviceGraph, GraphCapturer, Layout

from .capturable import Capturable, NotReplayable
from .graph import CudaGraph


@dataclass(frozen=True, eq=False)
class Pair:
    """A forward program, and one of its backward programs. A whole step has none."""

    forward: Capturable
    backward: Capturable | None = None
    # For each of backward's inputs, its position among forward's outputs, or None for a gradient.
    sources: Sequence[int | None] = ()

    def backward_inputs(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> list[Any]:
        """Takes forward's inputs and outputs, and makes up the gradients, which are the same every time."""
        assert self.backward
        values = [None if source is None else outputs[source] for source in self.sources]
        for n, variable in enumerate(self.backward.program.inputs):
            if self.sources[n] is None and isinstance(variable, Buffer):
                (layout,) = self.forward.layouts_of([variable], inputs)
                generator = torch.Generator(variable.device).manual_seed(n)
                values[n] = layout.empty(variable.device).uniform_(-1, 1, generator=generator)
            elif self.sources[n] is None and n in self.backward.read:
                raise NotReplayable("one of its results is not a real, dense tensor")
        return values


class Pool:
    """The memory that captures share, one at a time. Calls that overlap need a pool each."""

    def __init__(self, capturer: GraphCapturer, state: Hashable, least_bytes: int) -> None:
        self._capturer, self.state, self._least_bytes = capturer, state, least_bytes
        self._first: DeviceGraph | None = None  # it keeps the memory
        self.user: CudaGraph | None = None  # the last forward, while its loans may be out
        self.used_in = -1  # that step
        self.gradients: list[Tensor] | None = None  # the large results of that one's backward

    def capture(self, function: Callable[[], Any]) -> tuple[DeviceGraph, Any]:
        device_graph, results = self._capturer.capture(function, self._first, self._least_bytes)
        self._first = self._first or device_graph
        return device_graph, results

    def reclaim(self, step: int) -> bool:
        """Returns whether it is free. A forward that lends nothing has it until the step ends."""
        if (user := self.user) and not (user.is_on_loan() if user.lent else self.used_in == step):
            self.user = self.gradients = None
        return self.user is None


@dataclass(frozen=True)
class Assumptions:
    """What a capture takes for granted, from what plain calls were like."""

    in_place: Collection[int]  # forward's inputs that stay put
    spared: Collection[int]  # its saved outputs that backward must leave as they are
    copied_out: Collection[int]  # and those that are copied out, since they would keep the pool on loan


@dataclass(frozen=True)
class Results:
    """The large results of one call. Backward's come with forward's, since one capture fixes both."""

    forward: list[Tensor]
    backward: list[Tensor]

    @staticmethod
    def of(pair: Pair, inputs: Sequence[Any], allocate: Callable[[list[Layout]], list[Tensor]]) -> Results:
        own, later = pair.forward.large_results, pair.backward.large_results if pair.backward else []
        tensors = allocate(pair.forward.layouts_of([*own, *later], inputs)) if own or later else []
        return Results(tensors[: len(own)], tensors[len(own) :])


class Capture:
    def __init__(
        self, pair: Pair, pool: Pool, assumptions: Assumptions, inputs: Sequence[Any], results: Results
    ) -> None:
        self.pair, self.pool, self.assumptions = pair, pool, assumptions
        self.used_in = -1  # the step of its last replay
        self.unanswered = 0  # the steps in a row that have replayed its forward, and not its backward
        given = [*inputs, *results.forward]
        self.forward = CudaGraph(
            pair.forward, pool.capture, [*given], assumptions.in_place, assumptions.copied_out
        )
        owners, self.forward.owners = self.forward.owners, {}
        self.backward = pair.backward and self._capture_backward(
            pair.backward, given, owners, results.backward
        )

    def _capture_backward(
        self, part: Capturable, given: Sequence[Any], owners: dict[int, Tensor], gradients: Sequence[Tensor]
    ) -> CudaGraph:
        forward, sources = self.forward, dict(enumerate(self.pair.sources))
        outputs = [owners.get(n, output) for n, output in enumerate(forward.blank_outputs(given))]
        inputs = [*self.pair.backward_inputs(given, outputs), *gradients]
        self._described = part.describe(inputs)
        self._borrowed = {n: source for n, source in sources.items() if source in owners and n in part.read}

        # Backward finds in place what forward did, and its large results. It copies the rest in again.
        staying = {*forward.in_place, *range(len(self.pair.forward.program.inputs), len(given))}
        from_staying = {output for output, n in forward.aliases.items() if n in staying}
        in_place = {n for n, source in sources.items() if source in from_staying}
        private = {n for n, source in sources.items() if source is None}.union(self._borrowed)
        held = {owners[n].untyped_storage() for n in self.assumptions.spared if n in owners}
        spared = {n: owner for n, owner in owners.items() if owner.untyped_storage() in held}
        self._spared = set(spared)
        # From here on, only `inputs` and `spared` keep the saved tensors' blocks.
        outputs.clear()
        owners.clear()
        return CudaGraph(part, self.pool.capture, inputs, in_place.union(self._borrowed), private=private)

    def fills(self, results: Results) -> bool:
        graphs = (self.forward, results.forward), (self.backward, results.backward)
        return all(graph.fills(given) for graph, given in graphs if graph)

    def replay_forward(self, inputs: Sequence[Any], results: Results, step: int) -> list[Any]:
        self.pool.user, self.pool.used_in, self.pool.gradients = self.forward, step, results.backward
        self.unanswered += bool(self.backward and self.used_in != step)
        self.used_in = step
        return self.forward.replay([*inputs, *results.forward])

    def has_lent(self, inputs: Sequence[Any]) -> bool:
        """Whether these inputs of backward come from our forward's last replay."""
        assert self.backward and self.pair.backward
        lent = self.forward.lent
        return (
            self.pool.user is self.forward
            and all(
                inputs[n].untyped_storage() is lent[s].untyped_storage() for n, s in self._borrowed.items()
            )
            and self.pair.backward.describe(inputs) == self._described
            and self.backward.fits(inputs)
        )

    def replay_backward(self, inputs: list[Any]) -> list[Any]:
        """If it refuses, `inputs` are as good as they were."""
        assert self.backward
        if (gradients := self.pool.gradients) is None:
            raise NotReplayable("backward has run before, and its large gradients are given away")
        # Only once the caller's own references are gone can we see whether there are others.
        sources = enumerate(self.pair.sources)
        saved = {n: source for n, source in sources if source in self.forward.lent and inputs[n] is not None}
        for n, source in saved.items():
            inputs[n] = self.forward.lent[source]
        if self.forward.is_on_loan(but_for=self._spared):
            for n in saved:
                inputs[n] = inputs[n].detach()
            raise NotReplayable("its saved tensors are still needed afterwards, as under retain_graph=True")
        if gradients:
            self.pool.gradients = None
        self.unanswered = 0
        return self.backward.replay([*inputs, *gradients])
