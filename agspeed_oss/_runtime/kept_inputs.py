"""What a call keeps beyond its saved tensors, in case its forward must run again for a second derivative.

Most training never asks for one, and must not pay. Parameters, and inputs that backward reads, are alive
anyway. The rest is kept within a small allowance. Beyond that, an input is used if somebody still has it.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves

from .draws import draws_in

LEAST_ALLOWANCE = 4 << 20  # bytes
SHARE_OF_SAVED = 1 / 64


class NotKept(RuntimeError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"a second derivative needs {what}, which this call of the optimized model did not keep. "
            "Call agspeed_oss.restore(model) before the forward pass that is differentiated twice"
        )


class Keeping:
    """What one graph's calls keep. Inputs are known by position."""

    def __init__(
        self, forward: GraphModule, visible: int, inputs: Sequence[Any], written: list[bool]
    ) -> None:
        lasting = {n for n, value in enumerate(inputs) if _torch.belongs_to_a_module(value)}
        names = forward.graph.find_nodes(op="placeholder")[-len(inputs) :]
        outputs = list(leaves(forward.graph.output_node().args))
        saved = {_torch.memory_owner(node) for node in outputs[visible:] if isinstance(node, Node)}
        needed = _torch.needed_for(outputs[:visible], forward.graph)

        self.tensors = [n for n, value in enumerate(inputs) if isinstance(value, Tensor)]
        self.unwritten = [n for n in self.tensors if not written[n]]
        self.passing = [n for n in self.unwritten if n not in lasting]
        # The old value of a running statistic is not needed: it goes only into the new one.
        self.copied = [
            n for n in self.tensors if written[n] and (names[n] in needed or inputs[n].requires_grad)
        ]
        self.overwritten = [
            n for n in self.tensors if written[n] and n not in lasting and n not in self.copied
        ]
        self.saved_as: dict[int, int] | None = None  # places among the saved tensors, as a call has shown

        draws = [node for node in draws_in(forward) if node not in saved]
        extras = [*draws, *(names[n] for n in self.copied)]
        extras += [names[n] for n in self.passing if names[n] not in saved]
        activations = sum(_torch.example_bytes(node) for node in saved if node.op != "placeholder")
        allowance, costly = max(LEAST_ALLOWANCE, SHARE_OF_SAVED * activations), set[Node]()
        for node in sorted(extras, key=_torch.example_bytes):
            if (allowance := allowance - _torch.example_bytes(node)) < 0:
                costly.add(node)
        self.costly = {n for n in self.tensors if names[n] in costly}
        self.affords_draws = costly.isdisjoint(draws)

    def before_forward(self, inputs: Sequence[Any], spares_memory: bool) -> Kept:
        kept = Kept(list(inputs), self.costly if spares_memory else set())
        for n in self.copied:
            with torch.enable_grad():
                kept.inputs[n] = None if n in kept.spared else inputs[n].clone()
        for n in self.overwritten:
            kept.inputs[n] = inputs[n].detach()
        return kept

    def after_forward(self, kept: Kept, saved: Sequence[Any]) -> None:
        inputs = kept.inputs
        if self.saved_as is None:
            places = {id(tensor): place for place, tensor in enumerate(saved)}
            self.saved_as = {n: places[id(inputs[n])] for n in self.passing if id(inputs[n]) in places}
        kept.versions = _torch.versions_of([inputs[n] for n in self.unwritten])
        # Under hooks, as of a checkpoint, no activation may be held on to. They see all that is kept.
        is_hooked, apart = _torch.saved_tensor_hooks_are_active(), {}
        for n in self.passing:
            # Some versions of torch save a view without its history.
            if (place := self.saved_as.get(n)) is not None and saved[place] is inputs[n]:
                kept.saved_as[n], inputs[n] = place, None
            elif is_hooked:
                apart[n], inputs[n] = inputs[n], None
            elif n in kept.spared:
                inputs[n] = weakref.ref(inputs[n])
            elif not inputs[n].requires_grad:  # after `x += f(x)`, holding `x` itself would be a cycle
                inputs[n] = inputs[n].detach()
            elif inputs[n].grad_fn is not None:
                apart[n], inputs[n] = inputs[n], inputs[n].detach()
        if apart and is_hooked:
            kept.apart, kept.holder = list(apart), _hold(*apart.values())
        elif apart:
            with saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
                kept.apart, kept.holder = list(apart), _hold(*apart.values())

    def inputs_of(self, kept: Kept, saved: Sequence[Tensor]) -> list[Any]:
        """As forward found them, with their history."""
        inputs: list[Any] = [each() if isinstance(each, weakref.ref) else each for each in kept.inputs]
        for n, version in zip(self.unwritten, kept.versions, strict=True):
            if inputs[n] is not None and _torch.versions_of([inputs[n]]) != [version]:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace "
                    f"operation: a tensor of shape {list(inputs[n].shape)}, since an optimized model read it"
                )
        for n, place in kept.saved_as.items():
            inputs[n] = saved[place]
        for n, tensor in zip(
            kept.apart, kept.holder.grad_fn.saved_tensors if kept.apart else (), strict=True
        ):
            inputs[n] = tensor
        if any(inputs[n] is None for n in self.tensors):
            raise NotKept("a large input")
        return inputs


@dataclass(slots=True)
class Kept:
    inputs: list[Any]
    spared: set[int]
    versions: Sequence[int] = ()
    saved_as: dict[int, int] = field(default_factory=dict)
    apart: Sequence[int] = ()  # the inputs that `holder` has
    holder: Any = None
    draws: Sequence[Tensor] = ()


class _Holder(torch.autograd.Function):
    """Never differentiated. Autograd keeps a saved tensor's history apart from its data."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return anchor.detach()


def _hold(*tensors: Tensor) -> Tensor:
    with torch.enable_grad():
        return _Holder.apply(torch.empty(0, device="cpu", requires_grad=True), *tensors)
