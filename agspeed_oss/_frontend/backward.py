"""Gives a compiled graph eager's behaviour in autograd, and says how each backward pass runs.

AOTAutograd makes one node of the whole graph, whose compiled backward serves the usual pass. Where the graph
has several results, each also gets a small node of its own, with edges to the results and inputs that it was
computed from. That node passes its gradient straight on, unless somebody is watching an earlier result.

The pass                                     is served by
the usual one                                the compiled backward
has a hook on a result, or asks for it       a compiled segment for each later result
has `create_graph=True`                      a rerun of forward in eager
follows one that freed other results' graph  a rerun of forward in eager
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._runtime.kept_inputs import Keeper, Kept
from agspeed_oss._support.record import GraphRecord
from agspeed_oss._torch import engine
from agspeed_oss._trace.results import Result

from .programs import Programs
from .rerun import CannotRerun, Rerun, gradients_of
from .session import Session

# If fewer than one call in so many has to run again, the others repay its second forward.
RARE_FROM = 8
LONGEST_EAGER_STRETCH = 256  # calls

_SECOND_TIME = (
    "Trying to backward through the graph a second time (or directly access saved tensors after they have "
    "already been freed). Specify retain_graph=True if you need to backward through the graph a second time."
)

_NOT_IN_PARTS = (
    "an output of an optimized model has a hook or was asked for, but several of its outputs lead to one "
    "custom function or tensor hook that may not be linear, and it would get their gradients one at a time. "
    "Wrap that function's `apply`, or the call of `register_hook`, in torch.compiler.disable"
)


@dataclass(slots=True)
class _Call:
    """It hangs on the graph's node."""

    kept: Kept | None
    is_hooked: bool  # as by a checkpoint, which gives out each saved tensor only once in a pass
    has_saved_tensors: bool
    freeing_passes: list[tuple[list[int], list[int]]] = field(default_factory=list)  # outputs, skipped edges

    @property
    def is_freed(self) -> bool:
        return self.has_saved_tensors and bool(self.freeing_passes)


