"""Lets kernels write straight into the inputs that they replace, such as running statistics.

Up to here a new value is a buffer like any other, so fusion need not think of hazards. It now takes its
input's memory if nothing reads the old value afterwards. The others are copied there when the program ends.
"""

from __future__ import annotations

from dataclasses import replace

from .ir.program import Buffer, Call, Instruction, Launch, Program, origins_of
from .lower.library_calls import copy_into
from .schedule import Refusal, schedule


def settle_overwrites(program: Program, all_or_nothing: bool = False) -> Program:
    """With `all_or_nothing`, no input is written while a later instruction may yet refuse its values."""
    barrier = last_refuser(program) if all_or_nothing else -1
    last_reader = {v: number for number, inst in enumerate(program.instructions) for v in inst.reads}
    for view in reversed([inst for inst in program.instructions if isinstance(inst, Call) and inst.is_view]):
        # `_is_safe` does not see a load through a library's view, so that must come in an earlier launch.
        after_last = (last_reader.get(alias, 0) + 1 for alias in view.writes)
        last_reader[view.reads[0]] = max(last_reader[view.reads[0]], *after_last, 0)
    in_place, copies = {}, []
    for number, inst in enumerate(program.instructions):
        for new in inst.writes:
            if isinstance(new, Buffer) and (old := program.overwrites.get(new)):
                is_free = max(last_reader.get(old, 0), barrier + 1) <= number
                if isinstance(inst, Launch) and is_free and _is_safe(inst, new, old):
                    in_place[new] = old
                else:
                    copies.append(copy_into(old.whole, new.whole, origins_of([inst])[-1]))
    return replace(program, instructions=program.instructions + copies, overwrites=in_place)


def last_refuser(program: Program) -> int:
    return max((n for n, inst in enumerate(program.instructions) if _may_refuse(inst)), default=-1)


def _may_refuse(inst: Instruction) -> bool:
    """Whether it may raise for its values, as for a label that is out of range or a singular matrix."""
    if isinstance(inst, Launch):
        return bool(inst.kernel.checks)
    takes_indices = any(not operand.dtype.is_float for operand in inst.operands)
    return not inst.writes_to_inputs and bool(inst.fallback_reason or takes_indices or not inst.writes)


def _is_safe(launch: Launch, new: Buffer, old: Buffer) -> bool:
    """Each element must be loaded only by the iteration that stores it, and that store must come last."""
    kernel, plan = launch.kernel, schedule(launch.kernel)
    (store,) = (store for store in kernel.stores if launch.buffers[store.parameter.number] is new)
    loads = [load for load in kernel.loads if launch.buffers[load.parameter.number] is old]
    comes_last = not isinstance(plan, Refusal) and store in plan.closing and not plan.chunks
    return not loads or (comes_last and all(load.index is store.index for load in loads))
