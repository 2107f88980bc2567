"""Decides, call by call, whether a graph's forward and backward are replayed, recorded, or run plainly.

A plain run is always right, so it is the answer to anything unusual. Each program has at most one recording,
made once its calls have been alike for a while. Backward's is made on what forward's lends, and in its pool.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import Buffer, Call, Instruction, Program, variables_in
from agspeed_oss._compiler.target import GraphCapturer, target_of
from agspeed_oss._runtime.autotune.autotuner import Autotuner
from agspeed_oss._runtime.executor.executable import Executable, Observer
from agspeed_oss._torch.compat.cuda_graphs import ops_are_intercepted
from agspeed_oss._torch.dynamo.utils import summary

from .graph import CudaGraph, NotReplayable, Stage
from .validation import PLAIN, REPLAY, ReplayDiffers, Validation

log = logging.getLogger(__name__)

# How many calls in a row must be alike. Each recording makes the wait for the next one longer.
PATIENCE, PATIENCE_IF_SIZES_VARY, PATIENCE_GROWTH = 2, 8, 4

_ON_THE_DEVICE_ALONE = ("aten.", "prims.", "agspeed_graph.")
_ASKS_THE_HOST = {"data_dependent_output", "dynamic_output_shape", "cudagraph_unsafe"}

_everyone: weakref.WeakSet[CudaGraphManager] = weakref.WeakSet()


def release_all() -> None:
    """For when a graph may have run for the last time. Those that are still in use are soon recorded anew."""
    for cuda_graphs in list(_everyone):
        cuda_graphs.release()


class _Candidate:
    """A program that could be recorded, and what its calls have been like."""

    def __init__(
        self,
        executable: Executable,
        device: torch.device,
        capturer: GraphCapturer,
        name: str,
        key: object,
        visible: int | None,
        written: Collection[int],
    ) -> None:
        program = executable.program
        self.executable, self.device, self.capturer = executable, device, capturer
        self.name, self.key, self.written = name, key, written
        self.visible = len(program.outputs) if visible is None else visible
        used = {
            *variables_in(program.outputs),
            *(v for instruction in program.instructions for v in instruction.reads),
        }
        self.read = [n for n, variable in enumerate(program.inputs) if variable in used or n in written]
        self._objects = [n for n in self.read if not isinstance(program.inputs[n], Buffer)]
        self.start_over()

    def start_over(self) -> None:
        self.cuda_graph: CudaGraph | None = None
        self.recorded_under: Any = None
        self.patience = PATIENCE_IF_SIZES_VARY if self.executable.program.symbols else PATIENCE
        self.streak = 0
        self._last: Any = None
        self._places: dict[int, Any] = {}

    def describe(self, inputs: Sequence[Any]) -> Any:
        """All that a recording takes for granted about its inputs, but for where they lie."""
        objects = (inputs[n] for n in self._objects)
        described = [(v.shape, v.stride()) if isinstance(v, Tensor) else v for v in objects]
        return self.executable.given_sizes(inputs), described

    def is_due(self, circumstances: Any, inputs: Sequence[Any]) -> bool:
        """Notes a call that its recording does not fit."""
        self.streak = self.streak + 1 if circumstances == self._last else 1
        self._last = circumstances
        if self.streak == self.patience // 2:
            self._places = self._places_of(inputs)
        return self.streak >= self.patience

    def staying(self, inputs: Sequence[Any]) -> set[int]:
        return {n for n, place in self._places_of(inputs).items() if place == self._places.get(n, ())}

    def _places_of(self, inputs: Sequence[Any]) -> dict[int, Any]:
        """A new batch often gets the last one's address, but never its storage."""
        tensors = ((n, inputs[n]) for n in self.read if _has_memory(inputs[n]))
        return {n: (StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr()) for n, tensor in tensors}


