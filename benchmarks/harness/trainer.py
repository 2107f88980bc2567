"""Trains one workload as one arm does, in that arm's process."""

import copy
import random
import resource
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from benchmarks.harness import floor, gradients, widening, workload_file
from benchmarks.harness.errors import BenchmarkError
from benchmarks.harness.levers import LEVERS, switch_off
from benchmarks.harness.settings import INDUCTOR_MODES, Settings

_TIMED_BATCHES = 4
_EAGER_RUNS = 3


class Trainer:
    def __init__(self, arm: str, name: str, precision: str, settings: Settings) -> None:
        self._arm, self._device, self._bf16 = arm, settings.device, precision == "bf16"
        self._backend = "cpp" if arm in LEVERS else settings.backend  # or a slowed graph would run eagerly
        if self._bf16 and self._device == "cpu" and not _is_ours(arm):
            widening.widen_gemms()
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        workload = workload_file.load(settings.workloads)[name]
        self._model, losses = workload_file.build(workload, settings.scale, self._device, _TIMED_BATCHES + 1)
        *self._timed_losses, self._checked_loss = losses
        trainable = [p for p in self._model.parameters() if p.requires_grad]
        self._optimizer = torch.optim.AdamW(trainable, 1e-4, fused=True)
        start = time.perf_counter()
        self._wrapped = _wrap(self._model, arm, self._backend)
        self._wrapping_seconds = time.perf_counter() - start

    def warm_up(self, steps: int) -> float:
        """Returns the seconds taken by wrapping the model and by its first steps."""
        return self._wrapping_seconds + sum(map(self.step, range(steps)))

    def step(self, index: int) -> float:
        """Returns the seconds taken by one forward, backward and optimizer step."""
        start = time.perf_counter()
        self._backpropagate(self._timed_losses[index % _TIMED_BATCHES], self._bf16)
        self._optimizer.step()
        self._optimizer.zero_grad()
        torch.get_device_module(self._device).synchronize()
        return time.perf_counter() - start

    def tuned(self) -> bool:
        return not _is_ours(self._arm) or self._report()["tuning"]["done"]

    def require_kernels(self) -> None:
        """A time that is credited to a named back end must not be eager's."""
        if not _is_ours(self._arm) or self._backend == "auto":
            return
        report = self._report()
        if eager := [graph["name"] for graph in report["graphs"] if not graph["compiled"]]:
            raise BenchmarkError(f"{', '.join(eager)} ran eagerly")
        if not any(kernel["backend"] == self._backend for kernel in report["kernels"]):
            raise BenchmarkError(f"no {self._backend} kernel ran")

    def require_replays(self) -> None:
        """On a GPU, our time must be that of CUDA graphs, unless they were timed and lost."""
        if not _is_ours(self._arm) or self._device != "cuda":
            return
        for graph in self._report()["graphs"]:
            if (reason := graph["not_replayed_because"]) not in (None, "plain launches measured faster"):
                raise BenchmarkError(f"{graph['name']} was not replayed as CUDA graphs, because {reason}")

    def _report(self) -> dict[str, Any]:
        import agspeed_oss

        return agspeed_oss.report(self._model).to_dict()

    def peak_mb(self) -> float:
        if self._device == "cuda":
            return torch.cuda.max_memory_reserved() / 2**20
        units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mb

    def floor_seconds(self) -> float:
        dtype = torch.bfloat16 if self._bf16 else torch.float32
        # The FLOP count is the same in fp32, and many processors get there much sooner.
        step = partial(self._backpropagate, self._checked_loss, bf16=False)
        return floor.floor_seconds(step, dtype, self._device)

    def save_reference(self, path: Path) -> None:
        """Writes these weights and their gradients. The eager arm does it once, for all arms."""
        weights = copy.deepcopy(self._model.state_dict())
        exact = self._gradients(weights, bf16=False)
        torch.save((weights, exact, [self._gradients(weights, self._bf16) for _ in range(_EAGER_RUNS)]), path)

    def gradient_error(self, reference: Path) -> float:
        """Checks the very model that was timed, at the reference's weights."""
        weights, exact, eager_runs = torch.load(reference, mmap=True, weights_only=False)
        return gradients.error(self._gradients(weights, self._bf16), exact, eager_runs)

    def _gradients(self, weights: dict[str, Any], bf16: bool) -> list[Tensor]:
        self._model.load_state_dict(weights)
        self._backpropagate(self._checked_loss, bf16)
        found = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._model.parameters()]
        self._model.zero_grad()
        return [gradient.cpu() for gradient in found]

    def _backpropagate(self, loss_of: workload_file.Loss, bf16: bool) -> None:
        with torch.autocast(self._device, torch.bfloat16, enabled=bf16):
            loss = loss_of(self._wrapped)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise BenchmarkError(f"the loss must be a tensor with one element, not {got}")
        loss.backward()


def _is_ours(arm: str) -> bool:
    return arm.startswith("agspeed") or arm in LEVERS


def _wrap(model: nn.Module, arm: str, backend: str) -> Callable:
    if arm.startswith("inductor"):
        return torch.compile(model, mode=INDUCTOR_MODES.get(arm))
    if _is_ours(arm):
        import agspeed_oss  # here, so that the other arms' processes never see it

        if arm in LEVERS:
            switch_off(arm)
        return agspeed_oss.optimize(model, backend=backend, strict=True)
    return model
