"""Keeps a call's inputs and generator states, in case its forward must run again.

Most training never asks for that, and must not pay. So an input is kept by reference, with its version,
unless there is reason to think that it will be overwritten before backward. None keeps its history, which the
edges of the call's node have.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import leaves
from agspeed_oss._compiler.target import TARGETS, target_of
from agspeed_oss._ops.rng import is_rng_op
from agspeed_oss._torch.aot.interception import belongs_to_a_module, versions_of
from agspeed_oss._torch.aot.tracing import TracedInputs

# An input is cheap to copy up to the larger of these.
LEAST_ALLOWANCE = 4 << 20  # bytes
SHARE_OF_SAVED = 1 / 16
SAMPLED_FROM, SAMPLES = 1 << 14, 256  # elements; they show a write that no version counts

States = dict[torch.device, Tensor | None]


@dataclass(slots=True)
class Kept:
    inputs: list[Any]
    versions: Sequence[int]
    samples: dict[int, Tensor]
    generators_before: States
    generators_after: States
    results: Sequence[tuple[Tensor, int, Tensor | None]] = ()  # exposed ones, with a version and a sample
    holder: Any = None  # under hooks on saved tensors, it has the inputs that belong to no module
    originals: dict[int, Tensor] = field(default_factory=dict)  # copies of the data that eager saves


class Keeper:
    """It keeps the inputs of one graph's calls, and knows them by position."""

    def __init__(
        self,
        forward: GraphModule,
        visible: int,
        inputs: Sequence[Any],
        traced: TracedInputs,
        saved_by_eager: Collection[str],
    ) -> None:
        outputs = list(leaves(forward.graph.output_node().args))
        saved = {_torch.memory_owner(node) for node in outputs[visible:] if isinstance(node, Node)}
        activations = sum(_torch.example_bytes(node) for node in saved if node.op != "placeholder")
        allowance = max(LEAST_ALLOWANCE, SHARE_OF_SAVED * activations)
        # The parts of a tensor subclass are inputs by themselves, so positions then say nothing about nodes.
        self._nodes = forward.graph.find_nodes(op="placeholder")[-len(inputs) :] if traced.are_plain else None
        self._outputs = outputs[:visible]
        # We save these results and eager does not, so the caller may write to them. A copy would cost every
        # call.
        owners = (_torch.memory_owner(node) if isinstance(node, Node) else None for node in self._outputs)
        self._exposed = [
            n
            for n, owner in enumerate(owners)
            if traced.are_plain
            and owner in saved
            and owner.op != "placeholder"
            and owner.name not in saved_by_eager
        ]

        self._tensors = [n for n, value in enumerate(inputs) if isinstance(value, Tensor)]
        self._passing = [n for n in self._tensors if not belongs_to_a_module(inputs[n])]
        written = {n for n in self._tensors if traced.mutated[n]}
        # The old value of a running statistic goes only into the new one.
        self._copied = {n for n in self._read_for(range(visible)) if n in written}
        self._ignored = written - self._copied
        unsaved = [
            n
            for n in self._passing
            if n not in written and not (self._nodes and self._nodes[n].name in saved_by_eager)
        ]
        # Data on the host may be refilled through NumPy, which no version shows.
        data = [n for n in unsaved if inputs[n].is_leaf and _is_on_the_host(inputs[n]) and self._nodes]
        self._copied |= {n for n in data if _bytes(inputs[n]) <= allowance}
        self._sampled = [n for n in data if n not in self._copied]
        self._suspects = [n for n in unsaved if n not in self._copied]
        # Eager's backward reads such data as it is by then, beside activations that came from its old values.
        self._saved_data = [
            n
            for n in set(self._passing) - written - set(unsaved)
            if inputs[n].is_leaf and _is_on_the_host(inputs[n]) and _bytes(inputs[n]) <= allowance
        ]

        nodes = forward.graph.nodes
        uses_rng = _torch.has_opaque_ops(forward) or any(map(is_rng_op, nodes))
        devices = {getattr(value, "device", None) for node in nodes for value in leaves(node.meta.get("val"))}
        self._devices = [device for device in devices if uses_rng and device and device.type in TARGETS]

    @property
    def needs_only_references(self) -> bool:
        """It is true if the inputs and their versions are all that a call ever has to keep."""
        return not (self._copied or self._sampled or self._suspects or self._exposed or self._devices)

    def before_forward(self, inputs: Sequence[Any]) -> Kept:
        kept, is_hooked = list(inputs), _torch.saved_tensor_hooks_are_active()
        for n in self._tensors:
            kept[n] = kept[n].detach()
        for n in self._copied:
            kept[n] = kept[n].clone()
        versions = versions_of([kept[n] for n in self._tensors])
        samples = {} if is_hooked else {n: _sample(kept[n]) for n in self._sampled}
        holder = None
        if is_hooked and self._passing:  # a checkpoint, or offloading, must see every activation that is kept
            with torch.enable_grad():
                anchor = torch.empty(0, device="cpu", requires_grad=True)
                holder = _Holder.apply(anchor, *(kept[n] for n in self._passing))
            for n in self._passing:
                kept[n] = None
        originals = {} if is_hooked else {n: kept[n].clone() for n in self._saved_data}
        return Kept(kept, versions, samples, self.generator_states(), {}, holder=holder, originals=originals)

    def after_forward(self, kept: Kept, outputs: Sequence[Any]) -> None:
        kept.generators_after = self.generator_states()
        if self._exposed and not _torch.saved_tensor_hooks_are_active():
            results = [outputs[n].detach() for n in self._exposed if isinstance(outputs[n], Tensor)]
            samples = (_sample(result) if _is_on_the_host(result) else None for result in results)
            kept.results = [*zip(results, versions_of(results), samples, strict=True)]

    def generator_states(self) -> States:
        return {device: target_of(device).generator_state(device) for device in self._devices}

    def note_backward(self, kept: Kept) -> bool:
        """Returns whether the caller has written to a result that the compiled backward reads.

        An input that the caller has overwritten by now, as in `x += f(x)`, is copied in later calls.
        """
        if self._suspects and kept.holder is None and (changed := self._changed(kept, self._suspects)):
            self._copied = self._copied.union(changed)
            self._suspects = [n for n in self._suspects if n not in changed]
        return any(
            versions_of([result]) != [version] or not (sample is None or sample.equal(_sample(result)))
            for result, version, sample in kept.results
        )

    def inputs_of(self, kept: Kept, outputs: Collection[int]) -> list[Any]:
        """Returns the inputs as forward found them, for a run in which only these outputs matter."""
        if kept.holder is not None:  # a checkpoint gives each tensor out only once
            versions = dict(zip(self._tensors, kept.versions, strict=True))
            for n, tensor in zip(self._passing, kept.holder.grad_fn.saved_tensors, strict=True):
                kept.inputs[n] = tensor.detach()
                (versions[n],) = versions_of([kept.inputs[n]])
            kept.holder, kept.versions = None, list(versions.values())
        read = self._read_for(outputs)
        if changed := self._changed(kept, [n for n in read if n not in self._ignored]):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {list(kept.inputs[changed[0]].shape)}, since an optimized "
                "model read it"
            )
        return list(kept.inputs)

    def _read_for(self, outputs: Collection[int]) -> list[int]:
        if not self._nodes:
            return self._tensors
        needed = _torch.needed_for((self._outputs[n] for n in outputs), self._nodes[0].graph)
        return [n for n in self._tensors if self._nodes[n] in needed]

    def _changed(self, kept: Kept, among: Sequence[int]) -> list[int]:
        before = dict(zip(self._tensors, kept.versions, strict=True))
        refilled = {n for n, sample in kept.samples.items() if not sample.equal(_sample(kept.inputs[n]))}
        now = versions_of([kept.inputs[n] for n in among])
        return [n for n, version in zip(among, now, strict=True) if version != before[n] or n in refilled]


def _sample(tensor: Tensor) -> Tensor:
    """Returns some elements as bytes, so that a NaN equals itself."""
    step = 1 if tensor.numel() < SAMPLED_FROM else tensor.numel() // SAMPLES | 1
    flat = (
        tensor.view(-1)[::step]
        if tensor.is_contiguous()
        else tensor.take(torch.arange(0, tensor.numel(), step, device="cpu"))
    )
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _is_on_the_host(tensor: Tensor) -> bool:
    """NumPy can write to a tensor on the host."""
    target = TARGETS.get(tensor.device.type)
    return bool(target and target.is_host) and tensor.layout is torch.strided


def _bytes(tensor: Tensor) -> int:
    return _torch.example_size_of(tensor.numel()) * tensor.itemsize


class _Holder(torch.autograd.Function):
    """It is never differentiated, and only shows tensors to the hooks."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        context.save_for_backward(*tensors)
        return anchor.detach()
