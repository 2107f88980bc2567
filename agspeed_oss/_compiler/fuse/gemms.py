"""Finds the kernels that a GEMM could take in, as its epilogue or its prologue.

A generated main loop may well be slower than the library's, and only a timing can tell. So the program is
left as it is, and each fusion is offered to the autotuner. They are independent of one another.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ..ir.index import points
from ..ir.kernel import footprint
from ..ir.program import Call, Instruction, Launch, Program, Variable, origins_of, variables_in
from ..ir.sizes import provably_at_most
from ..schedule import WIDEST_GEMM_TILE, Refusal, schedule
from ..target import target_of
from .chunks import NARROW_TILE, WIDE_TILE, bands_of, rechunk, split_depth
from .combine import inline, keep_only, merge, reading_back

log = logging.getLogger(__name__)

# A fusion that saves less could not make up for a slower main loop, nor repay its compiling and timing.
LEAST_BYTES_SAVED, LEAST_SHARE_SAVED = 4 << 20, 0.1
MOST_GEMMS = 3  # in one kernel, which has an accumulator for each

Outcome = TypeVar("Outcome")
Statement = Callable[[Call], Launch | None]
Replacements = dict[Instruction, tuple[Launch, ...]]

_STATEMENTS: dict[Any, Statement] = {}


def states_gemm(*ops: Any) -> Callable[[Statement], Statement]:
    """Registers a function that gives a call as a kernel with one `Dot`, or None."""

    def register(state: Statement) -> Statement:
        _STATEMENTS.update(dict.fromkeys(ops, state))
        return state

    return register


@dataclass(frozen=True, eq=False)
class GemmFusion:
    replacements: Replacements  # what takes each instruction's place, in the program's order

    @property
    def unfused(self) -> list[Instruction]:
        return [*self.replacements]

    @property
    def fused(self) -> list[Launch]:
        return [launch for launches in self.replacements.values() for launch in launches]


def applied(program: Program, fusions: Iterable[GemmFusion]) -> Program:
    replacements = {old: new for fusion in fusions for old, new in fusion.replacements.items()}
    instructions = [new for old in program.instructions for new in replacements.get(old, (old,))]
    return replace(program, instructions=instructions)


def gemm_fusions(program: Program) -> list[GemmFusion]:
    gemms: dict[Instruction, Launch] = {}
    for call in program.instructions:
        if isinstance(call, Call) and call.target in _STATEMENTS and (launch := _stated(call)):
            gemms[call] = launch
    return _Finder(program, gemms).fusions() if gemms else []


def _stated(call: Call) -> Launch | None:
    is_wanted = call.operands and target_of(call.operands[0].buffer.device).fuses_gemms
    launch = _STATEMENTS[call.target](call) if is_wanted else None
    return launch if launch and _can_be_scheduled(launch) else None


def _can_be_scheduled(launch: Launch) -> bool:
    return not isinstance(schedule(launch.kernel), Refusal)


class _Finder:
    """A fused kernel takes the place of the last instruction in it. So work only ever moves later."""

    def __init__(self, program: Program, gemms: dict[Instruction, Launch]) -> None:
        self._gemms = gemms  # each call as a kernel
        self._places = {inst: place for place, inst in enumerate(program.instructions)}
        self._results = {*variables_in(program.outputs), *program.overwrites}
        self._writers = {variable: inst for inst in program.instructions for variable in inst.writes}
        self._readers = defaultdict[Variable, list[Instruction]](list)
        for inst in program.instructions:
            for variable in inst.reads:
                self._readers[variable].append(inst)
        self._fusion_of: dict[Instruction, GemmFusion] = {}

    def fusions(self) -> list[GemmFusion]:
        launches = [inst for inst in self._places if isinstance(inst, Launch)]
        self._try(self._as_epilogue, launches)
        self._try(self._as_prologue, launches)
        self._try(self._as_bias_gradient, launches)
        self._try(self._with_siblings, self._gemms)
        return [*dict.fromkeys(self._fusion_of.values())]

    def _try(self, attempt: Callable[[Any], Replacements], instructions: Iterable[Instruction]) -> None:
        """An attempt may build on earlier fusions, and then has all of their instructions."""
        for inst in instructions:
            if inst not in self._fusion_of and (found := attempt(inst)):
                fusion = GemmFusion({old: found[old] for old in sorted(found, key=self._places.__getitem__)})
                before = self._traffic(each for old in found for each in self._so_far(old))
                saved = before - self._traffic(fusion.fused)
                pays = saved >= max(LEAST_BYTES_SAVED, LEAST_SHARE_SAVED * before)
                if pays and all(map(_can_be_scheduled, fusion.fused)):
                    self._fusion_of |= dict.fromkeys(found, fusion)

    def _so_far(self, inst: Instruction) -> Sequence[Instruction]:
        return self._fusion_of[inst].replacements[inst] if inst in self._fusion_of else [inst]

    def _traffic(self, instructions: Iterable[Instruction]) -> int:
        kernels = [(inst if isinstance(inst, Launch) else self._gemms[inst]).kernel for inst in instructions]
        copies = (footprint(s) * (s.partial.chunks - 1) for k in kernels for s in k.stores if s.partial)
        return sum(kernel.traffic for kernel in kernels) + sum(copies)

    def _is_free_gemm(self, inst: Instruction) -> bool:
        return inst in self._gemms and inst not in self._fusion_of

    def _can_wait_for(self, inst: Instruction, results: Iterable[Variable]) -> bool:
        """Whether nothing reads these before that instruction."""
        return all(self._places[r] >= self._places[inst] for result in results for r in self._readers[result])

    # Epilogues

    def _as_epilogue(self, consumer: Launch) -> Replacements:
        """Gives the kernel the main loops of the GEMMs that feed it."""
        writers = [self._writers[buffer] for buffer in consumer.reads if buffer in self._writers]
        return self._merged(writers, consumer, consumer)

    def _with_siblings(self, gemm: Instruction) -> Replacements:
        """Joins GEMMs of one left operand, such as attention's three projections, which then read it once."""
        left, launch = gemm.operands[-2], self._gemms[gemm]
        siblings = [r for r in self._readers[left.buffer] if self._is_free_gemm(r) and r.operands[-2] == left]
        alike = [each for each in siblings if self._gemms[each].writes[0].sizes == launch.writes[0].sizes]
        return self._merged(alike[:-1], gemm, launch) if alike[-1] is gemm else {}

    def _merged(self, earlier: Sequence[Instruction], last: Instruction, fused: Launch) -> Replacements:
        absorbed: Replacements = {}
        for gemm in filter(self._is_free_gemm, earlier):
            may_join = len(fused.kernel.dots) < MOST_GEMMS and self._can_wait_for(last, gemm.writes)
            if may_join and (merged := _unless_refused(merge(self._gemms[gemm], fused), last)):
                fused, absorbed[gemm] = merged, ()
        read = (buffer for buffer in fused.writes if any(inst is not last for inst in self._readers[buffer]))
        kept = keep_only(fused, self._results.union(read))
        if not (absorbed and kept):
            return {}
        rechunked = self._rechunked(kept, bands_of(kept.kernel))
        return absorbed | {last: (rechunked[0],)} | rechunked[1] if rechunked else {}

    def _rechunked(self, launch: Launch, chunks: int) -> tuple[Launch, Replacements] | None:
        """Returns the kernel with that many chunks, and what must change in the kernels that combine them."""
        partials = [b for b, store in zip(launch.writes, launch.kernel.stores, strict=True) if store.partial]
        readers = [*dict.fromkeys(inst for buffer in partials for inst in self._readers[buffer])]
        finishers = [inst for inst in readers if isinstance(inst, Launch) and inst not in self._fusion_of]
        if finishers != readers or not self._results.isdisjoint(partials):
            return None
        if not (found := _unless_refused(rechunk(launch, finishers, chunks), launch)):
            return None
        return found[0], {old: (new,) for old, new in zip(finishers, found[1:], strict=True)}

    # Prologues

    def _as_prologue(self, producer: Launch) -> Replacements:
        """Recomputes an elementwise result in each GEMM that reads it, so that it is never stored."""
        for result in producer.writes:
            part, readers = keep_only(producer, [result]), self._readers[result]
            assert part
            is_for_gemms = readers and result not in self._results and all(r in self._gemms for r in readers)
            is_elementwise = not (part.kernel.reduced_sets or part.kernel.checks)
            if is_for_gemms and is_elementwise and (found := self._with_prologue(producer, part, readers)):
                return found
        return {}

    def _with_prologue(self, producer: Launch, part: Launch, readers: list[Instruction]) -> Replacements:
        (result,) = part.writes
        rest = keep_only(producer, [other for other in producer.writes if other is not result])
        sums = reading_back(producer, result)
        found: Replacements = {}
        for reader in readers:
            if reader in self._fusion_of:
                found |= self._fusion_of[reader].replacements
            elif sums and (summing := self._with_sums(reader, sums, reader, WIDE_TILE)):
                found, rest, sums = found | summing, None, None
            else:
                found[reader] = split_depth(self._gemms[reader], WIDE_TILE)
        for old, launches in found.items():
            inlined = [_inlined(part, each) if result in each.reads else each for each in launches]
            found[old] = tuple(filter(None, inlined))
            if None in inlined:
                return {}
        return found | {producer: (rest,) if rest else ()}

    # Sums along the depth

    def _as_bias_gradient(self, sums: Launch) -> Replacements:
        """A bias's gradient sums the left operand of its weight's, and that GEMM reads all of it anyway."""
        if len(sums.reads) == 1:
            for gemm in filter(self._is_free_gemm, self._readers[sums.reads[0]]):
                last = max(gemm, sums, key=self._places.__getitem__)
                if found := self._with_sums(gemm, sums, last, NARROW_TILE):
                    return {gemm: (), sums: ()} | found
        return {}

    def _with_sums(self, gemm: Instruction, sums: Launch, last: Instruction, tile: int) -> Replacements:
        parts, *finish = split_depth(self._gemms[gemm], tile)
        how, (store, *others) = parts.kernel.stores[0].partial, sums.kernel.stores
        can_wait = self._can_wait_for(last, [*gemm.writes, *sums.writes])
        if others or not (how and store.partial and can_wait):
            return {}
        rechunked = self._rechunked(sums, how.chunks)
        merged = rechunked and _unless_refused(merge(rechunked[0], parts), last)
        return {last: (merged, *finish)} | rechunked[1] if rechunked and merged else {}


def _inlined(producer: Launch, gemm: Launch) -> Launch | None:
    """Only a left operand gets a prologue. Each tile of columns repeats it, so there must be few."""
    dots = gemm.kernel.dots
    uses = {load for load in gemm.kernel.loads if gemm.buffers[load.parameter.number] in producer.writes}
    is_narrow = dots and provably_at_most(points(dots[0].right.axes - dots[0].over), WIDEST_GEMM_TILE)
    if not (is_narrow and uses <= {dot.left for dot in dots}):
        return None
    return _unless_refused(inline(producer, gemm), gemm)


def _unless_refused(outcome: Outcome | Refusal, inst: Instruction) -> Outcome | None:
    if not isinstance(outcome, Refusal):
        return outcome
    last = origins_of([inst])[-1]
    log.debug("no GEMM is fused with %s (node %d): %s", last.op, last.position, outcome.reason)
    return None
