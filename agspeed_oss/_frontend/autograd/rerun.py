"""Runs a call's forward again in eager, for a backward pass that the compiled graph cannot serve."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from agspeed_oss._compiler.target import TARGETS, forked_rng, target_of
from agspeed_oss._frontend.session import Session
from agspeed_oss._ops.rng import is_rng_op
from agspeed_oss._support.record import GraphRecord
from agspeed_oss._support.routes import Reason, Route
from agspeed_oss._torch.aot.tracing import TracedInputs, attention_backends
from agspeed_oss._torch.compat import engine
from agspeed_oss._torch.dynamo.eager_graphs import node_by_node
from agspeed_oss._trace.results import Result

from .kept_inputs import Keeper, Kept

# If fewer than one call in so many has to run again, the others repay its second forward.
RARE_FROM = 8
LONGEST_EAGER_STRETCH = 256  # calls


class CannotRerun(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"this backward pass needs the optimized model's forward to run again, but {cause}. "
            "Call agspeed_oss.restore(model) before that forward pass"
        )


class RerunPolicy:
    """While reruns are usual, calls go straight to eager.

    Nothing shows how those are differentiated, so the compiled graph is tried again, ever more seldom.
    """

    def __init__(self, session: Session, record: GraphRecord) -> None:
        self._session, self._record = session, record
        self._eager_until = self._eager_stretch = 0

    @property
    def are_usual(self) -> bool:
        return self._record.calls <= self._eager_until

    def note_segment(self) -> None:
        self._session.note(self._record, Route.SEGMENT, Reason.RESULT_IS_WATCHED)

    def note_rerun(self) -> None:
        reason = Reason.CREATE_GRAPH if torch.is_grad_enabled() else Reason.NO_COMPILED_BACKWARD
        self._session.note(self._record, Route.RERUN, reason)
        if (calls := self._record.calls) > self._eager_until:
            is_rare = calls > self._eager_until + RARE_FROM or not self._eager_stretch
            self._eager_stretch = 1 if is_rare else min(2 * self._eager_stretch, LONGEST_EAGER_STRETCH)
            self._eager_until = calls + self._eager_stretch


class Rerun:
    """Positions count the graph's inputs, and then its outputs. Edges are the running node's."""

    def __init__(
        self,
        module: GraphModule,
        forward: GraphModule,
        keeper: Keeper | None,
        traced: TracedInputs,
        policy: RerunPolicy,
    ) -> None:
        """Call this in the state that the graph was captured in, which Dynamo guards."""
        self._keeper, self._traced, self._policy, self._written = keeper, traced, policy, traced.mutated
        self._differentiable = [position for position, is_so in enumerate(traced.require_grad) if is_so]
        self._run = node_by_node(module)
        self._casts = {
            kind: torch.get_autocast_dtype(kind) for kind in TARGETS if torch.is_autocast_enabled(kind)
        }
        self._grad_mode = torch.is_grad_enabled()
        self._attention = attention_backends()
        self._attention_has_dropout = any(
            is_rng_op(node) and "_scaled_dot" in str((node.target, node.args[:1]))
            for node in forward.graph.nodes
        )

    def whole(
        self, kept: Kept | None, edges: Mapping[int, int], gradients: Sequence[Tensor | None]
    ) -> Sequence[Tensor | None]:
        """Serves the graph's node. It turns the outputs' gradients into those of the inputs in `edges`."""
        present = [output for output, gradient in enumerate(gradients) if gradient is not None]
        values, sources = self._values(kept, edges, {}, present)
        inputs = len(self._written)
        return _gradients_of(
            self._traced.outputs_of_node(values[:inputs], values[inputs:]), gradients, sources
        )

    def for_native_node(
        self,
        inputs: list[Tensor],
        versions: list[int],
        copies: list[Tensor],
        gradients: Sequence[Tensor | None],
    ) -> list[Tensor | None]:
        """Serves the native node, which keeps nothing else and has an edge for each input."""
        assert self._keeper
        edges = {n: n for n in self._differentiable if any(gradient is not None for gradient in gradients)}
        kept = self._keeper.from_native_node(inputs, versions, copies)
        found = self.whole(kept, edges, gradients) if edges else ()
        return [*map(dict(zip(edges, found, strict=True)).get, range(len(inputs)))]

    def segment(
        self, kept: Kept | None, result: Result, parents: Sequence[int], gradient: Tensor
    ) -> Sequence[Tensor | None]:
        """Serves a result's node. It turns that gradient into those of its parents and then its inputs."""
        edges = {position: edge for edge, position in enumerate(result.inputs, len(parents))}
        slots = self._traced.positions_of_outputs(len(self._written))
        outputs = [output for output, positions in enumerate(slots) if result.position in positions]
        values, sources = self._values(kept, edges, {p: edge for edge, p in enumerate(parents)}, outputs)
        return _gradients_of([result.tensor_among(values)], [gradient], sources)

    @engine.outside_transforms()
    def _values(
        self,
        kept: Kept | None,
        edges: Mapping[int, int],
        parents: Mapping[int, int],
        outputs: Collection[int],
    ) -> tuple[list[Any], list[Tensor]]:
        """Returns the value at each position, and a tensor to differentiate by for `parents` and `edges`.

        Both map a position to an edge, which gives that tensor its history: an input's before the run, and a
        parent's once it has been computed.
        """
        if self._keeper is None:
            raise CannotRerun("it writes to inputs that overlap, or changes the shape of one")
        if kept is None:
            raise RuntimeError(engine.SECOND_TIME)
        self._policy.note_rerun()
        inputs = self._keeper.inputs_of(kept, outputs)
        # Eager's backward reads a batch as it is by now, beside activations that came from its old values.
        refilled = {n: inputs[n] for n, original in kept.originals.items() if not original.equal(inputs[n])}
        for position in refilled:
            inputs[position] = kept.originals[position].clone()
        for position in self._differentiable:  # the graph may put a hook on what it makes of the others
            inputs[position] = inputs[position].detach().requires_grad_()
        for position, edge in edges.items():
            inputs[position] = engine.with_history_of_edge(inputs[position], edge)
        sources = {position: inputs[position] for position in edges}
        cuts: dict[int, Tensor] = {}

        def cut(position: int, tensor: Tensor) -> None:
            cuts[position] = engine.with_history_of_edge(tensor, parents[position])
            engine.adopt_history(tensor, cuts[position])

        def arguments() -> list[Any]:
            return [
                x.clone() if is_written else x for x, is_written in zip(inputs, self._written, strict=True)
            ]

        values = self._run(arguments, lambda: self._as_captured(kept), parents, cut)
        for position, by_now in refilled.items():
            inputs[position].data.copy_(by_now)
        return values, [*map(cuts.__getitem__, parents), *sources.values()]

    @contextlib.contextmanager
    def _as_captured(self, kept: Kept) -> Iterator[None]:
        # Only the plain form has a second derivative, but on a GPU it drops other weights.
        is_plain = torch.is_grad_enabled() and not self._attention_has_dropout
        with contextlib.ExitStack() as stack:
            stack.enter_context(sdpa_kernel([SDPBackend.MATH] if is_plain else self._attention))
            stack.enter_context(torch.set_grad_enabled(self._grad_mode))
            for kind in TARGETS:
                if kind in self._casts or torch.is_autocast_enabled(kind):
                    dtype = self._casts.get(kind)
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
            if kept.generators_before:
                stack.enter_context(self._same_rng(kept))
            yield

    @contextlib.contextmanager
    def _same_rng(self, kept: Kept) -> Iterator[None]:
        with forked_rng(kept.generators_before):
            for device, state in kept.generators_before.items():
                if state is None:
                    raise CannotRerun("its random numbers were drawn inside a CUDA graph")
                target_of(device).set_generator_state(device, state)
            yield
            for device, state in kept.generators_after.items():
                if not torch.equal(target_of(device).generator_state(device), state):  # type: ignore[arg-type]
                    raise CannotRerun("another thread drew from its generator meanwhile")


def _gradients_of(
    roots: Sequence[Any], upstream: Sequence[Tensor | None], sources: Sequence[Tensor]
) -> Sequence[Tensor | None]:
    """The roots stand for the running node's outputs. The gradients have a history if its pass builds one."""
    given = {n: gradient for n, gradient in enumerate(upstream) if gradient is not None}
    given = {n: gradient for n, gradient in given.items() if getattr(roots[n], "requires_grad", False)}
    if not (given and sources):
        return [None] * len(sources)
    began, builds = engine.next_sequence_number(), torch.is_grad_enabled()
    found = torch.autograd.grad(
        [roots[n] for n in given], sources, [*given.values()], create_graph=builds, allow_unused=True
    )
    # A derivative may read its op's result, as tanh's does. That share belongs to the caller's tensor.
    for n in given if builds else ():
        engine.redirect_here([gradient for gradient in found if gradient is not None], roots[n], n, began)
    return found
