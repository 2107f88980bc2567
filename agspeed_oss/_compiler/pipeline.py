"""The stages from an ATen graph to a program that is ready to be built."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError

from .fuse import fuse
from .ir.kernel import Kernel
from .ir.plan import Plan
from .ir.program import Call, Launch, Program, Step
from .lower import Layouts, SymbolTable, lower
from .lower.library_calls import is_left_to_the_library
from .memory_plan import MemoryPlan, plan_memory
from .overwrite import settle_overwrites
from .routine import Offers, offered_for
from .schedule import Refusal, schedule
from .target import TARGETS


@dataclass(frozen=True)
class Compiled:
    program: Program
    plans: dict[Kernel, Plan]
    offers: dict[Step, Offers]
    memory: MemoryPlan
    layouts: Layouts  # of what forward saves


def compile_graph(
    module: GraphModule,
    symbols: SymbolTable,
    cache: Cache,
    fusion_limit: int | None = None,
    all_or_nothing: bool = False,
    **how: Any,
) -> Compiled:
    """`all_or_nothing` goes to `settle_overwrites`, and `how` to `lower`."""
    with _torch.autocast_disabled():  # lowering evaluates constants
        program, layouts = lower(module, symbols, **how)
    program = fuse(program, fusion_limit)
    program = settle_overwrites(program, all_or_nothing)
    for target in TARGETS.values():
        program = target.batch_launches(program)
    plans = _schedule_kernels(program)
    offers = _gather_offers(program, cache)
    memory = plan_memory(
        program, filling=offers, borrowing=set(filter(is_left_to_the_library, program.steps))
    )
    return Compiled(program, plans, offers, memory, layouts)


def _schedule_kernels(program: Program) -> dict[Kernel, Plan]:
    plans = {}
    for kernel in dict.fromkeys(step.kernel for step in program.steps if isinstance(step, Launch)):
        if isinstance(plan := schedule(kernel), Refusal):
            raise CompileError(f"a kernel cannot be scheduled: {plan.reason}")
        plans[kernel] = plan
    for step in program.steps:
        if isinstance(step, Launch) and any(program.overwrites.get(new) in step.reads for new in step.writes):
            plans[step.kernel] = replace(plans[step.kernel], overwrites=True)
    return plans


def _gather_offers(program: Program, cache: Cache) -> dict[Step, Offers]:
    """Our routines start to compile here, and go on beside the kernels."""
    calls = (step for step in program.steps if isinstance(step, Call))
    return {call: offers for call in calls if (offers := offered_for(call, cache))}
