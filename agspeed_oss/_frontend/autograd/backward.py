"""Gives a compiled graph eager's behaviour in autograd, and says how each backward pass runs.

AOTAutograd makes one node of the whole graph, whose compiled backward serves the usual pass. Where the graph
has several results, each also gets a small node of its own, with edges to the results and inputs that it was
computed from. That node passes its gradient on, to the graph's node or to its `branch_nodes`, unless:

the pass                                    and is served by
has a hook on an earlier result, or asks    a compiled segment for each later result
has `create_graph=True`                     a rerun of forward in eager
is under forward-mode AD or torch.func      a rerun of forward in eager
follows a write to a result that we saved   a rerun of forward in eager
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._frontend.programs import Programs
from agspeed_oss._torch.aot.interception import (
    hide_from_dynamo,
    intercept_node,
    saved_values_of,
    take_saved_values,
)
from agspeed_oss._torch.compat import engine
from agspeed_oss._trace.branches import Branches, branches_of
from agspeed_oss._trace.results import Result

from .branch_nodes import BranchNodes, hide_branches_from_dynamo
from .kept_inputs import Keeper, Kept
from .rerun import Rerun, RerunPolicy

_NOT_IN_PARTS = (
    "an output of an optimized model has a hook or was asked for, but several of its outputs lead to one "
    "custom function or tensor hook that may not be linear, and it would get their gradients one at a time. "
    "Wrap that function's `apply`, or the call of `register_hook`, in torch.compiler.disable"
)


@dataclass(slots=True)
class _Call:
    """The nodes of one call share this."""

    kept: Kept | None
    began: int  # no node of the call has a lower sequence number
    is_hooked: bool  # as by a checkpoint, which gives out each saved tensor only once in a pass
    outputs: Sequence[Tensor | None] = ()  # with subclasses, an absent gradient must be zeros like its output
    branches: BranchNodes | None = None
    is_released: bool = False  # with branches, whether a pass has arranged to let go of `kept`
    looked_in: int = -1  # the last pass that looked for writes to saved results
    is_stale: bool = False  # whether it found one


class _CompiledResult(torch.autograd.Function):
    """Its edges lead to its parents, to its inputs, and then onward to the compiled backward."""

    @staticmethod
    def forward(context: Any, result: list[Tensor], *_sources: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        return result[0].detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> Any:
        return None, *context.serve(context, gradient)


class Backward:
    """It adds the nodes to each call of one graph, and serves their backward passes."""

    def __init__(
        self, module: GraphModule, inputs: Sequence[Any], programs: Programs, policy: RerunPolicy
    ) -> None:
        traced, forward = programs.inputs, programs.forward_module
        self._programs, self._inputs, self._policy = programs, len(inputs), policy
        self._keeper = None
        if len(traced.mutated) == len(inputs) and not traced.reshapes_an_input:
            visible, saved = programs.visible_outputs or 0, programs.saved_inputs.memory
            self._keeper = Keeper(forward, visible, inputs, traced, saved)
        self._rerun = Rerun(module, forward, self._keeper, traced, policy)
        tensors = [position for position, value in enumerate(inputs) if isinstance(value, Tensor)]
        self._edges = {position: edge for edge, position in enumerate(tensors)}

        self._results = programs.results.results
        bases = programs.results.bases_of(traced.views_of_hidden_bases(len(inputs))) if self._keeper else []
        # A view comes after its base, and a result after its parents.
        self._in_order = sorted([*bases, *self._results], key=lambda result: result.number)
        self._rewritten = [result.position for result in self._results if result.position < len(inputs)]
        self._gradients = {place: n for n, place in enumerate(traced.places_of_gradients(len(inputs)))}
        self._views = traced.views_of_outputs(len(inputs))
        self._branches = self._plan_branches()
        takes_no_objects = all(isinstance(value, Tensor | int | torch.SymInt) for value in inputs)
        self._bare = programs.as_bare_node() if takes_no_objects else None

        self._this_thread = threading.local()
        self._serve_result = torch.compiler.disable(self._backward_of_result)
        hide_from_dynamo(_CompiledResult.backward)
        hide_branches_from_dynamo()
        intercept_node(traced, self._forward, self._backward)

    def _plan_branches(self) -> Branches | None:
        """Each gradient that backward takes must be a result's, since only its node can hand it over."""
        programs, places = self._programs, {(r.position, r.is_base) for r in self._in_order}
        is_possible = (
            self._keeper
            and programs.can_run_in_parts
            and places.issuperset(self._gradients)
            and len(self._gradients) == len(programs.gradient_positions)
        )
        return branches_of(programs.backward_module) if is_possible and programs.backward_module else None

    # Forward

    @property
    def may_become_native(self) -> bool:
        """The native node keeps only the inputs and copies of them, and gives no result a node of its own."""
        is_simple = self._keeper is not None and self._keeper.needs_only_inputs and not self._results
        return is_simple and self._programs.is_linear and len(self._edges) == self._inputs

    def as_native_node(self) -> Callable[..., Any] | None:
        assert self._keeper
        rerun = torch.compiler.disable(self._rerun.for_native_node)
        return self._programs.as_native_node(self._keeper.copied, rerun)

    def around(self, run: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps AOTAutograd's `run`, so that each result gets its node."""

        def run_and_attach(*inputs: Any) -> Any:
            sources = list(inputs)
            for position in self._rewritten:
                sources[position] = engine.with_history_of(inputs[position])
            # A write to a view gives its base a history that leads to the graph's node, past the branches.
            self._this_thread.has_branches = self._branches and all(
                _torch.base_of(inputs[position]) is inputs[position] for position in self._rewritten
            )
            values = [*inputs, *run(*inputs)]
            node, saved = vars(self._this_thread).pop("call")
            with torch.enable_grad():
                self._attach(node, saved, sources, values)
            return values[len(inputs) :]

        return run_and_attach if self._results else run

    def _forward(self, node: Any, inputs: Sequence[Any], own: Callable[..., Any]) -> Any:
        began = engine.next_sequence_number() - 1
        kept = self._keeper.before_forward(inputs) if self._keeper else None
        outputs = (self._bare.forward if self._bare else own)(node, *inputs)
        if self._keeper and kept:
            self._keeper.after_forward(kept, outputs)
        node.call = _Call(kept, began, _torch.saved_tensor_hooks_are_active())
        node.set_materialize_grads(False)
        if not self._programs.inputs.are_plain:
            node.call.outputs = [x.detach() if isinstance(x, Tensor) else None for x in outputs]
        if self._results:
            has_branches = vars(self._this_thread).pop("has_branches", False)
            saved = take_saved_values(node, outputs) if has_branches else None
            self._this_thread.call = node, saved
        return outputs

    def _attach(self, node: Any, saved: list[Any] | None, inputs: list[Any], values: list[Any]) -> None:
        call: _Call = node.call
        if self._branches and saved is not None:
            call.branches = BranchNodes(self._branches, self._programs, inputs, saved)
            handles, node = call.branches.take_handles(), None
        for result in self._in_order:
            output = self._gradients.get((result.position, result.is_base)) if call.branches else None
            if call.branches and result.position in self._views and not result.is_base:
                source = values[self._views[result.position]]
                values[result.position] = engine.view_anew(values[result.position], source)
            tensor = result.tensor_among(values)
            parents = (values[self._results[parent].position] for parent in result.parents)
            onward = [tensor] if output is None else handles[output]
            proxy = _CompiledResult.apply(
                [tensor], *parents, *map(inputs.__getitem__, result.inputs), *onward
            )
            if own := proxy.grad_fn:
                vars(own).update(serve=self._serve_result, result=result, output=output, call=call, node=node)
                engine.adopt_history(tensor, proxy)
                if call.branches and output is not None:
                    call.branches.outputs[output] = weakref.ref(own)

    # Backward

    def _backward(self, node: Any, gradients: list[Any], own: Callable[[list[Any]], Any]) -> Sequence[Any]:
        """Serves the graph's own node."""
        call: _Call = node.call
        present = [output for output, gradient in enumerate(gradients) if gradient is not None]
        is_rerun = bool(present) and self._needs_a_rerun(call)
        kept = call.kept if is_rerun else None
        if present and not is_rerun:
            self._fill_with_zeros(gradients, call.outputs)
        if not engine.keeps_graph():
            call.kept, call.outputs = None, ()
        if not present:
            return [None] * len(node.needs_input_grad)
        if is_rerun:
            edges = {n: self._edges[n] for n, is_wanted in enumerate(node.needs_input_grad) if is_wanted}
            found = dict(zip(edges, self._rerun.whole(kept, edges, gradients), strict=True))
            return [*map(found.get, range(self._inputs))]
        if self._bare and self._bare.can_differentiate(gradients):
            own = partial(self._bare.backward, node)
        takes_zeros = not (self._programs.is_linear and self._programs.inputs.are_plain)
        if not (takes_zeros and self._results and self._keeper):
            return own(gradients)
        # Absent gradients were taken for zeros, but an input that they alone lead to gets none.
        positions = self._programs.inputs.positions_of_outputs(self._inputs)
        reached = self._programs.results.inputs_reached_from({p for n in present for p in positions[n]})
        return [gradient if position in reached else None for position, gradient in enumerate(own(gradients))]

    @staticmethod
    def _fill_with_zeros(gradients: list[Any], outputs: Sequence[Tensor | None]) -> None:
        for number, output in enumerate(outputs):
            if gradients[number] is None and output is not None:
                gradients[number] = torch.zeros_like(output)

    def _backward_of_result(self, own: Any, gradient: Tensor | None) -> Sequence[Tensor | None]:
        result: Result = own.result
        call: _Call = own.call
        direct = None if gradient is None else self._served_alone(own, gradient)
        onward: list[Tensor | None] = [None] * (len(own.next_functions) - len(result.parents + result.inputs))
        passed = gradient if direct is None else None
        if call.branches and own.output is not None:
            call.branches.leave(own.output, passed)
        else:
            onward[0] = passed
        if call.branches and not engine.keeps_graph():
            vars(own).pop("kept", None)
            if not call.is_released:
                self._release_inputs(call, call.branches)
        return *(direct or [None] * len(result.parents + result.inputs)), *onward

    def _served_alone(self, own: Any, gradient: Tensor) -> Sequence[Tensor | None] | None:
        """Returns the gradients of a result's parents and inputs, or None if the whole backward will."""
        result: Result = own.result
        call: _Call = own.call
        goes_on = any(node and engine.will_run(node) for node, _ in own.next_functions[: len(result.parents)])
        is_watched = goes_on and engine.leads_to_a_watched_node(call.began)
        if self._programs.results.share_a_nonlinear_node:
            if is_watched:
                raise RuntimeError(_NOT_IN_PARTS)
            return None
        is_plain = _torch.is_plain_tensor(gradient) and not engine.is_batched(gradient)
        is_usual = not self._needs_a_rerun(call)
        if is_usual and not is_watched and (is_plain or not call.branches):
            return None
        has_segment = self._keeper and not result.is_base and self._programs.has_segment(result.number)
        if is_usual and is_plain and has_segment and not call.is_hooked:
            saved = (
                call.branches.saved_for(self._programs.read_by_segment(result.number), own.output)
                if call.branches
                else saved_values_of(own.node)
            )
            self._policy.note_segment()
            return self._programs.run_segment(result.number, [*saved, gradient])
        parents = [self._results[parent].position for parent in result.parents]
        return self._rerun.segment(call.kept or vars(own).get("kept"), result, parents, gradient)

    def _needs_a_rerun(self, call: _Call) -> bool:
        if self._keeper and call.kept and call.looked_in != (running := engine.running_pass()):
            call.looked_in, call.is_stale = running, self._keeper.note_backward(call.kept)
        return torch.is_grad_enabled() or call.is_stale or engine.is_transformed()

    @staticmethod
    def _release_inputs(call: _Call, branches: BranchNodes) -> None:
        """When this pass ends, only a result that it has left whole may yet need a rerun."""
        kept, intact = call.kept, branches.intact_outputs()

        def release() -> None:
            call.kept = None
            for node in intact:
                node.kept = kept

        call.is_released = True
        engine.after_this_pass(release)
