"""Lets kernels write straight into the inputs that they replace, such as running statistics.

Up to here a new value is a buffer like any other, so fusion need not think of hazards. It now takes its
input's memory if nothing reads the old value afterwards. The others are copied there when the program ends.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from .ir.program import Buffer, Call, Launch, Program, origins_of
from .schedule import Refusal, schedule


def settle_overwrites(program: Program) -> Program:
    last_reader = {variable: number for number, step in enumerate(program.steps) for variable in step.reads}
    in_place, copies = {}, []
    for number, step in enumerate(program.steps):
        for new in step.writes:
            if isinstance(new, Buffer) and (old := program.overwrites.get(new)):
                if (
                    isinstance(step, Launch)
                    and last_reader.get(old, 0) <= number
                    and _is_safe(step, new, old)
                ):
                    in_place[new] = old
                else:
                    arguments, origin = (old.whole, new.whole), origins_of([step])[-1]
                    copies.append(
                        Call(torch.ops.aten.copy_.default, arguments, {}, None, origin, writes_to_inputs=True)
                    )
    return replace(program, steps=program.steps + copies, overwrites=in_place)


def _is_safe(launch: Launch, new: Buffer, old: Buffer) -> bool:
    """Each element must be loaded only by the iteration that stores it, and that store must come last."""
    kernel, plan = launch.kernel, schedule(launch.kernel)
    (store,) = (store for store in kernel.stores if launch.buffers[store.parameter.number] is new)
    loads = [load for load in kernel.loads if launch.buffers[load.parameter.number] is old]
    comes_last = not isinstance(plan, Refusal) and store in plan.closing and not plan.chunks
    return not loads or (comes_last and all(load.index is store.index for load in loads))
