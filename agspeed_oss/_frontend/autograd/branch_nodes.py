"""Gives each branch of a call's backward its own autograd node, in place of one for the whole.

Each holds its branch's saved tensors and has edges to its inputs, so the engine visits and frees what it
would in eager. The work is not split: the outputs' nodes leave their gradients here, and the first branch to
run gives them all to one compiled backward.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._frontend.programs import Programs
from agspeed_oss._torch.compat import engine
from agspeed_oss._trace.branches import Branches


class _CompiledBranch(torch.autograd.Function):
    """Its edges lead to further branches, and then to its inputs. Nothing flows through its own output."""

    @staticmethod
    def forward(context: Any, saved: Sequence[Tensor], *sources: Tensor) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(*saved)
        return sources[0].new_empty(0)

    @staticmethod
    def backward(context: Any, _: None) -> Any:
        return None, *context.nodes.serve(context.number)


@dataclass
class _Pass:
    """It holds what one backward pass has brought so far. Outputs and inputs are known by their order."""

    arrived: set[int] = field(default_factory=set)
    pending: dict[int, Tensor] = field(default_factory=dict)
    found: dict[int, Tensor] = field(default_factory=dict)


class BranchNodes:
    """The nodes hold it, so it refers to them weakly."""

    def __init__(self, plan: Branches, programs: Programs, inputs: Sequence[Any], saved: list[Any]) -> None:
        """`saved` is what backward takes ahead of its gradients."""
        self._plan, self._programs = plan, programs
        self._passes: dict[int, _Pass] = {}
        self._freed: set[int] = set()
        self._without_data = programs.without_data(saved)
        self.outputs: dict[int, weakref.ref[Any]] = {}  # their nodes, as the caller adds them
        self._handles = list[Tensor]()
        for number, branch in enumerate(plan.branches):
            sources = [*(self._handles[n] for n in branch.further), *(inputs[n] for n in branch.inputs)]
            self._handles.append(_CompiledBranch.apply([saved[n] for n in branch.saved], *sources))
            vars(self._handles[-1].grad_fn).update(nodes=self, number=number)
        self._nodes: list[weakref.ref[Any]] = [weakref.ref(handle.grad_fn) for handle in self._handles]

    def take_handles(self) -> list[list[Tensor]]:
        """Returns, for each output, tensors whose edges lead to its first branches."""
        handles, self._handles = self._handles, []
        return [[handles[number] for number in first] for first in self._plan.first]

    def leave(self, output: int, gradient: Tensor | None) -> None:
        """Each output's node calls this when it runs."""
        this_pass = self._this_pass()
        this_pass.arrived.add(output)
        if gradient is not None:
            this_pass.pending[output] = gradient

    def intact_outputs(self) -> list[Any]:
        """Returns the nodes of the outputs that this pass leaves out, and whose saved tensors survive it."""
        spent = set[int]().union(
            *(
                branch.sources
                for number, branch in enumerate(self._plan.branches)
                if branch.saved and self._will_run(self._nodes[number])
            )
        )
        idle = (known for output, known in self.outputs.items() if output not in spent)
        return [node for known in idle if (node := known()) and not self._will_run(known)]

    def saved_for(self, wanted: Sequence[int], source: int | None) -> list[Any]:
        """Returns backward's first inputs, with the data of those at the `wanted` positions."""
        saved, missing = list(self._without_data), set(wanted)
        for number, branch in enumerate(self._plan.branches):
            is_ours = source is None or source in branch.sources
            if is_ours and number not in self._freed and missing.intersection(branch.saved):
                missing.difference_update(self._unpack(number, saved))
        if missing:
            raise RuntimeError(engine.SECOND_TIME)
        return saved

    def serve(self, number: int) -> list[Tensor | None]:
        """Each branch's node calls this when it runs."""
        branch, this_pass = self._plan.branches[number], self._this_pass()
        if not branch.sources.isdisjoint(this_pass.pending):
            self._run_backward(this_pass)
        if not engine.keeps_graph():
            self._freed.add(number)
        gradients = [this_pass.found.pop(position, None) for position in branch.inputs]
        return [*[None] * len(branch.further), *gradients]

    def _this_pass(self) -> _Pass:
        if (running := engine.running_pass()) not in self._passes:
            self._passes[running] = _Pass()
            engine.after_this_pass(lambda: self._passes.pop(running))
        return self._passes[running]

    def _run_backward(self, this_pass: _Pass) -> None:
        given, this_pass.pending = this_pass.pending, {}
        # With several devices, a gradient may come after a branch has run. It then needs a run of its own.
        late = (node for output, node in self.outputs.items() if output not in this_pass.arrived)
        is_last = not any(map(self._will_run, late))
        inputs, unwanted = list(self._without_data), list[int]()
        for number, branch in enumerate(self._plan.branches):
            if branch.sources.isdisjoint(given):
                continue
            if not self._will_run(self._nodes[number]):
                unwanted += branch.inputs
            elif self._unpack(number, inputs) and is_last:
                self._nodes[number]().maybe_clear_saved_tensors()  # type: ignore[union-attr]
        inputs += (given.pop(output, None) for output in range(len(self._plan.first)))
        for position, gradient in enumerate(self._programs.run_backward(inputs, tuple(unwanted))):
            if gradient is not None:
                earlier = this_pass.found.get(position)
                this_pass.found[position] = gradient if earlier is None else earlier + gradient

    def _unpack(self, number: int, into: list[Any]) -> Sequence[int]:
        """Returns the positions that it has filled."""
        positions, node = self._plan.branches[number].saved, self._nodes[number]()
        if not (positions and node):
            return ()
        for position, tensor in zip(positions, node.saved_tensors, strict=True):
            into[position] = tensor
        return positions

    @staticmethod
    def _will_run(known: weakref.ref[Any]) -> bool:
        return (node := known()) is not None and engine.will_run(node)


@functools.cache
def hide_branches_from_dynamo() -> None:
    """A backward may run inside a function that Dynamo watches. Importing Dynamo is slow, so this waits."""
    _CompiledBranch.backward = staticmethod(torch.compiler.disable(_CompiledBranch.backward))  # type: ignore[method-assign]
