"""Decides, call by call, whether a program is captured in a CUDA graph, replayed, or launched plainly.

A plain run is always right, so it is the answer to anything unusual. Each program has at most one CUDA graph,
captured after a warm-up of like calls. Backward's reads what forward's lends, and shares its pool.
"""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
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
from agspeed_oss._torch.dynamo.utils import summary

from .graph import CudaGraph, NotReplayable, StaticInputs
from .validation import PLAIN, REPLAY, ReplayDiffers, Validation

log = logging.getLogger(__name__)

# How many calls in a row must be alike. Each capture makes the wait for the next one longer.
WARM_UP, WARM_UP_IF_DYNAMIC, WARM_UP_GROWTH = 2, 8, 4

_ON_THE_DEVICE_ALONE = ("aten.", "prims.", "agspeed_graph.")
_ASKS_THE_HOST = {"data_dependent_output", "dynamic_output_shape", "cudagraph_unsafe"}

_managers: weakref.WeakSet[CudaGraphManager] = weakref.WeakSet()


def release_all() -> None:
    """Frees every CUDA graph, since some may be dead. Those still in use are soon captured again."""
    for manager in list(_managers):
        manager.release()


class _Capturable:
    """A program that could be captured, and what its calls have been like."""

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
        used = {*variables_in(program.outputs), *(v for inst in program.instructions for v in inst.reads)}
        self.read = [n for n, variable in enumerate(program.inputs) if variable in used or n in written]
        self._objects = [n for n in self.read if not isinstance(program.inputs[n], Buffer)]
        self.start_over()

    def start_over(self) -> None:
        self.cuda_graph: CudaGraph | None = None
        self.captured_under: Any = None
        self.warm_up = WARM_UP_IF_DYNAMIC if self.executable.program.symbols else WARM_UP
        self.streak = 0
        self._last: Any = None
        self._places: dict[int, Any] = {}

    def describe(self, inputs: Sequence[Any]) -> Any:
        """Returns all that a CUDA graph assumes about its inputs, except their addresses."""
        objects = (inputs[n] for n in self._objects)
        described = [(v.shape, v.stride()) if isinstance(v, Tensor) else v for v in objects]
        return self.executable.given_sizes(inputs), described

    def is_due(self, capture_state: Any, inputs: Sequence[Any]) -> bool:
        """Counts a call that no CUDA graph fits, and says whether the warm-up is over."""
        self.streak = self.streak + 1 if capture_state == self._last else 1
        self._last = capture_state
        if self.streak == self.warm_up // 2:
            self._places = self._places_of(inputs)
        return self.streak >= self.warm_up

    def in_place(self, inputs: Sequence[Any]) -> set[int]:
        return {n for n, place in self._places_of(inputs).items() if place == self._places.get(n, ())}

    def _places_of(self, inputs: Sequence[Any]) -> dict[int, Any]:
        """A new batch often gets the last one's address, but never its storage."""
        tensors = ((n, inputs[n]) for n in self.read if _has_memory(inputs[n]))
        return {n: (StorageWeakRef(tensor.untyped_storage()), tensor.data_ptr()) for n, tensor in tensors}


