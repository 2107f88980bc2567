"""Looks after the gradients that DDP or FSDP would leave unreduced, or would reduce with the wrong ones."""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import DeviceMesh

from agspeed_oss._support.attributes import set_temporarily
from agspeed_oss._torch.compat.distributed import after_backward
from agspeed_oss._torch.compat.engine import running_pass

from .plan import Plan


class _Watcher:
    """Learns at the end of each backward pass which parameters got a gradient, and in which order."""

    def __init__(self) -> None:
        self._arrived: list[str] = []
        self._queued_in: int | None = None
        self.is_paused = False

    def _watch(self, named: Iterable[tuple[str, Tensor]]) -> None:
        for name, parameter in named:
            if parameter.is_floating_point() or parameter.is_complex():
                is_trained = parameter.requires_grad  # it may be unfrozen later
                hook = partial(_note_if_alive, weakref.ref(self), name)
                parameter.requires_grad_().register_post_accumulate_grad_hook(hook)
                parameter.requires_grad_(is_trained)

    def note(self, name: str) -> None:
        if not self.is_paused:
            self._arrived.append(name)
            if self._queued_in != running_pass():
                self._queued_in = running_pass()
                after_backward(self._end)

    def _end(self) -> None:
        arrived, self._arrived = self._arrived, []
        if arrived:
            self._finish(arrived)

    def _finish(self, arrived: list[str]) -> None:
        raise NotImplementedError


def _note_if_alive(reference: weakref.ref[_Watcher], name: str, _parameter: Tensor) -> None:
    if (watcher := reference()) is not None:
        watcher.note(name)


class Replicas(_Watcher):
    """Runs the model under a hidden DDP, so that the model keeps its class and its names.

    DDP reduces one backward pass after each call, for the parameters that were trained when it was made. All
    other gradients, such as those of a step that calls the model's parts, are averaged when backward ends.
    """

    def __init__(
        self, model: nn.Module, call: Callable[..., Any], mesh: DeviceMesh, find_unused_parameters: bool
    ) -> None:
        super().__init__()
        self._model, self._call_local, self._mesh = model, call, mesh
        self._in_ddp = {parameter for parameter in model.parameters() if parameter.requires_grad}
        self._ddp = None
        if self._in_ddp:
            self._ddp = nn.parallel.DistributedDataParallel(
                _Calling(model, call),
                init_sync=False,
                gradient_as_bucket_view=True,
                process_group=mesh.get_group(),
                find_unused_parameters=find_unused_parameters,
            )
        self._syncs, self._ddp_will_reduce = True, False
        self._watch(model.named_parameters())

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        with set_temporarily(self, "is_paused", True):  # a pipeline's call has backward passes of its own
            output = (self._ddp or self._call_local)(*args, **kwargs)
        self._ddp_will_reduce |= self._syncs and torch.is_grad_enabled()
        return output

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        ddp_no_sync = self._ddp.no_sync if self._ddp else contextlib.nullcontext
        with set_temporarily(self, "_syncs", False), ddp_no_sync():
            yield

    @torch.no_grad()
    def _finish(self, arrived: list[str]) -> None:
        reduced, self._ddp_will_reduce = self._in_ddp if self._ddp_will_reduce else (), False
        missed = [p for p in self._model.parameters() if p.requires_grad and p not in reduced]
        if not (missed and self._syncs):
            return
        group, ranks, works = self._mesh.get_group(), self._mesh.size(), []
        used = _largest([parameter.grad is not None for parameter in missed], self._mesh)
        for parameter in (parameter for parameter, is_used in zip(missed, used, strict=True) if is_used):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            total = gradient.div_(ranks) if gradient.is_sparse else gradient.contiguous() / ranks
            works.append((parameter, gradient, total, dist.all_reduce(total, group=group, async_op=True)))
        for parameter, gradient, total, work in works:
            work.wait()
            parameter.grad = gradient.copy_(total)


class _Calling(nn.Module):
    def __init__(self, model: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.forward = model, call


class ShardsAllUsed(_Watcher):
    """Raises unless all ranks have the same gradients, since FSDP pairs them up by position."""

    def __init__(self, model: nn.Module, plan: Plan, mesh: DeviceMesh) -> None:
        super().__init__()
        self._plan, self._mesh = plan, mesh
        self._watch(model.named_parameters())

    def _finish(self, arrived: list[str]) -> None:
        digest = zlib.crc32(" ".join(arrived).encode())
        if sum(_largest([digest, -digest], self._mesh)):
            raise RuntimeError(
                f"{self._plan}: the ranks used different parameters, so their gradients are mixed up. "
                "Give distribute find_unused_parameters=True"
            )


class ShardsWithUnused(_Watcher):
    """Has a rank send zeros for parameters that it did not use. One that no rank used gets no gradient."""

    def __init__(self, model: Any, mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh, self._shards = mesh, dict(model.named_parameters())
        self._without_gradient: set[str] = set()
        model.set_reduce_scatter_unused_params(True)
        self._first_call = model.register_forward_pre_hook(self._watch_gathered)

    def _watch_gathered(self, model: nn.Module, _args: Any) -> None:
        self._watch(model.named_parameters())
        self._first_call.remove()

    def note(self, name: str) -> None:
        if not self._arrived:
            self._without_gradient = {name for name, shard in self._shards.items() if shard.grad is None}
        super().note(name)

    def _finish(self, arrived: list[str]) -> None:
        own = set(arrived)
        used = _largest([name in own for name in self._shards], self._mesh)
        for (name, shard), is_used in zip(self._shards.items(), used, strict=True):
            if not is_used and name in self._without_gradient:
                shard.grad = None


def _largest(numbers: list[Any], mesh: DeviceMesh) -> list[int]:
    """Returns each number's maximum over the mesh."""
    found = torch.tensor(numbers, dtype=torch.int64, device=mesh.device_type)
    for group in mesh.get_all_groups():
        dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return found.tolist()
