"""Lets kernels write straight into the inputs that they replace, such as running statistics.

Up to here a new value is a buffer like any other, so fusion need not think of hazards. It now takes its
input's memory if nothing reads the old value afterwards. The others are copied there when the program ends.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from .ir.program import Buffer, Call, Instruction, Launch, Program, origins_of
from .ir.values import Checked
from .schedule import Refusal, schedule


def settle_overwrites(program: Program, all_or_nothing: bool = False) -> Program:
    """With `all_or_nothing`, no input is written while a later step may yet refuse its values."""
    program = _with_counters_last(program) if all_or_nothing else program
    barrier = last_refuser(program) if all_or_nothing else -1
    last_reader = {
        variable: number
        for number, instruction in enumerate(program.instructions)
        for variable in instruction.reads
    }
    in_place, copies = {}, []
    for number, instruction in enumerate(program.instructions):
        for new in instruction.writes:
            if isinstance(new, Buffer) and (old := program.overwrites.get(new)):
                if (
                    isinstance(instruction, Launch)
                    and max(last_reader.get(old, 0), barrier + 1) <= number
                    and _is_safe(instruction, new, old)
                ):
                    in_place[new] = old
                else:
                    arguments, origin = (old.whole, new.whole), origins_of([instruction])[-1]
                    copies.append(
                        Call(torch.ops.aten.copy_.default, arguments, {}, None, origin, writes_to_inputs=True)
                    )
    return replace(program, instructions=program.instructions + copies, overwrites=in_place)


def _with_counters_last(program: Program) -> Program:
    """Fusion joins an optimizer's step counts with each other, often ahead of the updates that read them."""
    read = {variable for instruction in program.instructions for variable in instruction.reads}

    def only_counts(instruction: Instruction) -> bool:
        olds = [program.overwrites.get(new) for new in instruction.writes if isinstance(new, Buffer)]
        return (
            bool(olds) and all(old and not old.sizes for old in olds) and read.isdisjoint(instruction.writes)
        )

    return replace(program, instructions=sorted(program.instructions, key=only_counts))


def last_refuser(program: Program) -> int:
    return max(
        (number for number, instruction in enumerate(program.instructions) if _may_refuse(instruction)),
        default=-1,
    )


def _may_refuse(instruction: Instruction) -> bool:
    """As for a label that is out of range, or a matrix that is singular."""
    if isinstance(instruction, Launch):
        return any(isinstance(value, Checked) for value in instruction.kernel.values)
    takes_indices = any(not operand.dtype.is_float for operand in instruction.operands)
    return not instruction.writes_to_inputs and bool(
        instruction.fallback_reason or takes_indices or not instruction.writes
    )


def _is_safe(launch: Launch, new: Buffer, old: Buffer) -> bool:
    """Each element must be loaded only by the iteration that stores it, and that store must come last."""
    kernel, plan = launch.kernel, schedule(launch.kernel)
    (store,) = (store for store in kernel.stores if launch.buffers[store.parameter.number] is new)
    loads = [load for load in kernel.loads if launch.buffers[load.parameter.number] is old]
    comes_last = not isinstance(plan, Refusal) and store in plan.closing and not plan.chunks
    return not loads or (comes_last and all(load.index is store.index for load in loads))
