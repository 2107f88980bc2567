"""Compiles a captured training step, with a program for each specialization that comes up twice."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss import _extension
from agspeed_oss._compiler.lower import SymbolTable
from agspeed_oss._compiler.pipeline import Compiled, compile_graph
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._passes.dynamic_floats import pass_floats_as_tensors
from agspeed_oss._runtime import Linker
from agspeed_oss._runtime.autotune.attention import fastest_attention
from agspeed_oss._runtime.autotune.first_run import FirstRunCheck
from agspeed_oss._runtime.cuda_graphs.manager import CudaGraphManager
from agspeed_oss._step import dry_run
from agspeed_oss._step.arguments import Arguments
from agspeed_oss._step.capture import training_calls
from agspeed_oss._step.capture.builder import CaptureLevel
from agspeed_oss._step.graph import StepGraph
from agspeed_oss._step.program import StepProgram
from agspeed_oss._step.specialization import Guards, Specialization
from agspeed_oss._step.tracing import Traced, trace
from agspeed_oss._support.errors import CompileError
from agspeed_oss._support.record import GraphRecord, ProgramRecord
from agspeed_oss._support.routes import Reason
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.dynamo.utils import old_objects_frozen, recompile_limit, summary

from . import background
from .session import COMPILING, Session

log = logging.getLogger(__name__)

MOST_SPECIALIZATIONS = 32
_KEEPS_CHANGING = "its shapes or its optimizer's settings keep changing"

Run = Callable[[], list[Any] | None]


class _NotOneProgram(Exception):
    pass


@dataclass(eq=False)
class _Lowered:
    traced: Traced
    guards: Guards
    compiled: Compiled
    contest: tuple[object, torch.device, tuple[str, ...]]  # the key, device and candidates of its benchmark
    is_new: bool  # to the cache


class WholeStep:
    """It finds or compiles the function for each route. `dispatch.py` chooses among them."""

    def __init__(self, session: Session, record: GraphRecord, module: GraphModule) -> None:
        _extension.load(session.cache)
        pass_floats_as_tensors(module)
        self.session, self.record, self._module = session, record, module
        self.schedule_ends = module.meta.get("schedule_ends")
        self.is_taken_apart, record.is_a_step = False, True
        self.is_building = False  # the program for its latest call
        self._programs = defaultdict[Hashable, list[StepProgram]](list)  # by their settings
        self._seen = defaultdict[Hashable, list[Guards]](list)
        self._lowered = defaultdict[Hashable, list[_Lowered]](list)  # but not yet linked
        try:
            self.graph = StepGraph(module)
            record.gradient_rules = self.graph.gradient_rules
        except CompileError as error:
            self._take_apart(str(error))

    def native_for(self, arguments: Arguments) -> Run | None:
        programs = self._programs[arguments.settings]
        for program in programs:
            if program.is_native:
                return partial(_take_natively, programs, arguments)
        return None

    def compiled_for(self, arguments: Arguments) -> Run | None:
        programs = self._programs[arguments.settings]
        for program in programs:
            if tensors := program.guards.gather(arguments.listed):
                return partial(program.take, arguments, tensors)
        specialization, self.is_building = Specialization(arguments), False
        with interruptible():
            try:
                if not self._is_due(arguments, specialization):
                    return None
                lowered = self._lower(arguments, specialization)
                if lowered.is_new and background.holds_back(self.session, lowered.traced.device):
                    self.is_building = True
                    return None
                self._lowered[arguments.settings].remove(lowered)
                programs.append(self._compile(lowered, specialization))
            except Exception as error:
                log.debug("%s is not one program", self.record.name, exc_info=True)
                self._take_apart(str(error) if isinstance(error, _NotOneProgram) else summary(error))
                return None
        return partial(programs[-1].take, arguments, specialization.tensors)

    def _is_due(self, arguments: Arguments, specialization: Specialization) -> bool:
        """A specialization's first step is eager's. It may be the only one, as when it sets up Adam."""
        if not specialization.is_plain:
            raise _NotOneProgram("a tensor is sparse, or of a subclass")
        if any(guards.gather(arguments.listed) for guards in self._seen[arguments.settings]):
            return True
        if not (guards := specialization.guards()).gather(arguments.listed):
            raise _NotOneProgram("a parameter has hooks on its gradient")
        if sum(map(len, self._seen.values())) >= MOST_SPECIALIZATIONS:
            raise _NotOneProgram(_KEEPS_CHANGING)
        self._seen[arguments.settings].append(guards)
        return False

    def _lower(self, arguments: Arguments, specialization: Specialization) -> _Lowered:
        """Starts the compilers too. An earlier call may have done all that."""
        session, record, waiting = self.session, self.record, self._lowered[arguments.settings]
        for lowered in waiting:
            if lowered.guards.gather(arguments.listed):
                return lowered
        if reason := specialization.obstacle():
            raise _NotOneProgram(reason)
        if len(record.programs) + sum(map(len, self._lowered.values())) >= recompile_limit():
            raise _NotOneProgram(_KEEPS_CHANGING)
        with COMPILING, old_objects_frozen(), session.starting_up():
            with (
                session.stage(f"tracing the step in {record.name}"),
                fastest_attention(self._module, session.autotuner),
            ):
                traced = trace(specialization)
            if not (guards := specialization.guards(traced.written)).gather(arguments.listed):
                raise _NotOneProgram("a tensor that it writes to shares its memory with another")
            key = traced.module.code, [(t.shape, t.dtype) for t in specialization.tensors], autocast_state()
            contest, compiled = (key, traced.device, ("compiled", "eager")), self._compiled(traced.module)
            if is_new := background.is_allowed(session) and not session.autotuner.has_chosen(*contest):
                session.linker.precompile(compiled)
        waiting.append(_Lowered(traced, guards, compiled, contest, is_new))
        return waiting[-1]

    def _compiled(self, module: GraphModule) -> Compiled:
        cache, limit = self.session.cache, self.session.options.fusion_limit
        return compile_graph(module, SymbolTable(), cache, limit, all_or_nothing=True)

    def _compile(self, lowered: _Lowered, specialization: Specialization) -> StepProgram:
        session, record = self.session, self.record
        with COMPILING, old_objects_frozen(), session.starting_up():
            with session.stage(f"building the kernels of {record.name}"):
                program, cuda_graphs = self._build(lowered, built := ProgramRecord("step"))
            with session.stage(f"autotuning {record.name}"), session.observed_by(None):
                is_faster = self._autotune(program, cuda_graphs, specialization, lowered)
        background.note_built(session)
        if not is_faster:
            raise _NotOneProgram(Reason.EAGER_IS_FASTER.value)
        record.programs.append(built)
        return program

    def _build(self, lowered: _Lowered, record: ProgramRecord) -> tuple[StepProgram, CudaGraphManager]:
        session, traced = self.session, lowered.traced
        cuda_graphs = CudaGraphManager(session.autotuner, self.record)

        def distrust(reason: str) -> None:
            raise CompileError(reason)

        def run(inputs: list[Any]) -> Sequence[Any]:
            observer = check.inside(session.observer) if check.unchecked else session.observer
            return cuda_graphs.run_forward(executable, inputs, observer)

        executable, written, run_scalars = (
            session.linker.link(lowered.compiled, record),
            set(traced.written),
            None,
        )
        check = FirstRunCheck(executable.program, distrust)
        if scalars := traced.scalars:  # they are the host's, and the chosen back end is the device's
            linker = Linker("auto", session.cache, session.autotuner)
            run_scalars = linker.link(self._compiled(scalars.module), record).run
            written -= set(scalars.written)
        cuda_graphs.register_forward(executable, record.contents, written)
        return StepProgram(traced, lowered.guards, executable, run, run_scalars), cuda_graphs

    def _autotune(
        self,
        program: StepProgram,
        cuda_graphs: CudaGraphManager,
        specialization: Specialization,
        lowered: _Lowered,
    ) -> bool:
        """Autotunes the program in a dry run, and returns whether it is to be used."""
        try:
            with cuda_graphs.paused():
                dry_run.autotune(program, specialization)
            if not self.session.options.may_prefer_eager:
                return True
            run = partial(dry_run.benchmark_against_eager, program, specialization)
            measure = partial(cuda_graphs.benchmark, run)
            self.record.benchmark = self.session.autotuner.choose(self.record.name, *lowered.contest, measure)
        except (IndexError, torch.linalg.LinAlgError):  # the batch is at fault, as the real run will tell
            return True
        return self.record.benchmark.winner == "compiled"

    def _take_apart(self, reason: str) -> None:
        self.is_taken_apart = True
        has_derivatives = training_calls.has_derivatives(self._module.graph)
        level = CaptureLevel.UPDATES if has_derivatives else CaptureLevel.NOTHING
        self.session.take_step_apart(level, reason, self.record.location)


def _take_natively(programs: Sequence[StepProgram], arguments: Arguments) -> list[Any] | None:
    """Programs with the same settings differ in their shapes or gradients, which their guards tell."""
    for program in programs:
        if program.is_native and (results := program.take_natively(arguments)) is not None:
            return results
    return None
