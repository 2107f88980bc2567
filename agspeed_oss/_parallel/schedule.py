"""A pipeline's step, behind an ordinary call of the model.

The call runs both passes of every microbatch. The gradients wait inside the loss that it returns, until
`backward()` hands them to the parameters. So the training loop stays as it was.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor

from agspeed_oss._torch.distributed import flatten, map_tensors, tensors_in, unflatten

from .plan import Meshes
from .stages import Route, Stage
from .survey import Survey

MICROBATCHES_PER_STAGE = 4  # stages then idle for less than a fifth of a step

Batch = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Prepared:
    """For one kind of batch."""

    route: Route
    result: Any  # of one microbatch, in fake tensors
    returned: list[int]  # which of its leaves the caller gets. In training, that is the loss.


class Pipeline(nn.Module):
    """Its forward is one microbatch on this stage, which is what torch's schedules call."""

    def __init__(
        self,
        stage: Stage,
        call: Callable[..., Any],
        meshes: Meshes,
        device: torch.device,
        loss: Callable[[Any, Any], Tensor] | None,
        microbatches: int | None,
    ) -> None:
        super().__init__()
        self.stage, self._call, self._device = stage, call, device
        self._loss, self._microbatches = loss, microbatches
        self._group = meshes.pipeline.get_group()
        self._prepared: Prepared
        self._schedule: Any = None  # only the latest, since each keeps buffers to receive into
        self._batches: list[Batch] = []
        self._results: list[list[Tensor]] = []
        # Every rank must help to make every group.
        self._sharers: dict[tuple[int, ...], Any] = {}
        for holders in sorted(
            {tuple(sorted(each)) for each in stage.layout.holders.values() if len(each) > 1}
        ):
            ranks = meshes.whole.mesh[list(holders)].flatten(1).t().tolist()
            self._sharers[holders] = dist.new_subgroups_by_enumeration(ranks)[0]

    def split(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Batch]:
        """Tensors that are as long as the first one are cut up, and all else goes to every microbatch."""
        rows = next((len(x) for x in tensors_in((args, kwargs)) if x.dim()), 1)
        most = MICROBATCHES_PER_STAGE * self._group.size()
        count = self._microbatches or max(n for n in range(1, most + 1) if rows % n == 0)
        if rows % count:
            raise ValueError(f"microbatches={count} does not divide the batch of {rows}")

        def part(number: int) -> Batch:
            # A copy, so that all have the same storage offset, and one compiled graph serves them.
            return map_tensors(
                lambda x: x.chunk(count)[number].clone() if x.dim() and len(x) == rows else x, (args, kwargs)
            )

        return [part(number) for number in range(count)]

    def through(self, model: Callable[..., Any], batch: Batch, is_last: bool = True) -> Any:
        args, kwargs = batch
        if not self._loss or "target" not in kwargs:
            return model(*args, **kwargs)
        output = model(*args, **{name: value for name, value in kwargs.items() if name != "target"})
        return self._loss(output, kwargs["target"]) if is_last else output

    def prepare(self, survey: Survey) -> Prepared:
        leaves, _ = flatten(survey.result)
        returned = [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        if torch.is_grad_enabled():
            loss = loss_in(survey.result)
            returned = [n for n in returned if leaves[n] is loss][:1]
        if not returned:
            raise ValueError(
                "a pipeline runs backward inside the call, so it needs the loss: return it from the model, "
                "or give distribute a loss= and call model(inputs, target=...)"
            )
        survey.note_reads([leaves[n] for n in returned])
        return Prepared(self.stage.route_from(survey), survey.result, returned)

    def rehearse(self, prepared: Prepared, batch: Batch) -> None:
        """This stage's forward alone."""
        self.stage.route = prepared.route
        self.stage.received = [_buffer_like(x) for _, x in prepared.route.incoming]
        self.through(self._call, batch, self.stage.is_last)

    def step(self, prepared: Prepared, batches: list[Batch], parameters: dict[str, nn.Parameter]) -> Any:
        trained = {name: p for name, p in parameters.items() if p.requires_grad and torch.is_grad_enabled()}
        earlier = _swap_gradients(trained, [None] * len(trained))
        try:
            results = self._run(prepared, batches)
        finally:
            gradients = _swap_gradients(trained, earlier)
            self._batches, self._results = [], []
        if torch.is_grad_enabled():
            self._sum_shared(trained, gradients)
            anchor = torch.empty(0, requires_grad=True)  # a frozen stage calls backward too
            results = [_Finished.apply(results[0], gradients, _divisor(batches), anchor, *trained.values())]
        leaves, structure = flatten(prepared.result)
        given = dict(zip(prepared.returned, results, strict=True))
        return unflatten([given.get(n) for n in range(len(leaves))], structure)

    def _run(self, prepared: Prepared, batches: list[Batch]) -> list[Tensor]:
        kind, count = self._device.type, len(batches)
        if self._schedule is None or prepared is not self._prepared:
            self._schedule = self._new_schedule(prepared, count)
        self._prepared, self._batches = prepared, batches
        self._autocast = torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)
        numbers = torch.arange(count)
        with torch.autocast(kind, enabled=False):  # backward must not run under it
            self._schedule.step(
                *[numbers] * (self.stage.number == 0),
                number=numbers,
                target=numbers if self.stage.is_last else None,
                return_outputs=False,
            )
        leaves, results = flatten(prepared.result)[0], []
        for position, like in enumerate(leaves[n] for n in prepared.returned):
            parts = [each[position] for each in self._results] or [self._blank(like)] * count
            result = torch.cat(parts) if like.dim() else torch.stack(parts).sum() / _divisor(batches)
            result = result.to(like.dtype)
            dist.broadcast(result, group=self._group, group_src=self._group.size() - 1)
            results.append(result)
        return results

    def _blank(self, like: Tensor) -> Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self._device)

    def _new_schedule(self, prepared: Prepared, count: int) -> Any:
        """Shapes are given, since torch would otherwise run the stage once more to find them."""
        route, stages = prepared.route, self._group.size()
        inputs = tuple(_buffer_like(x) for _, x in route.incoming) or (torch.arange(1),)
        outputs = tuple(_buffer_like(x) for _, x in route.outgoing) or (_buffer_like(torch.zeros(())),)
        stage = PipelineStage(
            self, self.stage.number, stages, self._device, inputs, outputs, group=self._group
        )
        if not torch.is_grad_enabled():
            return ScheduleGPipe(stage, count)
        schedule = Schedule1F1B if count >= stages else ScheduleGPipe
        return schedule(stage, count, loss_fn=lambda loss, _target: loss, scale_grads=False)

    def forward(self, *received: Tensor, number: Tensor) -> Any:
        stage, (is_enabled, dtype) = self.stage, self._autocast
        stage.route, stage.received = self._prepared.route, received if stage.number else ()
        with torch.autocast(self._device.type, dtype, is_enabled):
            output = self.through(self._call, self._batches[int(number)], stage.is_last)
        if not stage.is_last:
            return tuple(
                _sendable(x, like) for x, (_, like) in zip(output, stage.route.outgoing, strict=True)
            )
        leaves, expected = flatten(output)[0], flatten(self._prepared.result)[0]
        self._results.append([leaves[n].detach().to(expected[n].dtype) for n in self._prepared.returned])
        return leaves[self._prepared.returned[0]].clone()

    def _sum_shared(self, trained: dict[str, nn.Parameter], gradients: list[Tensor | None]) -> None:
        """A weight that two stages hold, as a tied embedding is, gets the gradients of both."""
        for position, (name, parameter) in enumerate(trained.items()):
            if group := self._sharers.get(tuple(sorted(self.stage.layout.holders[name]))):
                if (gradient := gradients[position]) is None:
                    gradient = gradients[position] = torch.zeros_like(parameter)
                local = (gradient.to_local() if isinstance(gradient, DTensor) else gradient).detach()
                dist.all_reduce(total := local.to(self._device), group=group)
                local.copy_(total)

    def total_norm(self, parameters: dict[str, nn.Parameter]) -> Tensor:
        """Of all stages' gradients, with a shared one counted once."""
        holders = self.stage.layout.holders
        own = [p for name, p in parameters.items() if min(holders[name]) == self.stage.number]
        squares = gradient_norm(own).to(self._device, torch.float32).square()
        dist.all_reduce(squares, group=self._group)
        return squares.sqrt()


