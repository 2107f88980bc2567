"""Whether a rewritten block still computes what it did, judged on a copy with random weights.

The real weights would be a poor test: a layer that starts at zero hides all that comes before it.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from agspeed_oss._torch.distributed import map_tensors, tensors_in

from .skeleton import copied, rebuilt

log = logging.getLogger(__name__)

# Of a tensor's norm. Sums in another order differ by 1e-6, or by 1e-3 with TF32; a wrong split by about 1.
TOLERANCE = 3e-3


class Trial:
    """All ranks of the mesh hold the same trials, in the same order."""

    def __init__(
        self, skeleton: nn.Module, live: nn.Module, args: Any, kwargs: Any, mesh: DeviceMesh
    ) -> None:
        self.mesh, self._skeleton = mesh, skeleton
        self._device = torch.device(mesh.device_type)
        buffers = dict(live.named_buffers())
        self._buffers = {blank: buffers[name] for name, blank in skeleton.named_buffers()}
        self._inputs = args, kwargs
        self._expected: dict[bool, list[Tensor | None]] = {}

    def replica(self) -> nn.Module:
        """The same one each time. It has no dropout, but its batch norm looks across the input."""
        generator = self._generator()

        def make(tensor: Tensor) -> Tensor:
            if tensor in self._buffers:
                return _in_full_precision(self._buffers[tensor]).clone()
            noise = torch.randn(tensor.shape, generator=generator, device=self._device)
            return _in_full_precision(noise.mul_(tensor.shape[1:].numel() ** -0.5).to(tensor.dtype))

        replica = rebuilt(self._skeleton, make)
        for module in replica.modules():
            module.training = hasattr(module, "track_running_stats")
        return replica

    def inputs(self) -> tuple[Any, Any]:
        """The real ones, but for the hidden state. That comes first, and may be all zeros."""
        made = {}
        for number, real in enumerate(dict.fromkeys(tensors_in(self._inputs))):
            x = _in_full_precision(real).clone()
            if is_hidden := number == 0 and x.is_floating_point():
                x.normal_(generator=self._generator(1))
            # No leaf, since the block may write to it.
            made[id(real)] = x.requires_grad_(is_hidden or real.requires_grad).clone()
        return copied(self._inputs, made)  # it may write to a key-value cache too

    @contextmanager
    def running(self, gradients: bool) -> Iterator[None]:
        saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)  # unlike the caller
        with torch.autocast(self._device.type, enabled=False), torch.set_grad_enabled(gradients), saving:
            yield

    def attention(self) -> dict[str, set[int]]:
        """The modules that call it, and their numbers of heads."""
        replica, (args, kwargs) = self.replica(), self.inputs()
        with self.running(gradients=False), _AttentionCalls(replica) as seen:
            replica(*args, **kwargs)
        return seen.heads

    def passes(self, rewrite: Callable[[nn.Module], object], gradients: bool) -> bool:
        if gradients not in self._expected:
            self._expected[gradients] = self._results(self.replica(), gradients)
        try:
            rewrite(replica := self.replica())
            agrees = _agree(self._results(replica, gradients), self._expected[gradients])
        except (dist.DistError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # every rank has the same shapes, and so raises at the same place
            log.debug("a split of %s failed its trial: %s", type(self._skeleton).__name__, error)
            agrees = False
        vote = torch.tensor(int(agrees), device=self._device)
        dist.all_reduce(vote, dist.ReduceOp.MIN, self.mesh.get_group())
        return bool(vote)

    def _results(self, replica: nn.Module, gradients: bool) -> list[Tensor | None]:
        with self.running(gradients):
            args, kwargs = self.inputs()
            sources = [x for x in tensors_in((args, kwargs)) if x.requires_grad]
            sources += replica.requires_grad_().parameters()
            results: list[Tensor | None] = [*tensors_in(replica(*args, **kwargs))]
            if roots := [x for x in tensors_in(results) if gradients and x.requires_grad]:
                generator = self._generator(2)
                upstream = [x.new_empty(x.shape).normal_(generator=generator) for x in roots]
                results += torch.autograd.grad(roots, sources, upstream, allow_unused=True)
        return map_tensors(lambda x: (x.full_tensor() if isinstance(x, DTensor) else x).detach(), results)

    def _generator(self, seed: int = 0) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(seed)


def _in_full_precision(x: Tensor) -> Tensor:
    return x.detach().float() if x.dtype in (torch.float16, torch.bfloat16) else x.detach()


def _agree(found: list[Tensor | None], expected: list[Tensor | None]) -> bool:
    if [getattr(x, "shape", None) for x in found] != [getattr(x, "shape", None) for x in expected]:
        return False
    # A gradient that is zero by symmetry, as that of the keys' bias, is all rounding.
    floor = 1e-4 * sum(x.float().norm() for x in tensors_in(expected)[:1])
    return all(
        torch.equal(ours, theirs)
        or (ours.float() - theirs.float()).norm() <= TOLERANCE * theirs.float().norm() + floor
        for ours, theirs in zip(tensors_in(found), tensors_in(expected), strict=True)
    )


class _AttentionCalls(TorchFunctionMode):
    def __init__(self, block: nn.Module) -> None:
        self.heads: dict[str, set[int]] = {}
        self._running: list[str] = []
        for name, module in block.named_modules():
            module.register_forward_pre_hook(partial(self._enter, name))
            module.register_forward_hook(self._leave)

    def _enter(self, name: str, *_: Any) -> None:
        self._running.append(name)

    def _leave(self, *_: Any) -> None:
        self._running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            counts = (x.shape[1] for x in tensors_in((args, kwargs))[:2] if x.dim() == 4)
            self.heads.setdefault(self._running[-1], set()).update(counts)
        return func(*args, **kwargs or {})
