"""The linker: builds a program's kernels, and gives an autotune site to each instruction with candidates."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from agspeed_oss._compiler.fuse.gemms import GemmFusion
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
from agspeed_oss._compiler.lower.library_calls import is_left_to_the_library
from agspeed_oss._compiler.pipeline import Compiled, compile_fused
from agspeed_oss._compiler.routine import Pending
from agspeed_oss._compiler.target import TARGETS, Target, target_of
from agspeed_oss._runtime.autotune.autotuner import Autotuner
from agspeed_oss._runtime.autotune.gemms import GemmTuner
from agspeed_oss._runtime.autotune.site import AutotuneSite
from agspeed_oss._support.cache import Cache, digest
from agspeed_oss._support.record import KernelRecord, ProgramRecord

from .executable import Executable

log = logging.getLogger(__name__)

_NOT_DESCRIPTIVE = {"to_copy", "clone", "convert_element_type", "full", "scalar_tensor"}
OPS_IN_A_NAME = 3

Uses = dict[Kernel, list[Launch]]


class Linker:
    def __init__(self, backend: str, cache: Cache, autotuner: Autotuner) -> None:
        self._chosen = next((target for target in TARGETS.values() if target.backend == backend), None)
        self._cache, self._autotuner = cache, autotuner
        self._gemms = GemmTuner(autotuner, cache, self.link, self.precompile)

    def link(self, compiled: Compiled, record: ProgramRecord) -> Executable:
        if compiled.source and (chosen := self.choose_gemms(compiled)):
            compiled = compile_fused(compiled.source.taking(chosen), self._cache)
        for inst in compiled.program.instructions:
            if isinstance(inst, Call):
                _note(inst, record)
        sites: dict[Instruction, AutotuneSite] = {}
        for target, uses in self._kernels_in(compiled).items():
            sites |= self._kernel_sites(target, uses, compiled.plans, record)
        sites |= self._routine_sites(compiled)
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s program:\n%s", record.direction, _listing(compiled, sites))
        return Executable(compiled.program, compiled.memory, sites, record)

    def choose_gemms(self, compiled: Compiled) -> list[GemmFusion]:
        """Returns the fused GEMMs that `link` takes. It holds the contests that are still open."""
        return self._gemms.choose(compiled.source) if compiled.source else []

    def precompile(self, compiled: Compiled) -> None:
        """Starts the compilers that `link` would wait for."""
        if compiled.source:
            self._gemms.precompile(compiled.source)
        for target, uses in self._kernels_in(compiled).items():
            target.precompile(_named(uses, compiled.plans), self._cache, _devices(uses))

    def _kernels_in(self, compiled: Compiled) -> dict[Target, Uses]:
        kernels = defaultdict[Target, Uses](dict)
        for inst in compiled.program.instructions:
            if isinstance(inst, Launch):
                kernels[self._target_for(inst)].setdefault(inst.kernel, []).append(inst)
        return kernels

    def _target_for(self, launch: Launch) -> Target:
        """A model on an accelerator may do a little on the host, where the chosen back end cannot run."""
        own, chosen = target_of(launch.buffers[0].device), self._chosen
        return own if chosen is None or (own.is_host and chosen.current_device()) else chosen

    def _kernel_sites(
        self, target: Target, uses: Uses, plans: dict[Kernel, Plan], record: ProgramRecord
    ) -> dict[Instruction, AutotuneSite]:
        """Each distinct kernel is built and autotuned once, however many layers launch it."""
        kernels = target.build(_named(uses, plans), self._cache, _devices(uses))
        sites: dict[Instruction, AutotuneSite] = {}
        for built, same in zip(kernels, uses.values(), strict=True):
            key = built.source, _magnitudes(same[0].buffers)
            site = AutotuneSite(self._autotuner, built.name, key, built.configurations, is_kernel=True)
            sites |= dict.fromkeys(same, site)
            ops, lines = _ops_of(same), source_lines(same)
            record.kernels.append(
                KernelRecord(built.name, target.backend, ops, built.source, len(same), lines)
            )
        return sites

    def _routine_sites(self, compiled: Compiled) -> dict[Instruction, AutotuneSite]:
        """Like calls share a site. It waits for their routines, or the autotuner would time a compiler."""
        shared: dict[Any, AutotuneSite] = {}
        sites: dict[Instruction, AutotuneSite] = {}
        for call, pending in compiled.candidates.items():
            assert isinstance(call, Call)
            name = call.origin.op + _described((*call.args, *call.kwargs.values()))
            key = name, str(call.target), [*call.kwargs], _described(call.results), _magnitudes(call.operands)
            identity = str(key), call.operands[0].buffer.device
            if identity not in shared:
                waited = {
                    n: each.wait() if isinstance(each, Pending) else each for n, each in pending.items()
                }
                candidates = {n: routine for n, routine in waited.items() if routine}
                shared[identity] = AutotuneSite(self._autotuner, name, key, candidates, is_kernel=False)
            sites[call] = shared[identity]
        return sites


def _named(uses: Uses, plans: dict[Kernel, Plan]) -> dict[str, Plan]:
    return {_name(same[0], plans[kernel]): plans[kernel] for kernel, same in uses.items()}


def _devices(uses: Uses) -> set[Any]:
    return {launch.buffers[0].device for same in uses.values() for launch in same}


def _magnitudes(tensors: Iterable[Buffer | View]) -> list[int]:
    """They are those of the example sizes, which a stored trace keeps, so other lengths tune nothing."""
    return [hint(product(tensor.sizes)).bit_length() for tensor in tensors]


def _listing(compiled: Compiled, sites: dict[Instruction, AutotuneSite]) -> str:
    def place_of(buffer: Buffer) -> str | None:
        block = compiled.memory.places.get(buffer)
        return f"block {block.number}" if block else None

    return listing(compiled.program, {inst: site.name for inst, site in sites.items()}, place_of)


def _ops_of(launches: list[Launch]) -> list[str]:
    return list(dict.fromkeys(origin.op for origin in origins_of(launches)))


def _name(launch: Launch, plan: Plan) -> str:
    """Returns a name that is readable in a profile, and unique to the kernel."""
    bare = (re.sub(r"\W", "", op.rpartition(".")[2]).strip("_") for op in _ops_of([launch]))
    words = list(dict.fromkeys(bare))
    telling = sorted((word for word in words if word not in _NOT_DESCRIPTIVE), key=len)[-OPS_IN_A_NAME:]
    chosen = [word for word in words if word in telling] or words[:1]
    return "_".join([plan.family.replace("+", "_"), *chosen, digest(launch.kernel)[:8]])


def _note(call: Call, record: ProgramRecord) -> None:
    """Counts a library call for the report, unless lowering added it on behalf of another op."""
    is_own = str(getattr(call.target, "overloadpacket", None)) == call.origin.op
    fills_a_buffer = not call.is_view and any(isinstance(result, Buffer) for result in call.writes)
    if is_own and (call.fallback_reason or fills_a_buffer or is_left_to_the_library(call)):
        record.library_calls[call.origin.op] += 1
    if call.fallback_reason:
        record.fallbacks.setdefault(call.origin.op, call.fallback_reason)


def _described(values: Any) -> str:
    def describe(value: Any) -> str:
        return f"{value.dtype}{layout(value)}" if isinstance(value, View | Buffer) else str(value)

    return str(mapped(describe, values)).replace("'", "")
