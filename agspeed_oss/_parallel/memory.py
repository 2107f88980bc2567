"""Estimates the peak memory of a training step with Adam under a plan, from one step on fake tensors."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss._compiler.target import target_of
from agspeed_oss._support.options import Options
from agspeed_oss._torch.compat.distributed import DispatchMode, tensors_in

from .analysis.meta_copy import meta_copy_of
from .analysis.profile import ModelCall, NotTraceable, faked
from .blocks import shard_units
from .dry_run import optimize_dry_run
from .pipeline.microbatches import loss_in
from .plan import Plan

log = logging.getLogger(__name__)

MOMENTS = 2  # of Adam, for each weight


@dataclass(eq=False)
class _Allocation:
    size: int
    gradient_of: str | None = None  # a block, or "" for the rest of the model


class Estimate:
    def __init__(
        self, model: nn.Module, call: ModelCall | None, device: torch.device, options: Options
    ) -> None:
        """Without a `call` of the model, the estimate counts no activations."""
        parameters, blocks = list(model.parameters()), shard_units(model)
        trained = [p for p in parameters if p.requires_grad]
        self._weights, self._gradients = _size(parameters), _size(trained)
        self._buffers = _size(model.buffers())
        self._blocks = [_size(model.get_submodule(name).parameters()) for name in blocks]
        # On a host, Adam updates one weight at a time. Elsewhere it takes all their square roots at once.
        largest = max((_size([p]) for p in trained), default=0)
        self._is_host = target_of(device).is_host
        self._update = 2 * largest if self._is_host else self._gradients
        self._changes = []
        if call:
            changes = partial(_changes_in, call, meta_copy_of(model), blocks, device)
            try:
                self._changes = changes(options)
            except NotTraceable as error:
                log.debug("the memory estimate is that of eager: %s", error)
                self._changes = changes(replace(options, disabled=True))

    def peak(self, plan: Plan) -> int:
        """Returns the bytes on each rank's device, for a plan of `data`, `shard` and `offload`."""
        fraction = 0 if plan.offload and not self._is_host else 1 / plan.shard
        always = self._buffers + fraction * (self._weights + MOMENTS * self._gradients)
        updating = fraction * (self._gradients + self._update)
        if not plan.uses_fsdp:
            if plan.data == 1:
                return int(always + max(updating, self._most_alive(1, 1)))
            return int(always + max(updating, self._gradients + self._most_alive(0, 0)))  # in DDP's buckets
        # The rest of the model stays gathered, and so do the block that is running and the next.
        rest, block = self._weights - sum(self._blocks), max(self._blocks, default=0)
        passes = rest + 3 * block + self._most_alive(fraction, 1)
        reducing = fraction * self._gradients + 2 * max(rest, block)
        return int(always + max(updating, passes, reducing))

    def _most_alive(self, of_blocks: float, of_the_rest: float) -> float:
        """Returns the peak of activations, temporaries and the given fractions of the gradients."""
        fractions = {None: 1, "": of_the_rest}
        changes = (sign * x.size * fractions.get(x.gradient_of, of_blocks) for sign, x in self._changes)
        return max(accumulate(changes, initial=0.0))


def _size(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)


def _changes_in(
    call: ModelCall, meta_copy: nn.Module, blocks: Sequence[str], device: torch.device, options: Options
) -> list[tuple[int, _Allocation]]:
    with faked(meta_copy, device) as model, torch.enable_grad(), _Allocations() as seen:
        if not options.disabled:
            optimize_dry_run(model, options)
        output = call(model)
        loss = loss_in(output)
        roots = [x for x in tensors_in(output if loss is None else loss) if x.requires_grad]
        del output
        torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
    for name in ("", *blocks):
        for parameter in model.get_submodule(name).parameters():
            if parameter.grad is not None and not parameter.grad.is_sparse:
                seen.alive[parameter.grad.untyped_storage()].gradient_of = name
    return list(seen.changes)


class _Allocations(DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.changes: list[tuple[int, _Allocation]] = []
        self.alive: weakref.WeakKeyDictionary[Any, _Allocation] = weakref.WeakKeyDictionary()

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # or Dynamo would compile nothing

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            if storage not in self.alive:
                self.alive[storage] = allocation = _Allocation(storage.nbytes())
                self.changes.append((1, allocation))
                weakref.finalize(storage, self.changes.append, (-1, allocation))
        return result


def _storages(nested: Any) -> set[Any]:
    return {x.untyped_storage() for x in tensors_in(nested) if x.layout is torch.strided}
