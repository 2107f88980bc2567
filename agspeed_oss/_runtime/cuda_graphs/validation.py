"""Before a recording is used, it is compared with plain runs and raced against them. None leaves a trace."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import Launch, View
from agspeed_oss._compiler.target import DeviceGraph, forked_rng, target_of
from agspeed_oss._runtime.autotune.autotuner import Times
from agspeed_oss._runtime.autotune.first_run import agree
from agspeed_oss._runtime.executor.executable import Executable

from .graph import CudaGraph, Stage

PLAIN, REPLAY = "launches", "replay"
ROUNDS = 3
SAMPLES = 4096  # of each result; whole copies would set the peak of memory


class ReplayDiffers(Exception):
    pass


class Validation:
    def __init__(
        self,
        executable: Executable,
        record: Callable[[Callable[[], Any]], tuple[DeviceGraph, Any]],
        stage: Stage,
        inputs: Sequence[Any],
        as_plain: Callable[[Sequence[Any]], list[Any]],
        written: Collection[int],
        visible: int,
        device: torch.device,
    ) -> None:
        """`as_plain` gives a list of inputs as a plain run needs them."""
        self._executable, self._record, self._stage, self._device = executable, record, stage, device
        self._inputs, self._as_plain, self._visible = inputs, as_plain, visible
        self._before = {n: inputs[n].clone() for n in written}
        self.homes: dict[
            torch.UntypedStorage, torch.device
        ] = {}  # of results that a plain run puts elsewhere

        # What a library saves for its own backward may be partly undefined.
        program = executable.program
        ours = {
            buffer
            for instruction in program.instructions
            if isinstance(instruction, Launch)
            for buffer in instruction.writes
        }
        self._compared = [
            n
            for n, output in enumerate(program.outputs)
            if n < visible or (isinstance(output, View) and output.buffer in ours)
        ]

    def times(self) -> Times:
        plain = self._as_plain(self._inputs)
        seconds = self._best(lambda: self._executable.run(list(plain)))
        cuda_graph = self.cuda_graph
        return {PLAIN: seconds, REPLAY: self._best(lambda: cuda_graph.replay(self._inputs))}

    @cached_property
    def cuda_graph(self) -> CudaGraph:
        (expected, devices), (again, _) = self._plain_run(), self._plain_run()
        with self._unnoticed():
            device_graph, outputs = self._record(
                lambda: self._executable.run(self._stage.staged(self._inputs))
            )
        for output, home in zip(outputs, devices, strict=True):
            if isinstance(output, Tensor) and output.device != home:
                self.homes[output.untyped_storage()] = home
        constants = [c for c in self._executable.program.constants.values() if isinstance(c, Tensor)]
        cuda_graph = CudaGraph(device_graph, self._stage, self._inputs, outputs, self._visible, constants)
        with self._unnoticed():
            found = self._samples(cuda_graph.replay(self._inputs), self._inputs)
        # Some libraries add in no fixed order, and the second plain run shows how much that matters.
        if not all(agree(*each) for each in zip(found, expected, again, strict=True)):
            raise ReplayDiffers
        return cuda_graph

    def _plain_run(self) -> tuple[list[Tensor], list[Any]]:
        """On the very memory that will be recorded, since a new alignment needs a new binary."""
        with self._unnoticed():
            self._stage.copy_in(self._inputs)
            staged = self._stage.staged(self._inputs)
            outputs = self._executable(self._as_plain(staged))
            return self._samples(outputs, staged), [getattr(output, "device", None) for output in outputs]

    def _samples(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Tensor]:
        results = [*(outputs[n] for n in self._compared), *(inputs[n] for n in self._before)]
        return [
            result.take(torch.arange(0, result.numel(), result.numel() // SAMPLES | 1, device=result.device))
            for result in results
            if isinstance(result, Tensor)
        ]

    def _best(self, run: Callable[[], Any]) -> float:
        def once() -> float:
            with self._unnoticed():
                return target_of(self._device).wall_time(run, self._device)

        return min(once() for _ in range(ROUNDS))

    @contextlib.contextmanager
    def _unnoticed(self) -> Iterator[None]:
        try:
            with forked_rng([self._device]):
                yield
        finally:
            for n, before in self._before.items():
                self._inputs[n].data.copy_(before)