class _CompiledResult(torch.autograd.Function):
    """Its edges lead to the result's place in the graph's node, to its parents, and to its inputs."""

    @staticmethod
    def forward(context: Any, result: Tensor, *_sources: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return result.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        return context.serve(context, gradient)


class Backward:
    def __init__(
        self,
        session: Session,
        record: GraphRecord,
        module: GraphModule,
        inputs: Sequence[Any],
        programs: Programs,
    ) -> None:
        self._session, self._record, self._programs = session, record, programs
        self._eager_until = self._eager_stretch = 0
        self._results: list[Result] = []
        if programs.backward_module is None:
            return
        traced, forward = programs.inputs, programs.forward_module
        self._keeper: Keeper | None = None
        self._inputs = len(inputs)
        if len(traced.mutated) == len(inputs) and not traced.reshapes_an_input:
            visible, saved = programs.visible_outputs or 0, programs.saved_inputs.memory
            self._keeper = Keeper(forward, visible, inputs, traced, saved)
            self._rerun = Rerun(module, forward, self._keeper, traced)
        tensors = [position for position, value in enumerate(inputs) if isinstance(value, Tensor)]
        self._edges = {position: edge for edge, position in enumerate(tensors)}
        self._results = programs.results.results
        self._rewritten = [result.position for result in self._results if result.position < len(inputs)]
        self._this_thread = threading.local()
        self._serve_result = torch.compiler.disable(self._backward_of_result)
        _torch.hide_from_dynamo(_CompiledResult.backward)
        _torch.intercept_node(traced, self._forward, self._backward)

    def with_result_nodes(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def run_and_attach(*inputs: Any) -> Any:
            sources = list(inputs)
            for position in self._rewritten:
                sources[position] = engine.with_history_of(inputs[position])
            outputs = run(*inputs)
            node, values = vars(self._this_thread).pop("node"), (*inputs, *outputs)
            with torch.enable_grad():
                for number, result in enumerate(self._results):
                    parents = (values[self._results[parent].position] for parent in result.parents)
                    tensor = values[result.position]
                    proxy = _CompiledResult.apply(tensor, *parents, *map(sources.__getitem__, result.inputs))
                    if own := proxy.grad_fn:
                        vars(own).update(
                            serve=self._serve_result, number=number, node=node, kept=node.call.kept
                        )
                        engine.adopt_history(tensor, proxy)
            return outputs

        return run_and_attach if self._results else run

    def is_better_in_eager(self) -> bool:
        """Whether the call that has just been counted is likely to need a rerun."""
        if self._record.calls > self._eager_until or self._session.observer:
            return False
        # A checkpoint must save the same tensors when it recomputes.
        if _torch.saved_tensor_hooks_are_active():
            return False
        self._record.calls_left_to_eager += 1
        return True

    def _forward(self, node: Any, inputs: Sequence[Any], own: Callable[..., Any]) -> Any:
        kept = self._keeper.before_forward(inputs) if self._keeper else None
        outputs = own(node, *inputs)
        if self._keeper and kept:
            kept.generators_after = self._keeper.generator_states()
        node.call = _Call(kept, _torch.saved_tensor_hooks_are_active(), bool(node.to_save))
        node.set_materialize_grads(not self._programs.inputs.are_plain)
        if self._results:
            self._this_thread.node = node
        return outputs

    def _backward(self, node: Any, gradients: list[Any], own: Callable[[], Any]) -> Sequence[Any]:
        call: _Call = node.call
        kept, is_freed = call.kept, call.is_freed
        present = [output for output, gradient in enumerate(gradients) if gradient is not None]
        this_pass = present, engine.skipped_edges() if self._results else []
        if is_freed and present and not self._is_still_possible(this_pass, call.freeing_passes):
            raise RuntimeError(_SECOND_TIME)
        if not engine.keeps_graph():
            call.kept = None
            call.freeing_passes.append(this_pass)
        if not present:
            return [None] * len(node.needs_input_grad)
        if is_freed or torch.is_grad_enabled():
            wanted = [position for position, is_wanted in enumerate(node.needs_input_grad) if is_wanted]
            values, sources = self._run_again(kept, {n: self._edges[n] for n in wanted}, {}, present)
            roots = self._programs.inputs.outputs_of_node(values[: self._inputs], values[self._inputs :])
            found = dict(zip(wanted, gradients_of(roots, gradients, sources), strict=True))
            return [*map(found.get, range(self._inputs))]
        if self._keeper and kept:
            self._keeper.note_backward(kept)
        del kept
        if self._programs.is_linear or not (self._results and self._keeper):
            return own()
        # Absent gradients were taken for zeros, but an input that they alone lead to gets none.
        reached = reduce(or_, (result.all_inputs for result in self._results_at(present)), 0)
        return [gradient if reached >> position & 1 else None for position, gradient in enumerate(own())]

    def _backward_of_result(self, own: Any, gradient: Tensor | None) -> Sequence[Tensor | None]:
        result, node, kept = self._results[own.number], own.node, own.kept
        call: _Call = node.call
        # The inputs stay for as long as a result that has not been differentiated does.
        call.kept = kept = call.kept or kept
        if not engine.keeps_graph():
            own.kept = None
        if gradient is None or not result.parents or not self._must_reach_parents(node):
            return gradient, *[None] * (len(result.parents) + len(result.inputs))
        is_usual = not (
            torch.is_grad_enabled() or call.is_freed or call.is_hooked or engine.is_batched(gradient)
        )
        if is_usual and self._keeper and self._programs.has_segment(own.number):
            return None, *self._programs.run_segment(own.number, [*_torch.saved_values_of(node), gradient])
        parents = {self._results[parent].position: edge for edge, parent in enumerate(result.parents, 1)}
        edges = {position: edge for edge, position in enumerate(result.inputs, 1 + len(parents))}
        values, sources = self._run_again(kept, edges, parents, None)
        return None, *gradients_of([values[result.position]], [gradient], sources)

    def _must_reach_parents(self, node: Any) -> bool:
        is_watched = engine.leads_to_a_watched_node(1, node)
        if self._programs.results.share_a_nonlinear_node:
            if is_watched:
                raise RuntimeError(_NOT_IN_PARTS)
            return False
        return is_watched or torch.is_grad_enabled()  # with `create_graph=True`, a later pass may ask

    def _is_still_possible(self, this_pass: Any, freeing_passes: Sequence[Any]) -> bool:
        """Whether eager would get by without the saved tensors that it has freed."""

        def nodes_run(outputs: list[int], skipped: list[int]) -> int:
            wanted = sum(1 << position for position, edge in self._edges.items() if edge not in skipped)
            return self._programs.results.nodes_run(self._results_at(outputs), wanted)

        return bool(self._results) and not any(
            nodes_run(*this_pass) & nodes_run(*earlier) for earlier in freeing_passes
        )

    def _results_at(self, outputs: Sequence[int]) -> list[Result]:
        """Those behind some outputs of the graph's node."""
        positions = self._programs.inputs.positions_of_outputs(self._inputs)
        return [result for result in self._results if any(result.position in positions[n] for n in outputs)]

    def _run_again(self, kept: Kept | None, *how: Any) -> tuple[list[Any], list[Tensor]]:
        if self._keeper is None:
            raise CannotRerun("it writes to inputs that overlap, or changes the shape of one")
        if kept is None:
            raise RuntimeError(_SECOND_TIME)
        self._record.reruns += 1
        # Nothing shows how eager's calls are differentiated, so ours are tried again, ever more seldom.
        if (calls := self._record.calls) > self._eager_until:
            is_rare = calls > self._eager_until + RARE_FROM or not self._eager_stretch
            self._eager_stretch = 1 if is_rare else min(2 * self._eager_stretch, LONGEST_EAGER_STRETCH)
            self._eager_until = calls + self._eager_stretch
        return self._rerun(kept, *how)
