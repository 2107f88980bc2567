"""Plans where a program's temporaries lie, and when each variable dies.

Temporaries whose lives do not meet share a block, and each device's blocks lie in one arena. So a run
allocates nothing, and often writes to memory that is still in a cache.

An arena lives as long as its program runs, while the tensors around it come and go. With large temporaries in
it, it would raise the peak. So those are allocated by themselves, which at their size costs nothing.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from .ir.formulas import Formula, apply
from .ir.program import Buffer, Instruction, Launch, Program, Variable, variables_in
from .ir.sizes import Size, hint, provably_at_most

ALWAYS_AFFORDABLE = 1 << 20  # bytes
AFFORDABLE_SHARE = 1 / 512  # of the program's inputs and outputs
# Addresses that agree modulo 4096 compete for one set of a cache, so a block is an odd number of these.
ALIGNMENT = 128


@dataclass(frozen=True, eq=False)
class Block:
    number: int
    device: Any
    size: Size  # in bytes


@dataclass
class MemoryPlan:
    dying: dict[Instruction, list[Variable]]  # after that instruction
    blocks: list[Block] = field(default_factory=list)
    places: dict[Buffer, Block] = field(default_factory=dict)

    def lay_out(self, known: Callable[[Size], Size]) -> tuple[dict[Block, Formula], dict[Any, Formula]]:
        """Returns each block's offset and the size of each device's arena, as far as sizes are `known`."""
        offsets, ends = {}, defaultdict[Any, Formula](int)
        for block in self.blocks:
            offsets[block] = ends[block.device]
            pairs = apply("floordiv", known(block.size) + ALIGNMENT - 1, 2 * ALIGNMENT)
            ends[block.device] = apply("add", offsets[block], apply("mul", pairs, 2 * ALIGNMENT), ALIGNMENT)
        return offsets, dict(ends)


def plan_memory(
    program: Program, filling: Collection[Instruction], borrowing: Collection[Instruction]
) -> MemoryPlan:
    """Besides kernels, `filling` instructions write to buffers that they are given.

    `borrowing` instructions neither keep an operand nor return a view of one.
    """
    outputs = {*variables_in(program.outputs), *program.overwrites, *program.written_inputs}
    insts = program.instructions
    last_use = {variable: inst for inst in insts for variable in (*inst.writes, *inst.reads)}
    dying: dict[Instruction, list[Variable]] = {inst: [] for inst in insts}
    for variable, inst in last_use.items():
        if variable not in outputs:
            dying[inst].append(variable)

    keeping = (inst for inst in insts if not isinstance(inst, Launch) and inst not in borrowing)
    escaping = outputs.union(*(call.reads for call in keeping))
    made = (inst.writes for inst in insts if isinstance(inst, Launch) or inst in filling)
    temporaries = {b for writes in made for b in _buffers(writes) if b not in escaping and 0 not in b.sizes}

    ends = sum(hint(_bytes(buffer)) for buffer in _buffers([*program.inputs, *outputs]))
    largest = affordable = max(ALWAYS_AFFORDABLE, int(AFFORDABLE_SHARE * ends))
    while True:
        plan = _placed({b for b in temporaries if hint(_bytes(b)) <= largest}, MemoryPlan(dying))
        if sum(hint(block.size) for block in plan.blocks) <= affordable:
            return plan
        largest //= 2


def _placed(temporaries: set[Buffer], plan: MemoryPlan) -> MemoryPlan:
    """Gives each temporary the smallest free block that holds it at any sizes, the last freed of equals."""
    free: list[Block] = []
    for instruction, dying in plan.dying.items():
        for buffer in _buffers(instruction.writes):
            if buffer in temporaries:
                size = _bytes(buffer)
                on_device = (block for block in reversed(free) if block.device == buffer.device)
                fitting = (block for block in on_device if provably_at_most(size, block.size))
                if block := min(fitting, key=lambda block: hint(block.size), default=None):
                    free.remove(block)
                else:
                    plan.blocks.append(block := Block(len(plan.blocks), buffer.device, size))
                plan.places[buffer] = block
        free += (plan.places[buffer] for buffer in _buffers(dying) if buffer in temporaries)
    return plan


def _buffers(variables: Iterable[Variable]) -> list[Buffer]:
    return [variable for variable in variables if isinstance(variable, Buffer)]


def _bytes(buffer: Buffer) -> Size:
    return buffer.whole.span * (buffer.dtype.bits // 8)
