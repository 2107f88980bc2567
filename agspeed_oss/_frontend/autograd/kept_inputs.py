"""Keeps a call's inputs and generator states, in case its forward must run again.

Most training never asks for that, and must not pay. So an input is kept by reference, with its version,
unless there is reason to think that it will be overwritten before backward. None keeps its history, which the
edges of the call's node have.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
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
SAMPLED_FROM, SAMPLES = 1 << 14, 256  # elements; they show most writes to a result that no version counts

States = dict[torch.device, Tensor | None]


class Keep(Enum):
    """What a call keeps of one input. A *batch* is data on the host, which NumPy may refill unseen."""

    REFERENCE = auto()  # a module's tensor, or an activation that eager saves
    UNCHECKED = auto()  # a reference to a running statistic, whose old value goes only into the new one
    WATCHED = auto()  # a reference to an activation that eager does not save, and so may be overwritten
    COPY = auto()  # of an input that forward writes to, or of a batch that eager does not save
    BOTH = auto()  # a reference and a copy, of a batch that eager's backward may read
    CHECKSUM = auto()  # and a reference, of a batch that is too large to copy


@dataclass(slots=True)
class Kept:
    inputs: list[Any]
    versions: dict[int, int]
    originals: dict[int, Tensor]  # the copies, where both are kept
    weights: tuple[Any, int] | None = None  # a snapshot, with the inputs and versions that are missing above
    checksums: dict[int, Tensor] = field(default_factory=dict)
    generators_before: States = field(default_factory=dict)
    generators_after: States = field(default_factory=dict)
    results: Sequence[tuple[Tensor, int, Tensor | None]] = ()  # exposed ones, with a version and a sample
    holder: Any = None  # under hooks on saved tensors, it has the originals, and the inputs of no module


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
        read = set(self._read_for(range(visible)))

        def policy(n: int) -> Keep:
            if traced.mutated[n]:
                return Keep.COPY if n in read else Keep.UNCHECKED
            if belongs_to_a_module(inputs[n]):
                return Keep.REFERENCE
            is_saved = self._nodes and self._nodes[n].name in saved_by_eager
            if not _is_a_batch(inputs[n]):
                return Keep.REFERENCE if is_saved else Keep.WATCHED
            if _bytes(inputs[n]) > allowance:
                return Keep.CHECKSUM
            return Keep.BOTH if is_saved or not self._nodes else Keep.COPY

        self._set_policies({n: policy(n) for n in self._tensors})
        self._backward_passes = 0
        owned = {*self._tensors} - {*self._passing, *self.copied}
        self._weights = [n for n in sorted(owned) if _torch.is_plain_tensor(inputs[n])]
        self._others = sorted({*self._tensors} - {*self._weights})
        self._take_snapshot = torch.classes.agspeed_executor.Snapshot.take

        nodes = forward.graph.nodes
        uses_rng = _torch.has_opaque_ops(forward) or any(map(is_rng_op, nodes))
        devices = {getattr(value, "device", None) for node in nodes for value in leaves(node.meta.get("val"))}
        self._generators = {d: target_of(d) for d in devices if uses_rng and d and d.type in TARGETS}

    def _set_policies(self, policies: dict[int, Keep]) -> None:
        """They seldom change, so no call has to look through them."""

        def kept_as(*kinds: Keep) -> list[int]:
            return [n for n, policy in policies.items() if policy in kinds]

        self._policies = policies
        self.copied, self._summed = kept_as(Keep.COPY, Keep.BOTH), kept_as(Keep.CHECKSUM)
        self._watched = kept_as(Keep.WATCHED, Keep.CHECKSUM, Keep.BOTH)
        self._may_change = bool(kept_as(Keep.WATCHED, Keep.CHECKSUM))

    @property
    def needs_only_inputs(self) -> bool:
        """It is true if the inputs, their versions and copies of `copied` are all that any call keeps."""
        return not (self._may_change or self._exposed or self._generators)

    def before_forward(self, inputs: Sequence[Any]) -> Kept:
        values = list(inputs)
        for n in self._weights:
            values[n] = None
        for n in self._others:
            values[n] = values[n].detach()
        kept = _kept(values, self._others, versions_of([values[n] for n in self._others]))
        kept.weights = self._take_snapshot([inputs[n] for n in self._weights])
        for n in self.copied:
            self._add_copy(kept, n, values[n].clone())
        for n in self._summed:
            if not _torch.is_fake(values[n]):
                kept.checksums[n] = _checksums(values[n])
        self._note_generators(kept.generators_before)
        # A checkpoint, or offloading, must see every activation that is kept.
        if self._passing and _torch.saved_tensor_hooks_are_active():
            with torch.enable_grad():
                anchor = torch.empty(0, device="cpu", requires_grad=True)
                kept.holder = _Holder.apply(anchor, *(held[n] for held, n in self._held_by_hooks(kept)))
            for held, n in self._held_by_hooks(kept):
                held[n] = None
        return kept

    def from_native_node(self, inputs: list[Tensor], versions: list[int], copies: list[Tensor]) -> Kept:
        kept = _kept(list(inputs), self._tensors, versions)
        for n, copy in zip(self.copied, copies, strict=True):
            self._add_copy(kept, n, copy)
        return kept

    def _add_copy(self, kept: Kept, n: int, copy: Tensor) -> None:
        if self._policies[n] is Keep.BOTH:
            kept.originals[n] = copy
        else:
            kept.inputs[n], (kept.versions[n],) = copy, versions_of([copy])

    def after_forward(self, kept: Kept, outputs: Sequence[Any]) -> None:
        self._note_generators(kept.generators_after)
        if self._exposed and not _torch.saved_tensor_hooks_are_active():
            results = [outputs[n].detach() for n in self._exposed if isinstance(outputs[n], Tensor)]
            samples = (_sample(result) if _is_on_the_host(result) else None for result in results)
            kept.results = [*zip(results, versions_of(results), samples, strict=True)]

    def _note_generators(self, states: States) -> None:
        for device, target in self._generators.items():
            states[device] = target.generator_state(device)

    def note_backward(self, kept: Kept) -> bool:
        """Returns whether the caller has written to a result that the compiled backward reads.

        An input that the caller has overwritten by now, as in `x += f(x)`, is copied in later calls.
        """
        self._backward_passes += 1
        if kept.holder is None:
            # Checksums read a whole batch, so the usual pass compares them ever more seldom.
            is_due = self._backward_passes.bit_count() == 1 or torch.is_grad_enabled()
            if is_due and (refilled := _refilled(kept)):
                self._set_policies(self._policies | dict.fromkeys(refilled, Keep.BOTH))
            if self._watched and (overwritten := _overwritten(kept, self._watched)):
                self._set_policies(self._policies | dict.fromkeys(overwritten, Keep.COPY))
        return bool(kept.results) and any(
            versions_of([result]) != [version] or not (sample is None or sample.equal(_sample(result)))
            for result, version, sample in kept.results
        )

    def inputs_of(self, kept: Kept, outputs: Collection[int]) -> list[Any]:
        """Returns the inputs as forward found them, for a run in which only these outputs matter."""
        if kept.weights:
            _alive, address = kept.weights
            aliases, versions = torch.classes.agspeed_executor.Snapshot.open(address)
            for n, alias, version in zip(self._weights, aliases, versions, strict=True):
                kept.inputs[n], kept.versions[n] = alias, version
        if kept.holder is not None:  # a checkpoint gives each tensor out only once
            places = self._held_by_hooks(kept)
            for (held, n), tensor in zip(places, kept.holder.grad_fn.saved_tensors, strict=True):
                held[n] = tensor.detach()
            versions = versions_of([kept.inputs[n] for n in self._passing])
            kept.holder = None
            kept.versions.update(zip(self._passing, versions, strict=True))
        read = [n for n in self._read_for(outputs) if self._policies[n] is not Keep.UNCHECKED]
        if changed := _overwritten(kept, read) or [n for n in _refilled(kept) if n in read]:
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

    def _held_by_hooks(self, kept: Kept) -> list[tuple[Any, int]]:
        return [*((kept.inputs, n) for n in self._passing), *((kept.originals, n) for n in kept.originals)]


def _kept(inputs: list[Any], positions: Sequence[int], versions: list[int]) -> Kept:
    return Kept(inputs, dict(zip(positions, versions, strict=True)), {})


def _overwritten(kept: Kept, among: Sequence[int]) -> list[int]:
    now = versions_of([kept.inputs[n] for n in among])
    return [n for n, version in zip(among, now, strict=True) if version != kept.versions[n]]


def _refilled(kept: Kept) -> list[int]:
    return [n for n, sums in kept.checksums.items() if not sums.equal(_checksums(kept.inputs[n]))]


def _checksums(tensor: Tensor) -> Tensor:
    return torch.ops.agspeed_executor.checksums.default(tensor)


def _sample(tensor: Tensor) -> Tensor:
    """Returns some elements as bytes, so that a NaN equals itself."""
    step = 1 if tensor.numel() < SAMPLED_FROM else tensor.numel() // SAMPLES | 1
    flat = (
        tensor.view(-1)[::step]
        if tensor.is_contiguous()
        else tensor.take(torch.arange(0, tensor.numel(), step, device="cpu"))
    )
    return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _is_a_batch(tensor: Tensor) -> bool:
    base = _torch.base_of(tensor)
    is_data = tensor.is_leaf or (base.is_leaf and not belongs_to_a_module(base))
    is_a_wrapper = hasattr(tensor, "__tensor_flatten__")
    return is_data and _is_on_the_host(tensor) and not is_a_wrapper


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
