"""Runs a program in the C++ executor, which yields the instructions that need Python or are observed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from agspeed_oss import _torch
from agspeed_oss._compiler.ir.program import Buffer, Call, Given, Instruction, Launch, Program, Variable, View
from agspeed_oss._compiler.memory_plan import MemoryPlan
from agspeed_oss._compiler.routine import BoundRoutine, Sizes, arguments_of, results_of, thunk_calling
from agspeed_oss._compiler.target import target_of
from agspeed_oss._runtime.autotune.site import AutotuneSite, perform
from agspeed_oss._runtime.dry_run import blank_like
from agspeed_oss._support.record import ProgramRecord

from .encoding import NONE, Encoding, flattened, is_for_the_pool

TIMED_RUNS = (2, 6)  # the first run autotunes, and the second may still grow the pool
REMEMBERED_SIZES = 256


@dataclass(frozen=True)
class Visit:
    """An instruction that is about to run. An observer must call `run`, and return its results."""

    instruction: Instruction
    name: str
    tensors: Sequence[Tensor]  # its operands, and for a kernel its results too
    sizes: Sizes
    run: Callable[[], Sequence[Any]]


Observer = Callable[[Visit], Any]


class _Binding:
    """The program at one set of sizes. It has the routines of those sites that came to Python at them."""

    def __init__(self, native: Any, sizes: Sizes, shared: _SharedThunks) -> None:
        self.native, self.sizes, self.shared = native, sizes, shared
        self.routines: dict[AutotuneSite, BoundRoutine] = {}
        self.start, self.advance, self.provide = native.start, native.advance, native.provide


class _SharedThunks:
    """The thunks that a new binding begins with. A site yields to Python until one serves any sizes."""

    def __init__(self, thunks: Sequence[Any]) -> None:
        self.thunks = list(thunks)
        self._routines: dict[int, BoundRoutine] = {}  # each must outlive its thunk

    def offer(self, number: int, bound: BoundRoutine) -> None:
        if bound.serves_any_sizes and self._routines.setdefault(number, bound) is bound:
            self.thunks[number] = bound.thunk


class Executable:
    def __init__(
        self,
        program: Program,
        memory: MemoryPlan,
        sites: Mapping[Instruction, AutotuneSite],
        record: ProgramRecord,
    ) -> None:
        executor = torch.classes.agspeed_executor
        self.program = program
        self._memory, self._sites, self._record = memory, sites, record
        self._numbers = {site: number for number, site in enumerate(dict.fromkeys(sites.values()))}
        encoding = Encoding(program, memory, {inst: self._numbers[site] for inst, site in sites.items()})
        self._needing_python = encoding.needing_python
        self._in_python = {fills: executor.Thunk.in_python(fills) for fills in (False, True)}
        thunks = [self._in_python[site.is_kernel] for site in self._numbers]
        thunks += [thunk_calling(op, False) if op else self._in_python[False] for op in encoding.plain_ops]
        shared = defaultdict[int, _SharedThunks](partial(_SharedThunks, thunks))
        native = partial(executor.Binding, executor.Program(*flattened(encoding.tuples)))
        self._bind = lru_cache(REMEMBERED_SIZES)(partial(_bind, program, native, encoding, shared))

        self._given = list(encoding.given.values())
        self._tensor_inputs = [n for n, variable in enumerate(program.inputs) if isinstance(variable, Buffer)]
        self._other_inputs = {v: n for n, v in enumerate(program.inputs) if not isinstance(v, Buffer)}
        self._other_constants = {v: c for v, c in program.constants.items() if not isinstance(v, Buffer)}
        self._other_outputs = {n: o for n, o in enumerate(program.outputs) if not isinstance(o, View | None)}
        calls = (inst for inst in program.instructions if isinstance(inst, Call))
        self._pooled = {
            c for c in calls if any(isinstance(v, Buffer) and is_for_the_pool(v) for v in c.writes)
        }
        self._filling = set[AutotuneSite]()
        self._runs = 0

    def __call__(self, inputs: list[Any], observer: Observer | None = None) -> list[Any]:
        """Runs the program. It empties `inputs`, so that each can be freed after its last use."""
        self._runs += 1
        if observer is None:
            if _torch.profiler_is_active():
                observer = self._label
            elif self._runs in TIMED_RUNS:
                self._record.laps, self._record.aten_laps, observer = [], [], self._time
        return self.run(inputs, observer)

    def run(self, inputs: list[Any], observer: Observer | None = None) -> list[Any]:
        """Runs the program without counting or timing the call."""
        binding = self._bind(torch.get_num_threads(), *self.given_sizes(inputs))
        others = self._other_constants | {variable: inputs[n] for variable, n in self._other_inputs.items()}
        _alive, run = binding.start(
            [inputs[n] for n in self._tensor_inputs] if self._other_inputs else inputs
        )
        inputs.clear()
        position, tensors = binding.advance(run, observer is not None)
        if position != NONE:
            with _torch.autocast_disabled(), torch.no_grad():  # as in the executor
                while position != NONE:
                    self._do(self.program.instructions[position], tensors, binding, run, others, observer)
                    del tensors
                    position, tensors = binding.advance(run, observer is not None)
        for position, output in self._other_outputs.items():
            tensors[position] = others[output] if isinstance(output, Variable) else binding.sizes(output)
        return tensors

    def given_sizes(self, inputs: Sequence[Any]) -> list[int]:
        return [_read(given, inputs) for given in self._given]

    def sizes_at(self, inputs: Sequence[Any]) -> Sizes:
        return self._bind(torch.get_num_threads(), *self.given_sizes(inputs)).sizes

    def fills(self, inst: Instruction) -> bool:
        """Whether the instruction, which has run, writes to buffers that it is given."""
        return self._sites.get(inst) in self._filling

    def rewritten(self, program: Program, calls: Mapping[Instruction, Instruction]) -> Executable:
        """Links a program that has some of these instructions in order, or `calls` in their place."""
        dying = {calls.get(inst, inst): variables for inst, variables in self._memory.dying.items()}
        sites = {inst: self._sites[inst] for inst in program.instructions if inst in self._sites}
        return Executable(program, replace(self._memory, dying=dying), sites, self._record)

    @property
    def is_settled(self) -> bool:
        """Whether autotuning and the timed runs are over."""
        return self._runs >= max(TIMED_RUNS)

    @property
    def sizes_seen(self) -> int:
        return self._bind.cache_info().currsize

    def binding(self) -> _Binding:
        """Returns the only binding of a program with static shapes."""
        return self._bind(torch.get_num_threads())

    def runs_without_python(self) -> bool:
        if self.program.symbols or self._needing_python or self._other_outputs:
            return False
        routines = self.binding().routines
        return len(routines) == len(self._numbers) and all(
            bound.thunk is not None for bound in routines.values()
        )

    def _do(
        self,
        inst: Instruction,
        tensors: list[Tensor],
        binding: _Binding,
        run: int,
        others: dict[Variable, Any],
        observer: Observer | None,
    ) -> None:
        do: Callable[[], Sequence[Any]]
        replaced: dict[int, Tensor] = {}
        if site := self._sites.get(inst):
            if site not in binding.routines or observer not in (None, self._label, self._time):
                # Autotuning repeats an instruction, and a check reads its operands afterwards.
                results_at = zip(range(len(inst.operands), len(tensors)), inst.writes, strict=False)
                replaced = {n: tensors[n] for n, result in results_at if result in self.program.overwrites}
                tensors = [blank_like(t) if n in replaced else t for n, t in enumerate(tensors)]
            do = partial(self._run_site, site, inst, tensors, binding)
        else:
            assert isinstance(inst, Call)
            do = partial(_call, inst, tensors, binding.sizes, others)
        if inst in self._pooled:
            do = partial(_from_the_pool, do)
        name = inst.origin.op if isinstance(inst, Call) else self._sites[inst].name
        results = observer(Visit(inst, name, tensors, binding.sizes, do)) if observer else do()
        for position, tensor in replaced.items():
            tensor.data.copy_(tensors[position])
        if isinstance(inst, Launch):
            return
        pairs = list(zip(inst.writes, results, strict=True))
        binding.provide(run, [result if isinstance(variable, Buffer) else None for variable, result in pairs])
        others.update(pair for pair in pairs if not isinstance(pair[0], Buffer))
        for variable in self._memory.dying[inst]:
            others.pop(variable, None)

    def _run_site(
        self, site: AutotuneSite, inst: Instruction, tensors: list[Tensor], binding: _Binding
    ) -> Sequence[Tensor]:
        bound = binding.routines.get(site)
        if bound is None:
            # Whichever thread comes first, the bound routine must outlive its thunk.
            bound = binding.routines.setdefault(site, site.prepare(inst, tensors, binding.sizes))
            number = self._numbers[site]
            if bound.fills:
                self._filling.add(site)
            if bound.thunk is None or (bound.calls_torch and inst in self._needing_python):
                binding.native.install(number, self._in_python[bound.fills])
            else:
                binding.native.install(number, bound.thunk)
                binding.shared.offer(number, bound)
        return perform(bound, inst, tensors, binding.sizes)

    def _label(self, visit: Visit) -> Any:
        if visit.instruction not in self._sites:  # ATen labels its own
            return visit.run()
        with torch.profiler.record_function(f"agspeed::{visit.name}"):
            return visit.run()

    def _time(self, visit: Visit) -> Any:
        if not visit.tensors or visit.tensors[0] is None:
            return visit.run()
        stop = target_of(visit.tensors[0].device).stopwatch(visit.tensors[0].device)
        result, seconds = visit.run(), stop()
        self._record.laps.append((visit.name, seconds))
        if visit.instruction not in self._sites or self._sites[visit.instruction].is_left_to_aten:
            self._record.aten_laps.append((visit.name, seconds))
        return result


def _from_the_pool(do: Callable[[], Sequence[Any]]) -> Sequence[Any]:
    """Serves ATen's allocations from the buffer pool during `do`, as the executor does."""
    served = torch.ops.agspeed.pool_serves_aten.default(True)
    try:
        return do()
    finally:
        torch.ops.agspeed.pool_serves_aten.default(served)


def _read(given: Given, inputs: Sequence[Any]) -> int:
    value = inputs[given.input]
    return value if given.what == "value" else getattr(value, given.what)(given.dim)


def _bind(
    program: Program,
    native: Callable[..., Any],
    encoding: Encoding,
    shared: Mapping[int, _SharedThunks],
    threads: int,
    *given: int,
) -> _Binding:
    """Routines cut their work for the number of threads, so a thunk holds for only one."""
    values = dict(zip(encoding.given, given, strict=True))
    derived = (derive(values) for derive in encoding.derived_in_python.values())
    bound = native([*given, *derived], shared[threads].thunks)
    return _Binding(bound, Sizes(dict(zip(program.symbols, bound.symbols(), strict=True))), shared[threads])


def _call(call: Call, operands: Sequence[Tensor], sizes: Sizes, others: Mapping[Variable, Any]) -> list[Any]:
    args, kwargs = arguments_of(call, operands, sizes, others)
    results = [value for _, value in results_of(call, call.target(*args, **kwargs))]
    # As with the executor's own views, autograd must not know them as views, or nobody could write to one.
    return [result.detach() for result in results] if call.is_view else results
