"""Rewrites a program into the form that a CUDA graph can hold.

A replay leaves out whatever the host does. So the host's instructions become a *prologue*, which runs in
every call, and whose results are inputs of the *body*. A large result becomes an input too, which the body
fills. It can then be an ordinary tensor that the user owns, and still needs no copy.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from agspeed_oss._compiler.ir.program import (
    Buffer,
    Call,
    Instruction,
    Program,
    Variable,
    variables_in,
)
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.target import Layout, target_of
from agspeed_oss._runtime.executor.executable import Executable

aten = torch.ops.aten

LARGE_RESULT_BYTES = 16 << 20  # a smaller one is copied about as quickly as it is allocated

_ON_THE_DEVICE_ALONE = ("aten.", "prims.", "agspeed_graph.")
_ASKS_THE_HOST = {"data_dependent_output", "dynamic_output_shape", "cudagraph_unsafe"}
_WITH_OUT: dict[Any, Any] = {op.default: op.out for op in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)}


class NotReplayable(Exception):
    """Its message completes "it is not replayed, because ..."."""


def device_of(program: Program) -> torch.device | None:
    """Returns the device that does the program's work: an accelerator, if there is one."""
    devices = (v.device for inst in program.instructions for v in _buffers_of(inst, program))
    return min(devices, key=lambda device: target_of(device).is_host, default=None)


class Capturable:
    """The body's inputs are the program's, then its large results, and then the prologue's results."""

    def __init__(
        self,
        executable: Executable,
        device: torch.device,
        visible: int | None = None,
        written: Collection[int] = (),
    ) -> None:
        """Outputs past the first `visible` are for backward."""
        program = self.program = executable.program
        self.executable, self.device, self.written = executable, device, written
        self.visible = len(program.outputs) if visible is None else visible
        self._on_the_host = _host_instructions(program, device)
        self._on_the_device = [inst for inst in program.instructions if inst not in self._on_the_host]

        used = {*variables_in(program.outputs), *(v for inst in self._on_the_device for v in inst.reads)}
        self._from_the_host = [v for inst in self._on_the_host for v in inst.writes if v in used]
        self.read = [
            n
            for n, variable in enumerate(program.inputs)
            if (variable in used or n in written) and not _is_elsewhere(variable, device)
        ]
        self._objects = [n for n in self.read if not isinstance(program.inputs[n], Buffer)]

        self._returned = set(variables_in(program.outputs[: self.visible]))
        made = {v for inst in self._on_the_device for v in inst.writes} - self._returned
        self.activations = [
            n for n, out in enumerate(program.outputs) if made.intersection(variables_in(out))
        ]

    @cached_property
    def large_results(self) -> dict[Buffer, Instruction]:
        """It is known only once the program has run, and has chosen its routines."""
        return {
            result: inst
            for inst in self._on_the_device
            if self.executable.fills(inst) or getattr(inst, "target", None) in _WITH_OUT
            for result in inst.writes
            if result in self._returned
            and result not in self.program.overwrites
            and isinstance(result, Buffer)
            if hint(result.whole.span) * result.dtype.bits // 8 >= LARGE_RESULT_BYTES
        }

    def stop_lending(self) -> None:
        """From now on, no result counts as large."""
        self.large_results = {}
        vars(self).pop("body", None)

    def describe(self, inputs: Sequence[Any]) -> Any:
        """Returns all that a CUDA graph assumes about the program's inputs, except their addresses."""
        objects = (inputs[n] for n in self._objects)
        described = [(v.shape, v.stride()) if isinstance(v, Tensor) else v for v in objects]
        return self.executable.given_sizes(inputs), described

    def layouts_of(self, buffers: Iterable[Buffer], inputs: Sequence[Any]) -> list[Layout]:
        sizes = self.executable.sizes_at(inputs)
        return [Layout(sizes(b.sizes), sizes(b.strides), TORCH_DTYPES[b.dtype]) for b in buffers]

    def run_prologue(self, inputs: Sequence[Any]) -> list[Any]:
        return self._prologue.run([*inputs[: len(self.program.inputs)]]) if self._on_the_host else []

    @cached_property
    def _prologue(self) -> Executable:
        outputs = [v.whole if isinstance(v, Buffer) else v for v in self._from_the_host]
        program = replace(self._part_with(self._on_the_host), outputs=outputs)
        return self.executable.rewritten(program, {})

    @cached_property
    def body(self) -> Executable:
        if not (self._on_the_host or self.large_results):
            return self.executable
        program, calls = self._part_with(self._on_the_device), dict[Instruction, Instruction]()
        for result, inst in self.large_results.items():
            program.inputs.append(given := replace(result))
            if isinstance(inst, Call) and not self.executable.fills(inst):
                kwargs = inst.kwargs | {"out": given.whole}
                calls[inst] = replace(inst, target=_WITH_OUT[inst.target], kwargs=kwargs)
            else:
                program.overwrites[result] = given
        program.inputs += self._from_the_host
        program.instructions = [calls.get(inst, inst) for inst in program.instructions]
        return self.executable.rewritten(program, calls)

    def _part_with(self, instructions: Collection[Instruction]) -> Program:
        program, made = self.program, {v for inst in instructions for v in inst.writes}
        overwrites = {new: old for new, old in program.overwrites.items() if new in made}
        return replace(program, inputs=[*program.inputs], instructions=[*instructions], overwrites=overwrites)


