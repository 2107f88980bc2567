"""Autotunes each fused GEMM against the library's GEMM and the kernels beside it.

The choice changes a program's instructions and its memory plan, so it is made before the program is linked.
Each side becomes a small program of its own, and runs on made-up operands of the traced sizes.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from agspeed_oss._compiler.fuse.combine import without_checks
from agspeed_oss._compiler.fuse.gemms import GemmFusion
from agspeed_oss._compiler.ir.listing import layout
from agspeed_oss._compiler.ir.program import Buffer, Given, Instruction, Launch, Program, Variable, origins_of
from agspeed_oss._compiler.ir.sizes import hint
from agspeed_oss._compiler.lower.layout import TORCH_DTYPES
from agspeed_oss._compiler.pipeline import Compiled, Fused, compile_fused
from agspeed_oss._compiler.target import target_of
from agspeed_oss._runtime.dry_run import made_up
from agspeed_oss._runtime.executor.executable import Executable
from agspeed_oss._support.cache import Cache
from agspeed_oss._support.errors import CompileError
from agspeed_oss._support.record import ProgramRecord

from .autotuner import Autotuner, Times
from .first_run import FirstRunCheck

log = logging.getLogger(__name__)

UNFUSED, FUSED = CANDIDATES = ("unfused", "fused")
ROUNDS = 5


@dataclass(frozen=True)
class GemmTuner:
    _autotuner: Autotuner
    _cache: Cache
    _link: Callable[[Compiled, ProgramRecord], Executable]
    _precompile: Callable[[Compiled], None]

    def choose(self, fused: Fused) -> list[GemmFusion]:
        """Returns the offers that win."""
        self.precompile(fused)
        return [offer for offer in fused.offers if self._winner(_Contest(offer, fused.program)) == FUSED]

    def precompile(self, fused: Fused) -> None:
        """Starts the compilers for the contests that are still to be held."""
        if not torch.are_deterministic_algorithms_enabled():
            contests = (_Contest(offer, fused.program) for offer in fused.offers)
            for contest in {str(contest.key): contest for contest in contests}.values():
                if not self._autotuner.has_chosen(contest.key, contest.device, CANDIDATES):
                    for program in contest.programs.values():
                        self._precompile(self._compiled(program))

    def _compiled(self, program: Program) -> Compiled:
        return compile_fused(Fused(program, {}, all_or_nothing=False), self._cache)

    def _winner(self, contest: _Contest) -> str:
        measure = partial(self._measure, contest)
        return self._autotuner.choose(contest.name, contest.key, contest.device, CANDIDATES, measure).winner

    def _measure(self, contest: _Contest) -> Times:
        times: Times = dict.fromkeys(CANDIDATES)
        try:
            times |= self._time(contest)
        except torch.OutOfMemoryError as error:
            log.debug("%s is not timed: %s", contest.name, error)
        target_of(contest.device).release_spare_memory()  # the step may have no use for blocks of these sizes
        return times

    def _time(self, contest: _Contest) -> dict[str, float]:
        inputs, clock = contest.inputs(), self._autotuner.clock
        runs: dict[str, Callable[[], Any]] = {}
        try:
            for name, program in contest.programs.items():
                runs[name] = self._warmed_up(program, inputs)
        except CompileError as error:
            log.debug("%s is not made: %s", contest.name, error)
        rounds = [{name: clock(run, contest.device) for name, run in runs.items()} for _ in range(ROUNDS)]
        return {name: min(each[name] for each in rounds) for name in runs}

    def _warmed_up(self, program: Program, inputs: list[Any]) -> Callable[[], Any]:
        """The first run autotunes each kernel's tiles, and checks it against ATen."""

        def refuse(reason: str) -> None:
            raise CompileError(reason)

        executable = self._link(self._compiled(program), ProgramRecord("contest"))
        executable.run([*inputs], FirstRunCheck(executable.program, refuse))
        return lambda: executable.run([*inputs])


@dataclass(frozen=True)
class _Contest:
    fusion: GemmFusion
    _whole: Program

    @cached_property
    def _operands(self) -> list[Buffer]:
        instructions = self.fusion.unfused
        made = {variable for inst in instructions for variable in inst.writes}
        read = dict.fromkeys(variable for inst in instructions for variable in inst.reads)
        return [variable for variable in read if isinstance(variable, Buffer) and variable not in made]

    @cached_property
    def programs(self) -> dict[str, Program]:
        """Both take the operands and then the symbols' values, and return the buffers that both write."""
        sides: dict[str, Sequence[Instruction]] = {UNFUSED: self.fusion.unfused, FUSED: self.fusion.fused}
        unfused, fused = ([v for inst in side for v in inst.writes] for side in sides.values())
        outputs = [buffer.whole for buffer in unfused if isinstance(buffer, Buffer) and buffer in fused]
        symbols = {s: Given(n, "value") for n, s in enumerate(self._whole.symbols, len(self._operands))}
        inputs = [*self._operands, *(Variable() for _ in symbols)]
        return {
            name: Program(inputs, {**symbols}, {}, [*map(_forgiving, side)], outputs)
            for name, side in sides.items()
        }

    @property
    def device(self) -> torch.device:
        return self._operands[0].device

    @property
    def name(self) -> str:
        ops = dict.fromkeys(origin.op for origin in origins_of(self.fusion.unfused))
        return f"the fusion of {', '.join(ops)}"

    @cached_property
    def key(self) -> object:
        """It has no offsets, so that the chunks of a loss head share one contest, as repeated layers do."""
        operands = [view for inst in self.fusion.unfused for view in inst.operands]
        kernels = [launch.kernel for launch in self.fusion.fused]
        return (
            self.name,
            [(str(view.dtype), layout(view), hint(view.span).bit_length()) for view in operands],
            [(len(kernel.values), [str(axis.extent) for axis in kernel.axes]) for kernel in kernels],
        )

    def inputs(self) -> list[Any]:
        generator = torch.Generator(self.device).manual_seed(0)  # not the user's
        tensors = (
            made_up([*map(hint, b.sizes)], [*map(hint, b.strides)], TORCH_DTYPES[b.dtype], generator)
            for b in self._operands
        )
        return [*tensors, *(symbol.hint for symbol in self._whole.symbols)]


def _forgiving(inst: Instruction) -> Instruction:
    """A made-up label may be out of range, and a GPU's assertion would end the process."""
    return without_checks(inst) if isinstance(inst, Launch) else inst
