"""Decides where fusion pays, and reorders instructions to allow it."""

import logging
from collections import defaultdict
from dataclasses import replace

from ..ir.index import points
from ..ir.kernel import Kernel, footprint
from ..ir.program import Call, Instruction, Launch, Program, Variable, variables_in
from ..ir.sizes import hint
from ..ir.values import cost, topological
from ..schedule import Refusal, schedule
from .combine import inline, keep_only, merge

log = logging.getLogger(__name__)

RECOMPUTE_BUDGET = 10  # extra operations per element that are cheaper than a trip through memory
LAUNCH_BOUND_BYTES = 4 << 20  # below this, one launch fewer is gain enough
LEAST_SAVING = 0.02
SHORT_LANE = 32  # a loop of fewer elements leaves much of its vectors idle
GATHER_COST = 8  # operations that a load at a computed position is worth
BROADCAST_FROM = 16  # times as many points in the consumer
MERGE_REACH = 48  # how many instructions back to look for a partner; farther ones would stretch lifetimes


def fuse(program: Program, limit: int | None = None, counters_last: bool = False) -> Program:
    """`limit` stops after that many fusions, so that a wrong result can be bisected to one of them."""
    fuser = _Fuser([*variables_in(program.outputs), *program.overwrites], limit)
    inlined = fuser.pruned(fuser.inlined(fuser.pruned(program.instructions)))
    counters = _counters(inlined, program) if counters_last else {}
    others = [instruction for instruction in inlined if instruction not in counters]
    return replace(program, instructions=fuser.pruned(fuser.merged(others) + fuser.merged([*counters])))


def _counters(instructions: list[Instruction], program: Program) -> dict[Instruction, None]:
    """Returns those that only replace scalars, such as an optimizer's step counts.

    Merged into a kernel ahead of the updates that read the old counts, each would need a copy at the end.
    """
    read = {variable for instruction in instructions for variable in instruction.reads}
    scalars = {new for new, old in program.overwrites.items() if not old.sizes} - read
    launches = (inst for inst in instructions if isinstance(inst, Launch) and not inst.kernel.checks)
    return dict.fromkeys(launch for launch in launches if scalars.issuperset(launch.writes))


class _Fuser:
    def __init__(self, outputs: list[Variable], limit: int | None) -> None:
        self.outputs = set(outputs)
        self.fusions_left = float("inf") if limit is None else limit

    def pruned(self, instructions: list[Instruction]) -> list[Instruction]:
        needed, kept = set(self.outputs), []
        for instruction in reversed(instructions):
            if live := keep_only(instruction, needed) if isinstance(instruction, Launch) else instruction:
                kept.append(live)
                needed.update(live.reads)
        return kept[::-1]

    def inlined(self, instructions: list[Instruction]) -> list[Instruction]:
        """Copy producers into their consumers. The originals die when they are pruned."""
        instructions = list(instructions)
        readers: dict[Variable, list[int]] = defaultdict(list)
        for position, instruction in enumerate(instructions):
            for variable in instruction.reads:
                readers[variable].append(position)

        for producer in instructions:  # sees the replacements made below, which lie ahead of it
            if isinstance(producer, Call) or producer.kernel.reduced_sets or self.fusions_left <= 0:
                continue
            (result,) = producer.writes
            consumers = {p: inst for p in readers[result] if isinstance(inst := instructions[p], Launch)}
            stored_anyway = result in self.outputs or len(consumers) < len(readers[result])
            if (stored_anyway and producer.reads) or not _worth_recomputing(producer, [*consumers.values()]):
                continue
            for position, consumer in consumers.items():
                if fused := self._accepted(_gainful_inline(producer, consumer), consumer):
                    instructions[position] = fused
        return instructions

    def merged(self, instructions: list[Instruction]) -> list[Instruction]:
        placed: list[Instruction] = []
        for instruction in instructions:
            displaced: list[Instruction] = []
            while isinstance(instruction, Launch) and (found := self._merge_backward(placed, instruction)):
                instruction, passed = found
                displaced = passed + displaced
            placed += [instruction, *displaced]
        return placed

    def _merge_backward(
        self, placed: list[Instruction], launch: Launch
    ) -> tuple[Launch, list[Instruction]] | None:
        """Merge the launch with the nearest suitable launch, which is taken out of `placed`.

        Those between the two that the launch depends on stay in `placed`. The others are
        returned, to come after the merged kernel.
        """
        recent = placed[-MERGE_REACH:]
        feeders = (inst for inst in recent if isinstance(inst, Launch) and _feeds(inst, launch))
        related = set(launch.reads).union(*(feeder.writes for feeder in feeders))
        ancestors: list[Instruction] = []
        passed: list[Instruction] = []
        read_by_ancestors: set[Variable] = set()
        for distance, inst in enumerate(reversed(recent), start=1):
            blocked = not read_by_ancestors.isdisjoint(inst.writes)
            if isinstance(inst, Launch) and not blocked and not related.isdisjoint(inst.buffers):
                fused = self.fusions_left > 0 and self._accepted(_gainful_merge(inst, launch), launch)
                if fused:
                    placed[-distance:] = reversed(ancestors)
                    return fused, passed[::-1]
            if blocked or _feeds(inst, launch):
                ancestors.append(inst)
                read_by_ancestors.update(inst.reads)
            elif _has_effects(inst) and any(map(_has_effects, ancestors)):
                return None  # a later effect would move ahead of this one
            else:
                passed.append(inst)
        return None

    def _accepted(self, outcome: Launch | Refusal, consumer: Launch) -> Launch | None:
        if isinstance(outcome, Refusal):
            last = max(consumer.origins, key=lambda origin: origin.position)
            log.debug("not fused into %s (node %d): %s", last.op, last.position, outcome.reason)
            return None
        self.fusions_left -= 1
        return outcome