def gradient_norm(parameters: Sequence[nn.Parameter]) -> Tensor:
    norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


def loss_in(output: Any) -> Tensor | None:
    """Its `loss`, or its only number."""
    if isinstance(output, Mapping) and isinstance(loss := output.get("loss"), Tensor):
        return loss
    numbers = [x for x in tensors_in(output) if x.dim() == 0 and x.is_floating_point()]
    return numbers[0] if len(numbers) == 1 else None


def _divisor(batches: list[Batch]) -> int:
    """Losses are averaged, unless transformers has divided each by the whole batch's count already."""
    return len(batches) if batches[0][1].get("num_items_in_batch") is None else 1


def _buffer_like(x: Tensor) -> Tensor:
    return x.new_zeros(x.shape).requires_grad_(x.is_floating_point() and torch.is_grad_enabled())


def _sendable(x: Tensor, like: Tensor) -> Tensor:
    if x.shape != like.shape:
        raise RuntimeError(
            f"a stage gave a tensor of {list(x.shape)}, and the next expects {list(like.shape)}"
        )
    x = x.to(like.dtype).contiguous()
    is_due_a_gradient = x.is_floating_point() and torch.is_grad_enabled()
    return x.detach().requires_grad_() if is_due_a_gradient and not x.requires_grad else x


def _swap_gradients(parameters: dict[str, nn.Parameter], new: list[Tensor | None]) -> list[Tensor | None]:
    old = [parameter.grad for parameter in parameters.values()]
    for parameter, gradient in zip(parameters.values(), new, strict=True):
        parameter.grad = gradient
    return old


class _Finished(torch.autograd.Function):
    """A loss whose gradients are known already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], count: int, *_: Tensor) -> Tensor:
        ctx.gradients, ctx.count = gradients, count
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        gradients, ctx.gradients, scale = ctx.gradients, None, upstream.item() / ctx.count
        if gradients is None:
            raise RuntimeError("a pipeline's loss can go through backward only once")
        return None, None, None, None, *(None if g is None else g.mul_(scale) for g in gradients)