def _host_instructions(program: Program, device: torch.device) -> dict[Instruction, None]:
    """Returns those that need nothing of the device's, with the copies that take their results there."""
    if any(isinstance(constant, torch.Generator) for constant in program.constants.values()):
        raise NotReplayable("it draws from a generator of its own")
    found = dict[Instruction, None]()
    for inst in program.instructions:
        if isinstance(inst, Call) and not inst.origin.op.startswith(_ON_THE_DEVICE_ALONE):
            raise NotReplayable(f"it calls {inst.origin.op}, which may do anything on the host")
        if isinstance(inst, Call) and _asks_the_host(inst):
            raise NotReplayable(f"the host must read the result of {inst.origin.op}")
        elsewhere = [buffer for buffer in _buffers_of(inst, program) if _is_elsewhere(buffer, device)]
        reads_only_there = all(_is_elsewhere(variable, device) for variable in inst.reads)
        is_made_there = (
            isinstance(inst, Call) and getattr(inst.kwargs.get("device"), "type", device.type) != device.type
        )
        if not (elsewhere or is_made_there or (inst.reads and reads_only_there)):
            continue
        if not all(target_of(buffer.device).is_host for buffer in elsewhere):
            raise NotReplayable("it works on several GPUs")
        # The device's random numbers must be drawn in their order.
        draws_here = isinstance(inst, Call) and inst.has_effects and not {*elsewhere} >= {*inst.writes}
        if draws_here or not (reads_only_there and all(isinstance(v, Buffer) for v in inst.writes)):
            op = inst.origin.op if isinstance(inst, Call) else "a kernel"
            raise NotReplayable(f"{op} mixes the host's tensors with the GPU's")
        found[inst] = None
    return found


def _buffers_of(inst: Instruction, program: Program) -> list[Buffer]:
    """A constant on the host does not count, since its value can be captured."""
    return [v for v in (*inst.reads, *inst.writes) if isinstance(v, Buffer) and v not in program.constants]


def _is_elsewhere(variable: Variable, device: torch.device) -> bool:
    return isinstance(variable, Buffer) and variable.device != device


def _asks_the_host(call: Call) -> bool:
    tags = {tag.name for tag in getattr(call.target, "tags", ())}
    return call.origin.op != "aten.index" and not tags.isdisjoint(_ASKS_THE_HOST)  # only a mask makes it ask