def _gainful_inline(producer: Launch, consumer: Launch) -> Launch | Refusal:
    """A small producer is not worth splitting the axis that its consumer's vectors lie along."""
    fused = inline(producer, consumer)
    produced, consumed = (hint(points(launch.kernel.axes)) for launch in (producer, consumer))
    if isinstance(fused, Refusal) or consumed < BROADCAST_FROM * produced:
        return fused
    keeps_vectors = _lane_length(fused) >= min(_lane_length(consumer), SHORT_LANE)
    return fused if keeps_vectors else Refusal("it would shorten the vectors")


def _lane_length(launch: Launch) -> int:
    plan = schedule(launch.kernel)
    return 0 if isinstance(plan, Refusal) or plan.lane is None else hint(plan.lane.extent)


def _gainful_merge(first: Launch, second: Launch) -> Launch | Refusal:
    """Large kernels that share next to nothing stay apart, or both results would be alive at once."""
    merged, apart = merge(first, second), first.kernel.traffic + second.kernel.traffic
    if isinstance(merged, Refusal) or _feeds(first, second) or apart < LAUNCH_BOUND_BYTES:
        return merged
    saves_traffic = merged.kernel.traffic < (1 - LEAST_SAVING) * apart
    return merged if saves_traffic else Refusal("it would save no traffic")


def _feeds(instruction: Instruction, launch: Launch) -> bool:
    return any(variable in launch.reads for variable in instruction.writes)


def _has_effects(instruction: Instruction) -> bool:
    return isinstance(instruction, Call) and instruction.has_effects


def _extra_work(producer: Launch, consumers: list[Launch]) -> float:
    """Counts the operations per element that inlining adds, by computing an element more than once."""
    evaluations, is_gathered = 0, False
    for consumer in consumers:
        axes = consumer.kernel.axes
        for load in consumer.kernel.loads:
            if consumer.buffers[load.parameter.number] is producer.writes[0]:
                # A value is hoisted out of the inner loops that it does not vary along.
                depth = max((axes.index(axis) + 1 for axis in load.axes), default=0)
                evaluations += hint(points(axes[:depth]))
                is_gathered |= bool(load.index.lookups)
    elements = max(hint(points(producer.kernel.axes)), 1)
    return _cost_of_an_element(producer.kernel, is_gathered) * (evaluations / elements - 1)


def _cost_of_an_element(kernel: Kernel, is_gathered: bool) -> int:
    """If it `is_gathered`, each of its loads becomes a gather. A position that a whole row shares is free."""
    innermost = frozenset(kernel.axes[-1:])
    positions = (position for load in kernel.loads for position in load.index.lookups)
    free = set(topological(position for position in positions if innermost.isdisjoint(position.axes)))
    loads = [load for load in kernel.loads if load not in free]
    gathers = loads[1:] if is_gathered else [load for load in loads if innermost & load.index.irregular_axes]
    return cost(value for value in kernel.values if value not in free) + GATHER_COST * len(gathers)


def _worth_recomputing(producer: Launch, consumers: list[Launch]) -> bool:
    if _extra_work(producer, consumers) > RECOMPUTE_BUDGET:
        return False
    inputs = [(producer.buffers[load.parameter.number], footprint(load)) for load in producer.kernel.loads]
    if_inlined = sum(size for each in consumers for buffer, size in inputs if buffer not in each.reads)
    # If it is stored, it can still be merged with its first consumer, which then reads nothing.
    if_stored = sum(size for _, size in inputs) + len(consumers) * footprint(producer.kernel.stores[0])
    return if_inlined < if_stored
