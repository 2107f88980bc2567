"""Compiles a captured training step, with a program for each specialization that comes up twice."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss import _extension
from agspeed_oss._compiler.lower import SymbolTable
from agspeed_oss._compiler.pipeline import compile_graph
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._passes.dynamic_floats import pass_floats_as_tensors
from agspeed_oss._runtime import Executable, Linker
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

from .session import COMPILING, Session

log = logging.getLogger(__name__)

MOST_SPECIALIZATIONS = 32
_KEEPS_CHANGING = "its shapes or its optimizer's settings keep changing"

Run = Callable[[], list[Any] | None]


class _NotOneProgram(Exception):
    pass


class WholeStep:
    """It finds or compiles the function for each route. `dispatch.py` chooses among them."""

    def __init__(self, session: Session, record: GraphRecord, module: GraphModule) -> None:
        _extension.load(session.cache)
        pass_floats_as_tensors(module)
        self.session, self.record, self._module = session, record, module
        self.schedule_ends = module.meta.get("schedule_ends")
        self.is_taken_apart, record.is_a_step = False, True
        self._programs = defaultdict[Hashable, list[StepProgram]](list)  # by their settings
        self._seen = defaultdict[Hashable, list[Guards]](list)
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
        specialization = Specialization(arguments)
        with interruptible():
            try:
                if not self._is_due(arguments, specialization):
                    return None
                programs.append(self._compile(arguments, specialization))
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

    def _compile(self, arguments: Arguments, specialization: Specialization) -> StepProgram:
        session, record = self.session, self.record
        if reason := specialization.obstacle():
            raise _NotOneProgram(reason)
        if len(record.programs) >= recompile_limit():
            raise _NotOneProgram(_KEEPS_CHANGING)
        with COMPILING, old_objects_frozen(), session.starting_up():
            with session.stage(f"tracing the step in {record.name}"):
                traced = trace(specialization)
            if not (guards := specialization.guards(traced.written)).gather(arguments.listed):
                raise _NotOneProgram("a tensor that it writes to shares its memory with another")
            with session.stage(f"building the kernels of {record.name}"):
                program, cuda_graphs = self._build(traced, guards, built := ProgramRecord("step"))
            with session.stage(f"autotuning {record.name}"), session.observed_by(None), cuda_graphs.paused():
                if not self._autotune(program, specialization, built):
                    raise _NotOneProgram(Reason.EAGER_IS_FASTER.value)
        record.programs.append(built)
        return program

    def _build(
        self, traced: Traced, guards: Guards, record: ProgramRecord
    ) -> tuple[StepProgram, CudaGraphManager]:
        session, cuda_graphs = self.session, CudaGraphManager(self.session.autotuner)

        def link(module: GraphModule, linker: Linker) -> Executable:
            limit = session.options.fusion_limit
            return linker.link(
                compile_graph(module, SymbolTable(), session.cache, limit, all_or_nothing=True), record
            )

        def distrust(reason: str) -> None:
            raise CompileError(reason)

        def run(inputs: list[Any]) -> Sequence[Any]:
            observer = check.inside(session.observer) if check.unchecked else session.observer
            return cuda_graphs.run(executable, inputs, observer)

        executable, written, run_scalars = link(traced.module, session.linker), set(traced.written), None
        check = FirstRunCheck(executable.program, distrust)
        if scalars := traced.scalars:  # they are the host's, and the chosen back end is the device's
            run_scalars = link(scalars.module, Linker("auto", session.cache, session.autotuner)).run
            written -= set(scalars.written)
        cuda_graphs.register_forward(
            executable, f"the step in {self.record.name}", record.contents, None, written
        )
        return StepProgram(traced, guards, executable, run, run_scalars), cuda_graphs

    def _autotune(self, program: StepProgram, specialization: Specialization, record: ProgramRecord) -> bool:
        """Autotunes the program in a dry run, and returns whether it is to be used."""
        key = record.contents, [(t.shape, t.dtype) for t in specialization.tensors], autocast_state()
        try:
            dry_run.autotune(program, specialization)
            if not self.session.options.may_prefer_eager:
                return True
            measure = partial(dry_run.benchmark_against_eager, program, specialization)
            self.record.benchmark = self.session.autotuner.choose(
                self.record.name, key, program.device, ("compiled", "eager"), measure
            )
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
