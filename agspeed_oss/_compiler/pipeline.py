"""Runs the compiler's stages, from an ATen graph to a program that is ready to be built."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError
from agspeed_oss._support.stack import on_a_large_stack

from .fuse import fuse
from .fuse.gemms import GemmFusion, applied, gemm_fusions
from .ir.kernel import Kernel
from .ir.plan import Plan
from .ir.program import Call, Instruction, Launch, Program
from .lower import Layouts, SymbolTable, lower
from .lower.library_calls import is_left_to_the_library
from .memory_plan import MemoryPlan, plan_memory
from .overwrite import settle_overwrites
from .routine import Candidates, candidates_for
from .schedule import Refusal, schedule
from .target import TARGETS


@dataclass(frozen=True)
class Compiled:
    program: Program
    plans: dict[Kernel, Plan]
    candidates: dict[Instruction, Candidates]
    memory: MemoryPlan
    layouts: Layouts  # of what forward saves
    source: Fused | None = None  # if that offers fusions, among which the linker has yet to choose


@dataclass(frozen=True)
class Fused:
    """The stages up to here take most of the time, and the cache can hold what they give."""

    program: Program
    layouts: Layouts
    all_or_nothing: bool
    offers: Sequence[GemmFusion] = ()  # to the autotuner

    def taking(self, chosen: Iterable[GemmFusion]) -> Fused:
        return Fused(applied(self.program, chosen), self.layouts, self.all_or_nothing)


def compile_graph(
    module: GraphModule, symbols: SymbolTable, cache: Cache, *args: Any, **how: Any
) -> Compiled:
    """Runs all stages. The other arguments are those of `lower_and_fuse`."""
    return compile_fused(lower_and_fuse(module, symbols, *args, **how), cache)


@on_a_large_stack
def lower_and_fuse(
    module: GraphModule,
    symbols: SymbolTable,
    fusion_limit: int | None = None,
    all_or_nothing: bool = False,
    **how: Any,
) -> Fused:
    """`all_or_nothing` goes to `settle_overwrites`, and `how` to `lower`."""
    with _torch.autocast_disabled():  # lowering evaluates constants
        program, layouts = lower(module, symbols, **how)
    program = fuse(program, fusion_limit, counters_last=all_or_nothing)
    may_fuse_gemms = fusion_limit is None and how.get("use_kernels", True)
    return Fused(program, layouts, all_or_nothing, gemm_fusions(program) if may_fuse_gemms else ())


def compile_fused(fused: Fused, cache: Cache) -> Compiled:
    program = settle_overwrites(fused.program, fused.all_or_nothing)
    for target in TARGETS.values():
        program = target.batch_launches(program)
    plans = _schedule_kernels(program)
    # Our routines start to compile here, and go on beside the kernels.
    calls = [inst for inst in program.instructions if isinstance(inst, Call)]
    candidates = dict[Instruction, Candidates]()
    for call in calls:
        if found := candidates_for(call, cache):
            candidates[call] = found
    memory = plan_memory(program, filling=candidates, borrowing=set(filter(is_left_to_the_library, calls)))
    return Compiled(program, plans, candidates, memory, fused.layouts, fused if fused.offers else None)


def _schedule_kernels(program: Program) -> dict[Kernel, Plan]:
    plans, launches = {}, [inst for inst in program.instructions if isinstance(inst, Launch)]
    for kernel in dict.fromkeys(launch.kernel for launch in launches):
        if isinstance(plan := schedule(kernel), Refusal):
            raise CompileError(f"a kernel cannot be scheduled: {plan.reason}")
        plans[kernel] = plan
    for launch in launches:
        if any(program.overwrites.get(new) in launch.reads for new in launch.writes):
            plans[launch.kernel] = replace(plans[launch.kernel], overwrites=True)
    return plans
