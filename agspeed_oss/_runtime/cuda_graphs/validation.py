"""Captures a CUDA graph and validates it: a replay must agree with plain launches, and be faster."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Launch, View
from agspeed_oss._compiler.target import DeviceGraph, target_of
from agspeed_oss._runtime.agreement import agree, in_their_own_precision, sample
from agspeed_oss._runtime.autotune.autotuner import Times
from agspeed_oss._runtime.dry_run import dry_run
from agspeed_oss._runtime.executor.executable import Executable

from .graph import CudaGraph, StaticInputs

PLAIN, REPLAY = "launches", "replay"
ROUNDS = 3


class ReplayDiffers(Exception):
    pass


class Validation:
    def __init__(
        self,
        executable: Executable,
        capture: Callable[[Callable[[], Any]], tuple[DeviceGraph, Any]],
        static: StaticInputs,
        inputs: Sequence[Any],
        as_plain: Callable[[Sequence[Any]], list[Any]],
        written: Collection[int],
        visible: int,
        device: torch.device,
    ) -> None:
        """`as_plain` gives a list of inputs as a plain run needs them."""
        self._executable, self._capture, self._static, self._device = executable, capture, static, device
        self._inputs, self._as_plain, self._visible = inputs, as_plain, visible
        self._before = {n: inputs[n].clone() for n in written}
        self.homes = dict[torch.UntypedStorage, torch.device]()  # where a plain run puts results that moved

        # What a library saves for its own backward may be partly undefined.
        program = executable.program
        ours = {buffer for inst in program.instructions if isinstance(inst, Launch) for buffer in inst.writes}
        defined = {n for n, out in enumerate(program.outputs) if isinstance(out, View) and out.buffer in ours}
        self._compared = sorted({*range(visible), *defined})

    def times(self) -> Times:
        plain = self._as_plain(self._inputs)
        seconds = self._best(lambda: self._executable.run(list(plain)))
        cuda_graph = self.cuda_graph
        return {PLAIN: seconds, REPLAY: self._best(lambda: cuda_graph.replay(self._inputs))}

    @cached_property
    def cuda_graph(self) -> CudaGraph:
        (expected, devices), (again, _) = self._plain_run(), self._plain_run()
        staged = self._static.staged(self._inputs)
        with self._dry_run():
            device_graph, outputs = self._capture(lambda: self._executable.run([*staged]))
        for output, home in zip(outputs, devices, strict=True):
            if isinstance(output, Tensor) and output.device != home:
                self.homes[output.untyped_storage()] = home
        constants = [c for c in self._executable.program.constants.values() if isinstance(c, Tensor)]
        cuda_graph = CudaGraph(device_graph, self._static, self._inputs, outputs, self._visible, constants)
        with self._dry_run():
            found = self._samples(cuda_graph.replay(self._inputs), self._inputs)
        # Some libraries add in no fixed order, and the second plain run shows how much that matters.
        compared = starmap(in_their_own_precision, zip(found, expected, again, strict=True))
        if not all(starmap(agree, compared)):
            raise ReplayDiffers
        return cuda_graph

    def _plain_run(self) -> tuple[list[Tensor], list[Any]]:
        """Runs on the very memory that will be captured, since a new alignment needs a new binary."""
        with self._dry_run():
            self._static.copy_in(self._inputs)
            staged = self._static.staged(self._inputs)
            outputs = self._executable(self._as_plain(staged))
            return self._samples(outputs, staged), [getattr(output, "device", None) for output in outputs]

    def _samples(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Tensor]:
        results = [*(outputs[n] for n in self._compared), *(inputs[n] for n in self._before)]
        return [sample(result) for result in results if isinstance(result, Tensor)]

    def _best(self, run: Callable[[], Any]) -> float:
        def once() -> float:
            with self._dry_run():
                return target_of(self._device).wall_time(run, self._device)

        return min(once() for _ in range(ROUNDS))

    @contextlib.contextmanager
    def _dry_run(self) -> Iterator[None]:
        try:
            with dry_run(self._device):
                yield
        finally:
            for n, before in self._before.items():
                self._inputs[n].data.copy_(before)
