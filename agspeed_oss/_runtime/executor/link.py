"""Builds a program's kernels, and gives a slot to each step that we have a way of our own for."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from agspeed_oss._compiler.ir.kernel import Kernel
from agspeed_oss._compiler.ir.listing import layout, listing
from agspeed_oss._compiler.ir.plan import Plan
from agspeed_oss._compiler.ir.program import (
    Buffer,
    Call,
    Instruction,
    Launch,
    View,
    mapped,
    origins_of,
    source_lines,
)
from agspeed_oss._compiler.ir.sizes import hint, product
from agspeed_oss._compiler.pipeline import Compiled
from agspeed_oss._compiler.routine import Pending
from agspeed_oss._compiler.target import TARGETS, Target, target_of
from agspeed_oss._runtime.autotune.autotuner import Autotuner
from agspeed_oss._runtime.autotune.site import AutotuneSite
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._support.record import KernelRecord, ProgramRecord

from .executable import Executable

log = logging.getLogger(__name__)

_NOT_DESCRIPTIVE = {"to_copy", "clone", "convert_element_type", "full", "scalar_tensor"}
OPS_IN_A_NAME = 3


class Linker:
    def __init__(self, backend: str, cache: Cache, autotuner: Autotuner) -> None:
        self._chosen = next((target for target in TARGETS.values() if target.backend == backend), None)
        self._cache = cache
        self._autotuner = autotuner

    def link(self, compiled: Compiled, record: ProgramRecord) -> Executable:
        launches = defaultdict[Target, list[Launch]](list)
        for instruction in compiled.program.instructions:
            if isinstance(instruction, Launch):
                launches[self._chosen or target_of(instruction.buffers[0].device)].append(instruction)
            else:
                _note(instruction, record)
        slots: dict[Instruction, AutotuneSite] = {}
        for target, its_launches in launches.items():
            slots |= self._kernel_slots(target, its_launches, compiled.plans, record)
        slots |= self._routine_slots(compiled)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s program:\n%s", record.direction, _listing(compiled, slots))
        return Executable(compiled.program, compiled.memory, slots, record)

    def _kernel_slots(
        self, target: Target, launches: list[Launch], plans: dict[Kernel, Plan], record: ProgramRecord
    ) -> dict[Instruction, AutotuneSite]:
        """Each distinct kernel is built and tuned once, however many layers launch it."""
        uses = defaultdict[Kernel, list[Launch]](list)
        for launch in launches:
            uses[launch.kernel].append(launch)
        named = {_name(same[0], plans[kernel]): plans[kernel] for kernel, same in uses.items()}
        kernels = target.build(named, self._cache, {launch.buffers[0].device for launch in launches})
        slots: dict[Instruction, AutotuneSite] = {}
        for built, same in zip(kernels, uses.values(), strict=True):
            key = built.source, _magnitudes(same[0].buffers)
            slots |= dict.fromkeys(
                same, AutotuneSite(self._autotuner, built.name, key, built.configurations, is_kernel=True)
            )
            record.kernels.append(
                KernelRecord(
                    built.name, target.backend, _ops_of(same), built.source, len(same), source_lines(same)
                )
            )
        return slots

    def _routine_slots(self, compiled: Compiled) -> dict[Instruction, AutotuneSite]:
        """Calls that are alike share one. It waits for the routines, or the tuner would time a compiler."""
        shared: dict[Any, AutotuneSite] = {}
        slots: dict[Instruction, AutotuneSite] = {}
        for call, register_candidates in compiled.register_candidates.items():
            assert isinstance(call, Call)
            name = call.origin.op + _described((*call.args, *call.kwargs.values()))
            key = (
                name,
                str(call.target),
                list(call.kwargs),
                _described(call.results),
                _magnitudes(call.operands),
            )
            identity = str(key), call.operands[0].buffer.device
            if identity not in shared:
                waited = {
                    n: offer.wait() if isinstance(offer, Pending) else offer
                    for n, offer in register_candidates.items()
                }
                candidates = {n: routine for n, routine in waited.items() if routine}
                shared[identity] = AutotuneSite(self._autotuner, name, key, candidates, is_kernel=False)
            slots[call] = shared[identity]
        return slots


def _magnitudes(tensors: Iterable[Buffer | View]) -> list[int]:
    """At the example sizes, which a stored trace keeps: a run that begins at other lengths tunes nothing."""
    return [hint(product(tensor.sizes)).bit_length() for tensor in tensors]


def _listing(compiled: Compiled, slots: dict[Instruction, AutotuneSite]) -> str:
    def place_of(buffer: Buffer) -> str | None:
        block = compiled.memory.places.get(buffer)
        return f"block {block.number}" if block else None

    return listing(
        compiled.program, {instruction: slot.name for instruction, slot in slots.items()}, place_of
    )


def _ops_of(launches: list[Launch]) -> list[str]:
    return list(dict.fromkeys(origin.op for origin in origins_of(launches)))


def _name(launch: Launch, plan: Plan) -> str:
    """Readable in a profile, and unique to the kernel."""
    words = list(
        dict.fromkeys(re.sub(r"\W", "", op.rpartition(".")[2]).strip("_") for op in _ops_of([launch]))
    )
    telling = sorted((word for word in words if word not in _NOT_DESCRIPTIVE), key=len)[-OPS_IN_A_NAME:]
    chosen = [word for word in words if word in telling] or words[:1]
    return "_".join([plan.family.replace("+", "_"), *chosen, digest(launch.kernel)[:8]])


def _note(call: Call, record: ProgramRecord) -> None:
    """A call that lowering added on behalf of another op is not the user's concern."""
    is_the_nodes_own = str(getattr(call.target, "overloadpacket", None)) == call.origin.op
    if is_the_nodes_own and (
        call.fallback_reason or any(isinstance(result, Buffer) for result in call.writes)
    ):
        record.library_calls[call.origin.op] += 1
    if call.fallback_reason:
        record.fallbacks.setdefault(call.origin.op, call.fallback_reason)


def _described(values: Any) -> str:
    def describe(value: Any) -> str:
        return f"{value.dtype}{layout(value)}" if isinstance(value, View | Buffer) else str(value)

    return str(mapped(describe, values)).replace("'", "")
