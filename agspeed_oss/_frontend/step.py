"""One Dynamo graph that holds a training step. It has a program for each situation that comes up twice."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss import _extension, _torch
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
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.compat.state import step_is_watched
from agspeed_oss._torch.dynamo.utils import old_objects_frozen, recompile_limit, summary

from .session import COMPILING, Session

log = logging.getLogger(__name__)

MOST_SPECIALIZATIONS = 32
_KEEPS_CHANGING = "its shapes or its optimizer's settings keep changing"


class _NotOneProgram(Exception):
    pass


class Step:
    def __init__(self, session: Session, record: GraphRecord, module: GraphModule) -> None:
        _extension.load(session.cache)
        pass_floats_as_tensors(module)
        self._session, self._record, self._module = session, record, module
        self._programs = defaultdict[Hashable, list[StepProgram]](list)  # by their settings
        self._seen = defaultdict[Hashable, list[Guards]](list)
        self._schedule_ends = module.meta.get("schedule_ends")
        self._is_taken_apart, record.is_a_step = False, True
        try:
            self._step_graph = StepGraph(module)
            record.gradient_rules = self._step_graph.gradient_rules
        except CompileError as error:
            self._take_apart(str(error))

    def call(self, *inputs: Any) -> Any:
        """`NotImplemented` says that nothing has changed, and has the user's own code take the call."""
        self._record.calls += 1
        if self._is_taken_apart or step_is_watched() or (self._schedule_ends and self._schedule_ends()):
            return NotImplemented
        try:
            reading = Arguments(self._step_graph, inputs)
        except ArithmeticError:  # in the step's arithmetic on Python's numbers
            return NotImplemented
        if (results := self._as_one_program(reading)) is None:
            return NotImplemented
        self._session.compiled_calls += 1
        return results

    def _as_one_program(self, reading: Arguments) -> list[Any] | None:
        programs = self._programs[reading.settings]
        if not (self._session.observer or _torch.profiler_is_active()):
            for known in programs:
                if (results := known.take_natively(reading)) is not None:
                    return results
        for known in programs:
            if tensors := known.guards.gather(reading.listed):
                return known.take(reading, tensors)
        specialization = Specialization(reading)
        with interruptible():
            try:
                if not self._is_due(reading, specialization):
                    return None
                programs.append(self._compile(reading, specialization))
            except Exception as error:
                log.debug("%s is not one program", self._record.name, exc_info=True)
                self._take_apart(str(error) if isinstance(error, _NotOneProgram) else summary(error))
                return None
        return programs[-1].take(reading, specialization.tensors)

    def _is_due(self, reading: Arguments, specialization: Specialization) -> bool:
        """A situation's first step is eager's. It may be the only one, as when it sets up the optimizer."""
        if not specialization.is_plain:
            raise _NotOneProgram("a tensor is sparse, or of a subclass")
        if any(guards.gather(reading.listed) for guards in self._seen[reading.settings]):
            return True
        if not (guards := specialization.guards()).gather(reading.listed):
            raise _NotOneProgram("a parameter has hooks on its gradient")
        if sum(map(len, self._seen.values())) >= MOST_SPECIALIZATIONS:
            raise _NotOneProgram(_KEEPS_CHANGING)
        self._seen[reading.settings].append(guards)
        return False

    def _compile(self, reading: Arguments, specialization: Specialization) -> StepProgram:
        session, record = self._session, self._record
        if reason := specialization.obstacle():
            raise _NotOneProgram(reason)
        if len(record.programs) >= recompile_limit():
            raise _NotOneProgram(_KEEPS_CHANGING)
        with COMPILING, old_objects_frozen(), session.starting_up():
            with session.stage(f"tracing the step in {record.name}"):
                traced = trace(specialization)
            if not (guards := specialization.guards(traced.written)).gather(reading.listed):
                raise _NotOneProgram("a tensor that it writes to shares its memory with another")
            with session.stage(f"building the kernels of {record.name}"):
                program, cuda_graphs = self._build(traced, guards, built := ProgramRecord("step"))
            with session.stage(f"tuning {record.name}"), session.observed_by(None), cuda_graphs.paused():
                if not self._rehearse(program, specialization, built):
                    raise _NotOneProgram("eager is faster")
        record.programs.append(built)
        return program

    def _build(
        self, traced: Traced, guards: Guards, record: ProgramRecord
    ) -> tuple[StepProgram, CudaGraphManager]:
        session, cuda_graphs = self._session, CudaGraphManager(self._session.autotuner)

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
            executable, f"the step in {self._record.name}", record.contents, None, written
        )
        return StepProgram(traced, guards, executable, run, run_scalars), cuda_graphs

    def _rehearse(self, program: StepProgram, specialization: Specialization, record: ProgramRecord) -> bool:
        """Whether it is to be used."""
        key = record.contents, [(t.shape, t.dtype) for t in specialization.tensors], autocast_state()
        try:
            dry_run.tune(program, specialization)
            if self._session.options.backend != "auto":
                return True
            race = partial(dry_run.race, program, specialization)
            self._record.race = self._session.autotuner.choose(
                self._record.name, key, program.device, ("compiled", "eager"), race
            )
        except (IndexError, torch.linalg.LinAlgError):  # the batch is at fault, as the real run will tell
            return True
        return self._record.race.winner == "compiled"

    def _take_apart(self, reason: str) -> None:
        self._is_taken_apart = True
        has_derivatives = training_calls.has_derivatives(self._module.graph)
        reach = CaptureLevel.UPDATES if has_derivatives else CaptureLevel.NOTHING
        self._session.take_step_apart(reach, reason, self._record.location)