class CudaGraphManager:
    def __init__(self, autotuner: Autotuner) -> None:
        self._autotuner = autotuner
        self._forward: _Capturable | None = None
        self._entries: dict[Executable, _Capturable] = {}
        self._busy = threading.Lock()
        self._homes = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.device]()
        _managers.add(self)

    @property
    def are_possible(self) -> bool:
        return self._forward is not None

    @property
    def calls_until_captured(self) -> int:
        return max(entry.warm_up for entry in self._entries.values())

    def register_forward(
        self, executable: Executable, name: str, key: object, visible: int | None, written: Collection[int]
    ) -> None:
        self._forward = self._register(executable, name, key, visible, written)

    def register_backward(self, executable: Executable, name: str, key: object) -> None:
        if self._forward:
            self._register(executable, name, key, None, ())

    def _register(self, executable: Executable, *details: Any) -> _Capturable | None:
        device = _only_device(executable.program)
        if device and (capturer := target_of(device).capturer(device)):
            self._entries[executable] = _Capturable(executable, device, capturer, *details)
        return self._entries.get(executable)

    def release(self) -> None:
        """Frees the CUDA graphs. The tensors that they have lent live on."""
        for entry in self._drop(self._entries.values()):
            entry.start_over()

    @staticmethod
    def _drop(entries: Iterable[_Capturable]) -> list[_Capturable]:
        """Frees their graphs, except during the user's own capture, and returns those that had one."""
        captured = [c for c in list(entries) if c.cuda_graph and c.capturer.capture_state() is not None]
        for entry in captured:
            target_of(entry.device).synchronize(entry.device)  # a replay may be under way
            entry.cuda_graph = None
        return captured

    def _drop_orphan(self, cuda_graph: weakref.ref[CudaGraph]) -> None:
        if self._forward and self._forward.cuda_graph is cuda_graph():
            self._drop(self._entries.values())

    def give_up(self) -> None:
        self.release()
        self._forward, self._entries = None, {}

    def paused(self) -> threading.Lock:
        return self._busy

    def run(self, executable: Executable, inputs: list[Any], observer: Observer | None) -> Sequence[Any]:
        """Does what `executable(inputs, observer)` does, by a replay if it can."""
        entry = self._entries.get(executable)
        if entry and self._busy.acquire(blocking=False):
            try:
                if cuda_graph := self._graph_for(entry, inputs, is_observed=observer is not None):
                    outputs = cuda_graph.replay(inputs)
                    inputs.clear()
                    return outputs
            finally:
                self._busy.release()
        if self._homes:
            inputs[:] = self.as_plain(inputs)
        return executable(inputs, observer)

    def as_plain(self, inputs: Sequence[Any]) -> list[Any]:
        """Moves attention's seed back: a CUDA graph leaves it on the device, and a plain run on the host."""
        homes = (self._homes.get(value.untyped_storage()) if _has_memory(value) else None for value in inputs)
        return [value.to(home) if home else value for value, home in zip(inputs, homes, strict=True)]

    def _graph_for(self, entry: _Capturable, inputs: Sequence[Any], is_observed: bool) -> CudaGraph | None:
        # Hooks on saved tensors, and a forward inside backward, are how checkpoints save the memory that a
        # CUDA graph would keep.
        is_recomputing = entry is self._forward and _torch.backward_is_running()
        is_unusual = is_observed or is_recomputing or _torch.watcher() is not None
        state, cuda_graph = entry.capturer.capture_state(), entry.cuda_graph
        if state is None or (is_unusual and cuda_graph):
            return None
        capture_state = state, entry.describe(inputs)
        if cuda_graph and entry.captured_under == capture_state and cuda_graph.static.fits(inputs):
            entry.streak = 0
            return None if cuda_graph.is_on_loan else cuda_graph
        if not entry.is_due(capture_state, inputs) or is_unusual:  # an unusual call counts to the warm-up
            return None
        return self._capture(entry, capture_state, inputs)

    def _capture(self, entry: _Capturable, capture_state: Any, inputs: Sequence[Any]) -> CudaGraph | None:
        lender, borrowed = None, set[int]()
        if entry is not self._forward:
            if not (lender := self._forward.cuda_graph if self._forward else None):
                return None
            tensors = (n for n in entry.read if _has_memory(inputs[n]))
            if not (borrowed := {n for n in tensors if inputs[n].untyped_storage() in lender.lent}):
                return None
        self._drop([entry] if lender else self._entries.values())
        entry.streak, entry.warm_up = 0, entry.warm_up * WARM_UP_GROWTH
        if not entry.capturer.may_capture():
            return None
        in_place = entry.in_place(inputs) | borrowed
        try:
            with torch.no_grad():
                cuda_graph = self._validate(entry, inputs, in_place, lender)
        except ReplayDiffers:
            log.warning("%s will not be replayed, because a replay differed from a plain run", entry.name)
            cuda_graph, lender = None, None  # the fault may lie in either
        except Exception as error:  # if the input is at fault, the plain run will tell
            log.debug("%s will not be replayed: %s", entry.name, summary(error))
            cuda_graph = None
        if cuda_graph:
            entry.cuda_graph, entry.captured_under = cuda_graph, capture_state
            if in_place and not lender:  # Dynamo keeps a graph after its model is deleted or moved
                largest = max((inputs[n].untyped_storage() for n in in_place), key=len)
                weakref.finalize(largest, self._drop_orphan, weakref.ref(cuda_graph)).atexit = False
            return cuda_graph
        if lender:
            del self._entries[entry.executable]
        else:
            self.give_up()
        target_of(entry.device).release_spare_memory()
        return None

    def _validate(
        self, entry: _Capturable, inputs: Sequence[Any], in_place: set[int], lender: CudaGraph | None
    ) -> CudaGraph | None:
        """Returns the captured graph, or None if plain launches are faster."""
        device, written = entry.device, entry.written
        tensors = [n for n in entry.read if not isinstance(inputs[n], int | float | None)]
        if not all(_has_memory(inputs[n]) and inputs[n].device == device for n in tensors):
            raise NotReplayable("an input is neither a number nor a plain tensor on its device")
        validation = Validation(
            entry.executable,
            partial(entry.capturer.capture, beside=lender and lender.device_graph),
            StaticInputs(inputs, tensors, in_place, written),
            inputs,
            self.as_plain,
            written,
            entry.visible,
            device,
        )
        key = entry.key, [inputs[n].shape for n in tensors]
        if self._autotuner.choose(entry.name, key, device, (PLAIN, REPLAY), validation.times).winner == PLAIN:
            return None
        cuda_graph = validation.cuda_graph
        self._homes.update(validation.homes)
        return cuda_graph


def _has_memory(value: Any) -> bool:
    return _torch.is_plain_tensor(value) and not _torch.is_zero_tensor(value)


def _only_device(program: Program) -> torch.device | None:
    """Returns the program's device, or None if the host does work that a replay would leave out."""
    variables = (v for inst in program.instructions for v in (*inst.reads, *inst.writes))
    devices = {v.device for v in variables if isinstance(v, Buffer) and v not in program.constants}
    has_own_generator = any(isinstance(constant, torch.Generator) for constant in program.constants.values())
    if len(devices) != 1 or has_own_generator or any(map(_involves_the_host, program.instructions)):
        return None
    return devices.pop()


def _involves_the_host(inst: Instruction) -> bool:
    if not isinstance(inst, Call) or inst.origin.op == "aten.index":  # only a mask makes it ask
        return False
    tags = {tag.name for tag in getattr(inst.target, "tags", ())}
    return not inst.origin.op.startswith(_ON_THE_DEVICE_ALONE) or not tags.isdisjoint(_ASKS_THE_HOST)
