"""Builds a program's kernels and binds every step to something callable."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable
from typing import Any

from .. import _backends, _ops
from .._cache import Cache, digest
from .._errors import CompileError
from .._ir.kernel import Kernel
from .._ir.plan import Plan
from .._ir.program import Call, Launch, Program, Step, View, mapped, origins_of, source_lines
from .._memory import page_fault_seconds
from .._record import KernelRecord, ProgramRecord
from .._routines import Routines
from .._schedule import Refusal, schedule
from .._tune import Slot, Tuner
from .executable import Executable

log = logging.getLogger(__name__)

_NOT_DESCRIPTIVE = {"to_copy", "clone", "convert_element_type", "full", "scalar_tensor"}
OPS_IN_A_NAME = 3

Watch = Callable[[str, Launch, Slot], None]  # is shown each kernel's slot before anything runs


class Linker:
    def __init__(self, backend: str, cache: Cache, tuner: Tuner) -> None:
        self._backend = backend
        self._cache = cache
        self._tuner = tuner
        self._routines = Routines(cache)

    def link(self, program: Program, record: ProgramRecord, watch: Watch) -> Executable:
        slots: dict[Step, Slot] = {}
        calls = [step for step in program.steps if isinstance(step, Call)]
        offered = {call: self._routines.candidates(call) for call in calls}  # they compile beside the kernels
        launches = [step for step in program.steps if isinstance(step, Launch)]
        for backend in sorted({self._backend_for(launch) for launch in launches}):
            slots |= self._kernel_slots(
                backend, [k for k in launches if self._backend_for(k) == backend], record, watch
            )
        for call in calls:
            _note(call, record)
            if candidates := self._routines.built(offered[call]):
                name = _signature(call)
                slots[call] = Slot(self._tuner, name, name, candidates, handicap=page_fault_seconds)
        executable = Executable(program, slots, record)
        log.debug("%s program:\n%s\n\n%s", record.direction, program, executable.source)
        return executable

    def _backend_for(self, launch: Launch) -> str:
        device = launch.buffers[0].device.type
        if self._backend == "cpp" and device != "cpu":
            raise CompileError(f'backend="cpp" cannot run on {device} tensors: use "auto" or "triton"')
        return self._backend if self._backend != "auto" else "cpp" if device == "cpu" else "triton"

    def _kernel_slots(
        self, backend: str, launches: list[Launch], record: ProgramRecord, watch: Watch
    ) -> dict[Step, Slot]:
        """Each distinct kernel is built and tuned once, however many layers launch it."""
        uses: dict[Kernel, list[Launch]] = {}
        for launch in launches:
            uses.setdefault(launch.kernel, []).append(launch)
        plans = {_name(same[0]): _plan(kernel) for kernel, same in uses.items()}
        slots: dict[Step, Slot] = {}
        kernels = _backends.build(backend, plans, self._cache, {k.buffers[0].device for k in launches})
        for built, same in zip(kernels, uses.values(), strict=True):
            outputs = slice(len(same[0].reads), len(same[0].buffers))
            slots |= dict.fromkeys(
                same, Slot(self._tuner, built.name, built.source, built.launchers, outputs)
            )
            watch(built.name, same[0], slots[same[0]])
            record.kernels.append(
                KernelRecord(
                    built.name, built.backend, _ops_of(same), built.source, len(same), source_lines(same)
                )
            )
        return slots


def _plan(kernel: Kernel) -> Plan:
    plan = schedule(kernel)
    if isinstance(plan, Refusal):
        raise CompileError(f"a kernel cannot be scheduled: {plan.reason}")
    return plan


def _ops_of(launches: list[Launch]) -> list[str]:
    return list(dict.fromkeys(origin.op for origin in origins_of(launches)))


def _name(launch: Launch) -> str:
    """Readable in a profile, and unique to the kernel."""
    words = list(
        dict.fromkeys(re.sub(r"\W", "", op.rpartition(".")[2]).strip("_") for op in _ops_of([launch]))
    )
    telling = sorted((word for word in words if word not in _NOT_DESCRIPTIVE), key=len)[-OPS_IN_A_NAME:]
    chosen = [word for word in words if word in telling] or words[:1]
    return "_".join([_plan(launch.kernel).family.replace("+", "_"), *chosen, digest(launch.kernel)[:8]])


def _note(call: Call, record: ProgramRecord) -> None:
    makes_tensors = call.fallback_reason or any(hasattr(result, "dtype") for result in call.writes)
    if makes_tensors and hasattr(call.target, "overloadpacket") and call.target is not _ops.seeds:
        record.library_calls[call.origin.op] += 1
    if call.fallback_reason and call.target is not _ops.seeds:
        record.fallbacks.setdefault(call.origin.op, call.fallback_reason)


def _signature(call: Call) -> str:
    def describe(value: Any) -> str:
        if isinstance(value, View):
            return f"{value.dtype}[{' '.join(map(str, value.sizes))}; {' '.join(map(str, value.strides))}]"
        return str(value)

    arguments = mapped(describe, (*call.args, *call.kwargs.values()))
    return call.origin.op + str(arguments).replace("'", "")
