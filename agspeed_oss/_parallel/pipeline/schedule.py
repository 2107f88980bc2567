"""Runs a pipeline's training step behind an ordinary call of the model.

The call runs both passes of every microbatch. The gradients wait inside the loss that it returns, until
`backward()` hands them to the parameters. So the training loop stays as it was.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor

from agspeed_oss._parallel import world
from agspeed_oss._parallel.analysis.loss_weights import Unequal
from agspeed_oss._parallel.analysis.meta_copy import named_tensors
from agspeed_oss._parallel.analysis.profile import Profile
from agspeed_oss._parallel.analysis.proof import Unproven
from agspeed_oss._parallel.plan import Meshes, Plan
from agspeed_oss._parallel.rng import RngFork
from agspeed_oss._support import logs
from agspeed_oss._torch.compat.clipping import wrap_total_norm
from agspeed_oss._torch.compat.distributed import flatten, inherit_timeout, tensors_in, unflatten

from .microbatches import Batch, Cutting, Microbatches, find_cutting, returned_leaves
from .stages import Stage, StageIO

Gradients = list[Tensor | None]
MICROBATCHES_PER_STAGE = 4  # stages then idle for less than a fifth of a step

_pipelines: weakref.WeakSet[Pipeline] = weakref.WeakSet()


@dataclass(frozen=True)
class Prepared:
    """Holds what the analysis found for one specialization of a microbatch."""

    io: StageIO
    result: Any  # of one microbatch, in fake tensors
    returned: list[int]  # which of its leaves the caller gets
    outside: list[Tensor]  # leaves that need a gradient and are not the model's, as a parameter of the loss
    uses_rng: bool
    has_float16: bool


class Pipeline(nn.Module):
    """Schedules the microbatches. Torch's schedules call `forward`, which runs one of them on this stage."""

    latest: ClassVar[Callable[[], Pipeline | None]] = lambda: None  # the one that last ran backward

    def __init__(
        self,
        stage: Stage,
        call: Callable[..., Any],
        plan: Plan,
        meshes: Meshes,
        device: torch.device,
        loss: Callable[[Any, Any], Tensor] | None,
        microbatches: int | None,
    ) -> None:
        super().__init__()
        self.stage, self._call, self._plan, self._device = stage, call, plan, device
        self._loss, self._count = loss, microbatches
        self._fork, self._said = RngFork(stage.number, device), set[str]()
        _pipelines.add(self)
        self._is_sharded = plan.uses_fsdp and plan.data * plan.shard > 1
        wrap_total_norm(lambda stock: partial(_total_norm, stock))
        self._group = meshes.pipeline.get_group()
        self._prepared: Prepared
        self._schedule: Any = None  # only the latest, since each keeps buffers to receive into
        self._shapes: Any = None
        self._microbatches = Microbatches([])
        self._results: list[list[Tensor]] = []
        # Every rank must help to make every group.
        self._sharers: dict[tuple[int, ...], Any] = {tuple(range(plan.pipeline)): self._group}
        shared = (each for each in stage.layout.holders.values() if 1 < len(each) < plan.pipeline)
        for holders in sorted({tuple(sorted(each)) for each in shared}):
            ranks = meshes.whole.mesh[list(holders)].flatten(1).t().tolist()
            self._sharers[holders] = dist.new_subgroups_by_enumeration(ranks)[0]
            if stage.number in holders:
                inherit_timeout(self._sharers[holders], device)

    def cutting_of(self, meta_copy: nn.Module, batch: Batch, has_new_hooks: bool) -> Cutting | None:
        most = MICROBATCHES_PER_STAGE * self._group.size()
        try:
            if has_new_hooks and self._count != 1:
                raise Unproven("the model has a hook that was added after distribute")
            cutting = find_cutting(meta_copy, self.through, batch, self._device, self._count, most)
        except Unproven as reason:
            self._warn_of_one_microbatch(reason)
            return None
        except ValueError as error:
            raise ValueError(f"pipeline={self._plan.pipeline}: {error}") from None
        message = cutting and f"{self._plan}: a batch is cut into {cutting.count} microbatches"
        if message and message not in self._said:
            self._said.add(message)
            logs.announce(message)
        return cutting

    def cut(self, batch: Batch, cutting: Cutting | None) -> Microbatches:
        made, holders, stages = Microbatches([batch]), self.stage.layout.holders, self._group.size()
        if cutting:
            held_by_some = {name for name, each in holders.items() if len(each) != stages}
            try:
                made = cutting.apply(batch, self.stage.model, lambda name: name not in held_by_some)
            except Unequal as reason:
                self._warn_of_one_microbatch(reason)
        # FSDP communicates in each microbatch.
        if self._is_sharded and len(set(world.from_every_rank(len(made.batches)))) > 1:
            self._warn_of_one_microbatch("the ranks' batches cannot be cut into as many parts")
            return Microbatches([batch])
        return made

    def _warn_of_one_microbatch(self, reason: object) -> None:
        message = (
            f"pipeline={self._plan.pipeline} runs this batch as one microbatch, so its stages take turns and "
            f"keep all activations: {reason}"
        )
        if "batch_norm" in message and not self._count:
            message += ". To normalise over each microbatch, give distribute microbatches="
        if message not in self._said:
            self._said.add(message)
            warnings.warn(message, stacklevel=2)

    def through(self, model: Callable[..., Any], batch: Batch, is_last: bool = True) -> Any:
        args, kwargs = batch
        if not self._loss or "target" not in kwargs:
            return model(*args, **kwargs)
        output = model(*args, **{name: value for name, value in kwargs.items() if name != "target"})
        return self._loss(output, kwargs["target"]) if is_last else output

    def prepare(self, profile: Profile, batch: Batch) -> Prepared:
        plan = f"pipeline={self._plan.pipeline}"
        leaves, returned = flatten(profile.result)[0], returned_leaves(profile.result)
        if not (returned or profile.failure):
            raise ValueError(
                f"{plan} runs backward inside the call, so it needs the loss: return it from the model, "
                "or give distribute a loss= and call model(inputs, target=...)"
            )
        profile.note_reads([leaves[n] for n in returned])
        io, inputs = self.stage.io_from(profile), set(tensors_in(batch))
        outside = [x for x in profile.outside if x not in inputs and torch.is_grad_enabled()]
        if not all(x.is_leaf for x in outside):
            raise ValueError(f"{plan} needs a computed tensor that has a gradient as an argument of the call")
        return Prepared(io, profile.result, returned, outside, profile.uses_rng, profile.has_float16)

    def step(self, prepared: Prepared, microbatches: Microbatches, inputs: dict[Tensor, Tensor]) -> Any:
        """`inputs` maps each input that needs a gradient to the leaf that replaces it in the microbatches."""
        named = self.stage.model.named_parameters() if torch.is_grad_enabled() else ()
        trained = {name: parameter for name, parameter in named if parameter.requires_grad}
        leaves = [*trained.values(), *prepared.outside, *inputs.values()]
        earlier = _swap_gradients(leaves, [None] * len(leaves))
        try:
            results = self._run(prepared, microbatches)
        finally:
            gradients = _swap_gradients(leaves, earlier)
            self._microbatches, self._results = Microbatches([]), []
        self._share_writes(prepared.io)
        if torch.is_grad_enabled():
            self._sum_shared(leaves, gradients, [*trained], len(prepared.outside))
            anchor = torch.empty(0, requires_grad=True)  # a frozen stage calls backward too
            finish = partial(self._scaled, prepared, gradients)
            sources = (*trained.values(), *prepared.outside, *inputs)
            results = [_Finished.apply(results[0], finish, anchor, *sources)]
        leaves, structure = flatten(prepared.result)
        given = dict(zip(prepared.returned, results, strict=True))
        return unflatten([given.get(n) for n in range(len(leaves))], structure)

    def _run(self, prepared: Prepared, microbatches: Microbatches) -> list[Tensor]:
        kind, count, io = self._device.type, len(microbatches.batches), prepared.io
        crossing = [(x.shape, x.dtype) for _, x in (*io.incoming, *io.outgoing)]
        if (shapes := (count, torch.is_grad_enabled(), crossing)) != self._shapes:
            self._shapes, self._schedule = shapes, self._new_schedule(prepared, count)
        self._prepared, self._microbatches = prepared, microbatches
        self._autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        numbers = torch.arange(count)
        if prepared.uses_rng:  # or stages with one seed would draw the same masks
            self._fork.begin()
        with torch.autocast(kind, enabled=False):  # backward must not run under it
            self._schedule.step(
                *[numbers] * (self.stage.number == 0),
                number=numbers,
                target=numbers if self.stage.is_last else None,
                return_outputs=False,
            )
        if prepared.uses_rng:
            self._fork.end()
        leaves, results = flatten(prepared.result)[0], []
        for position, like in enumerate(leaves[n] for n in prepared.returned):
            parts = [each[position] for each in self._results] or [self._blank(like)] * count
            result = microbatches.joined(position, parts).contiguous()
            dist.broadcast(result, group=self._group, group_src=self._group.size() - 1)
            results.append(result)
        return results

    def _blank(self, like: Tensor) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self._device)

    def _new_schedule(self, prepared: Prepared, count: int) -> Any:
        """Gives torch the shapes, since it would otherwise run the stage once more to find them."""
        io, stages = prepared.io, self._group.size()
        inputs = tuple(_buffer_like(x) for _, x in io.incoming) or (torch.arange(1),)
        outputs = tuple(_buffer_like(x) for _, x in io.outgoing) or (_buffer_like(torch.zeros(())),)
        number = self.stage.number
        stage = PipelineStage(self, number, stages, self._device, inputs, outputs, group=self._group)
        if not torch.is_grad_enabled():
            return ScheduleGPipe(stage, count)
        schedule = Schedule1F1B if count >= stages else ScheduleGPipe
        return schedule(stage, count, loss_fn=lambda loss, _target: loss, scale_grads=False)

    def forward(self, *received: Tensor, number: Tensor) -> Any:
        stage, (is_enabled, dtype) = self.stage, self._autocast
        stage.io, stage.received = self._prepared.io, received if stage.number else ()
        with torch.autocast(self._device.type, dtype, is_enabled):
            output = self.through(self._call, self._microbatches.batches[int(number)], stage.is_last)
        if not stage.is_last:
            return tuple(_sendable(x, like) for x, (_, like) in zip(output, stage.io.outgoing, strict=True))
        leaves, expected = flatten(output)[0], flatten(self._prepared.result)[0]
        self._results.append([leaves[n].detach().to(expected[n].dtype) for n in self._prepared.returned])
        first = leaves[self._prepared.returned[0]]
        weights = self._microbatches.loss_weights
        return first * weights[int(number)] if torch.is_grad_enabled() else first.clone()

    def _group_holding(self, name: str) -> Any:
        return self._sharers.get(tuple(sorted(self.stage.layout.holders[name])))

    def _share_writes(self, io: StageIO) -> None:
        """Copies what one stage wrote, such as a running statistic, to the other stages that hold it."""
        for name, writer in io.writers.items():
            if self.stage.number in (holders := sorted(self.stage.layout.holders[name])):
                local = _local(named_tensors(self.stage.model)[name])
                value = local.to(self._device).contiguous()
                dist.broadcast(value, group=self._group_holding(name), group_src=holders.index(writer))
                local.data.copy_(value)

    def _sum_shared(self, leaves: list[Tensor], gradients: Gradients, names: list[str], outside: int) -> None:
        """A weight that two stages hold, as a tied embedding is, gets the gradients of both.

        So does a tensor from outside, which is also averaged over the pipelines, and so does an input.
        """
        groups = [*map(self._group_holding, names), *[dist.group.WORLD] * outside]
        groups += [self._group] * (len(leaves) - len(groups))
        for position, (leaf, group) in enumerate(zip(leaves, groups, strict=True)):
            if group is None:
                continue
            users = torch.tensor(int(gradients[position] is not None), device=self._device)
            dist.all_reduce(users, group=group)
            if not users:
                continue
            if (gradient := gradients[position]) is None:
                gradient = gradients[position] = torch.zeros_like(leaf)
            dist.all_reduce(total := _local(gradient).to(self._device).contiguous(), group=group)
            pipelines = dist.get_world_size() // self._group.size() if group is dist.group.WORLD else 1
            _local(gradient).copy_(total / pipelines)

    def _scaled(self, prepared: Prepared, gradients: Gradients, scale: float) -> Gradients:
        """Applies the factor by which the script multiplied the loss, which comes after backward has run."""
        Pipeline.latest = weakref.ref(self)
        if scale > 1 and prepared.has_float16:
            raise RuntimeError(
                f"pipeline={self._plan.pipeline} has run backward before the loss was scaled, so in float16 "
                "small gradients are lost already: use bfloat16, which needs no GradScaler"
            )
        if self._is_sharded and len(set(world.from_every_rank(scale))) > 1:
            raise RuntimeError(
                f"{self._plan} has averaged the gradients before the ranks scaled their losses differently: "
                "pass the factor to the model, and apply it there"
            )
        present = [_local(gradient).mul_(scale) for gradient in gradients if gradient is not None]
        if scale > 1:  # `GradScaler` must skip an update on all stages or on none
            zero = torch.zeros((), device=self._device)
            overflows = sum((each.isfinite().logical_not().sum() for each in present), zero)
            dist.all_reduce(overflows, group=self._group)
            for each in present if overflows else ():
                each.fill_(torch.nan)
        return gradients

    def total_norm(
        self, gradients: list[Tensor], norm_of: Callable[[list[Tensor]], Tensor], order: float
    ) -> Tensor:
        """Returns the norm over all stages. A gradient that several hold counts on the last of them."""
        holders, number = self.stage.layout.holders, self.stage.number
        named = self.stage.model.named_parameters()
        keepers = {p.grad: max(holders[name]) for name, p in named if p.grad is not None}
        norm = norm_of([each for each in gradients if keepers.get(each, self._group.size() - 1) == number])
        norm = norm.full_tensor() if isinstance(norm, DTensor) else norm
        found = world.from_every_rank((norm.item(), keepers.keys() <= set(gradients)), self._group)
        if not all(has_all for _, has_all in found):
            raise ValueError(
                f"pipeline={self._plan.pipeline} clips the norm of all of model.parameters(), not of some"
            )
        return torch.linalg.vector_norm(torch.tensor([norm for norm, _ in found], device=self._device), order)