class CudaGraphManager:
    def __init__(self, autotuner: Autotuner) -> None:
        self._autotuner = autotuner
        self._forward: _Candidate | None = None
        self._candidates: dict[Executable, _Candidate] = {}
        self._busy = threading.Lock()
        self._homes = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.device]()
        _everyone.add(self)

    @property
    def are_possible(self) -> bool:
        return self._forward is not None

    @property
    def calls_until_captured(self) -> int:
        return max(candidate.patience for candidate in self._candidates.values())

    def register_forward(
        self, executable: Executable, name: str, key: object, visible: int | None, written: Collection[int]
    ) -> None:
        self._forward = self._offer(executable, name, key, visible, written)

    def register_backward(self, executable: Executable, name: str, key: object) -> None:
        if self._forward:
            self._offer(executable, name, key, None, ())

    def _offer(self, executable: Executable, *details: Any) -> _Candidate | None:
        device = _only_device(executable.program)
        if device and (capturer := target_of(device).capturer(device)):
            self._candidates[executable] = _Candidate(executable, device, capturer, *details)
        return self._candidates.get(executable)

    def release(self) -> None:
        """Frees the recordings. What they have lent lives on."""
        for candidate in self._drop(self._candidates.values()):
            candidate.start_over()

    @staticmethod
    def _drop(candidates: Iterable[_Candidate]) -> list[_Candidate]:
        """Those that had a recording. During the user's own capture, which this would spoil, none."""
        recorded = [c for c in list(candidates) if c.cuda_graph and c.capturer.circumstances() is not None]
        for candidate in recorded:
            target_of(candidate.device).synchronize(candidate.device)  # a replay may be under way
            candidate.cuda_graph = None
        return recorded

    def _drop_orphan(self, cuda_graph: weakref.ref[CudaGraph]) -> None:
        if self._forward and self._forward.cuda_graph is cuda_graph():
            self._drop(self._candidates.values())

    def give_up(self) -> None:
        self.release()
        self._forward, self._candidates = None, {}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with self._busy:
            yield

    def run(self, executable: Executable, inputs: list[Any], observer: Observer | None) -> Sequence[Any]:
        """As `Executable.__call__`."""
        candidate = self._candidates.get(executable)
        if candidate and self._busy.acquire(blocking=False):
            try:
                if cuda_graph := self._recording_for(candidate, inputs, is_observed=observer is not None):
                    outputs = cuda_graph.replay(inputs)
                    inputs.clear()
                    return outputs
            finally:
                self._busy.release()
        if self._homes:
            inputs[:] = self.as_plain(inputs)
        return executable(inputs, observer)

    def as_plain(self, inputs: Sequence[Any]) -> list[Any]:
        """Attention leaves its seed on the device in a recording, and reads it on the host outside one."""
        return [
            value.to(self._homes[value.untyped_storage()])
            if _has_memory(value) and value.untyped_storage() in self._homes
            else value
            for value in inputs
        ]

    def _recording_for(
        self, candidate: _Candidate, inputs: Sequence[Any], is_observed: bool
    ) -> CudaGraph | None:
        # Hooks on saved tensors, and a forward inside backward, are how checkpoints save the memory that a
        # recording would keep.
        is_recomputing = candidate is self._forward and _torch.backward_is_running()
        is_unusual = is_observed or is_recomputing or _torch.autograd_is_watched() or ops_are_intercepted()
        state, cuda_graph = candidate.capturer.circumstances(), candidate.cuda_graph
        if state is None or (is_unusual and cuda_graph):
            return None
        circumstances = state, candidate.describe(inputs)
        if cuda_graph and candidate.recorded_under == circumstances and cuda_graph.stage.fits(inputs):
            candidate.streak = 0
            return None if cuda_graph.is_on_loan else cuda_graph
        if not candidate.is_due(circumstances, inputs) or is_unusual:  # a first call is, and still counts
            return None
        return self._record(candidate, circumstances, inputs)

    def _record(self, candidate: _Candidate, circumstances: Any, inputs: Sequence[Any]) -> CudaGraph | None:
        lender, borrowed = None, set[int]()
        if candidate is not self._forward:
            if not (lender := self._forward.cuda_graph if self._forward else None):
                return None
            tensors = (n for n in candidate.read if _has_memory(inputs[n]))
            if not (borrowed := {n for n in tensors if inputs[n].untyped_storage() in lender.lent}):
                return None
        self._drop([candidate] if lender else self._candidates.values())
        candidate.streak, candidate.patience = 0, candidate.patience * PATIENCE_GROWTH
        if not candidate.capturer.may_capture():
            return None
        staying = candidate.staying(inputs) | borrowed
        try:
            with torch.no_grad():
                cuda_graph = self._validate(candidate, inputs, staying, lender)
        except ReplayDiffers:
            log.warning("%s will not be replayed, because a replay differed from a plain run", candidate.name)
            cuda_graph, lender = None, None  # the fault may lie in either
        except Exception as error:  # if the input is at fault, the plain run will tell
            log.debug("%s will not be replayed: %s", candidate.name, summary(error))
            cuda_graph = None
        if cuda_graph:
            candidate.cuda_graph, candidate.recorded_under = cuda_graph, circumstances
            if (
                staying and not lender
            ):  # Dynamo keeps a graph after its model is deleted, or has left the device
                largest = max((inputs[n].untyped_storage() for n in staying), key=len)
                weakref.finalize(largest, self._drop_orphan, weakref.ref(cuda_graph)).atexit = False
            return cuda_graph
        if lender:
            del self._candidates[candidate.executable]
        else:
            self.give_up()
        target_of(candidate.device).release_spare_memory()
        return None

    def _validate(
        self, candidate: _Candidate, inputs: Sequence[Any], staying: set[int], lender: CudaGraph | None
    ) -> CudaGraph | None:
        """None if it loses its race."""
        device, written = candidate.device, candidate.written
        tensors = [n for n in candidate.read if not isinstance(inputs[n], int | float | None)]
        if not all(_has_memory(inputs[n]) and inputs[n].device == device for n in tensors):
            raise NotReplayable("an input is neither a number nor a plain tensor on its device")
        validation = Validation(
            candidate.executable,
            partial(candidate.capturer.record, beside=lender and lender.device_graph),
            Stage(inputs, tensors, staying, written),
            inputs,
            self.as_plain,
            written,
            candidate.visible,
            device,
        )
        key = candidate.key, [inputs[n].shape for n in tensors]
        if (
            self._autotuner.choose(candidate.name, key, device, (PLAIN, REPLAY), validation.times).winner
            == PLAIN
        ):
            return None
        cuda_graph = validation.cuda_graph
        self._homes.update(validation.homes)
        return cuda_graph


def _has_memory(value: Any) -> bool:
    return _torch.is_plain_tensor(value) and not _torch.is_zero_tensor(value)


def _only_device(program: Program) -> torch.device | None:
    """None if the host has a part in the work, which a replay would leave out."""
    variables = (v for instruction in program.instructions for v in (*instruction.reads, *instruction.writes))
    devices = {v.device for v in variables if isinstance(v, Buffer) and v not in program.constants}
    draws_apart = any(isinstance(constant, torch.Generator) for constant in program.constants.values())
    if len(devices) != 1 or draws_apart or any(map(_involves_the_host, program.instructions)):
        return None
    return devices.pop()


def _involves_the_host(instruction: Instruction) -> bool:
    if not isinstance(instruction, Call) or instruction.origin.op == "aten.index":  # only a mask makes it ask
        return False
    tags = {tag.name for tag in getattr(instruction.target, "tags", ())}
    return not instruction.origin.op.startswith(_ON_THE_DEVICE_ALONE) or not tags.isdisjoint(_ASKS_THE_HOST)