def _total_norm(
    stock: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Takes the place of torch's `get_total_norm`, which would see one stage."""
    tensors = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    for pipeline in [] if torch.compiler.is_compiling() else _pipelines:
        own = {p.grad for p in pipeline.stage.model.parameters() if p.grad is not None}
        # A stage that is frozen has no gradients, and must still take part.
        if not own.isdisjoint(tensors) or (not (own and tensors) and pipeline is Pipeline.latest()):
            order = float(norm_type)
            norm = pipeline.total_norm(tensors, lambda some: stock(some, norm_type, False, foreach), order)
            return stock([norm], norm_type, error_if_nonfinite)
    return stock(tensors, norm_type, error_if_nonfinite, foreach)


def _local(x: Tensor) -> Tensor:
    with torch.no_grad():
        return (x.to_local() if isinstance(x, DTensor) else x).detach()


def _buffer_like(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape).requires_grad_(x.is_floating_point() and torch.is_grad_enabled())


def _sendable(x: Tensor, like: Tensor) -> Tensor:
    if x.shape != like.shape:
        raise RuntimeError(f"a stage gave a tensor of {[*x.shape]}, and the next expects {[*like.shape]}")
    x = x.to(like.dtype).contiguous()
    is_due_a_gradient = x.is_floating_point() and torch.is_grad_enabled()
    return x.detach().requires_grad_() if is_due_a_gradient and not x.requires_grad else x


def _swap_gradients(leaves: Sequence[Tensor], new: Gradients) -> Gradients:
    old = [leaf.grad for leaf in leaves]
    for leaf, gradient in zip(leaves, new, strict=True):
        leaf.grad = gradient
    return old


class _Finished(torch.autograd.Function):
    """Returns a loss whose gradients are known already, and hands them out in backward."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, scaled: Callable[[float], Gradients], *_: Tensor) -> Tensor:
        ctx.scaled = scaled
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        scaled, ctx.scaled = ctx.scaled, None
        if scaled is None or torch.is_grad_enabled():
            raise RuntimeError("a pipeline's loss can go through backward only once, without create_graph")
        return None, None, None, *scaled(upstream.item())
