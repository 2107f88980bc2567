"""Traces one graph that Dynamo captured, compiles it, and benchmarks it against eager."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss import _extension, _torch
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._ops.precompile import precompile_routines
from agspeed_oss._passes.dynamic_floats import pass_floats_as_tensors
from agspeed_oss._runtime.autotune.attention import fastest_attention
from agspeed_oss._runtime.autotune.autotuner import Times, TuningPaused
from agspeed_oss._runtime.autotune.benchmark import benchmark_against_eager
from agspeed_oss._support.cache import digest
from agspeed_oss._support.errors import CompileError
from agspeed_oss._support.record import GraphRecord
from agspeed_oss._support.routes import Reason, Route
from agspeed_oss._torch.aot.batching import accept_batched_gradients
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.dynamo.eager_graphs import as_in_eager
from agspeed_oss._torch.dynamo.utils import old_objects_frozen, summary
from agspeed_oss._trace.linearity import takes_zeros
from agspeed_oss._trace.tracing import trace

from . import background, hidden_writes
from .autograd.backward import Backward
from .autograd.rerun import RerunPolicy
from .dynamic_shapes import STATIC_AFTER_CALLS
from .programs import Programs
from .session import COMPILING, Session

log = logging.getLogger(__name__)

MOST_NODES = 50_000  # a Llama of 126 layers has a quarter of that
# With dynamic shapes, the second benchmark is in this call, and each later one after so many times as many.
SECOND_BENCHMARK, BENCHMARK_GAP = 128, 16  # one takes about as long as four steps
LOSSES_IN_A_ROW = 3

Function = Callable[..., Any]


class Graph:
    """It holds a function for each route. `dispatch.py` chooses among them."""

    def __init__(self, session: Session, record: GraphRecord, module: GraphModule) -> None:
        self.session, self.record, self.module = session, record, module
        self.eager = as_in_eager(module)
        self.reruns = RerunPolicy(session, record)
        self.is_ready = False
        self._backward: Backward | None = None
        self._native: Function | None = None
        self._is_new: bool | None = None  # to the cache, and fit to be built in the background
        self.next_benchmark, self._losses = math.inf, 0  # in which call; in a row

    def leave_to_eager(self, reason: Reason) -> None:
        self.record.eager_because, self.is_ready = reason, True

    def prepare(self) -> None:
        """Does what needs Dynamo's context or starts a compiler. The rest can wait for another call."""
        session, module = self.session, self.module
        if (nodes := sum(1 for _ in _torch.nodes_in(module))) > MOST_NODES:
            raise CompileError(f"it has {nodes} operations, and the limit is {MOST_NODES}")
        pass_floats_as_tensors(module)
        self._dynamic_shapes = session.shapes.remember(nodes)
        self._code = digest(*(part.code for part in _torch.graphs_in(module)))
        _extension.load(session.cache)
        precompile_routines(module, session.cache)

    def trace(self, inputs: Sequence[Any]) -> list[bool]:
        """Derives forward and backward. Returns whether it writes to each input."""
        session, module = self.session, self.module
        with session.stage(f"deriving the backward pass of {self.record.name}"):
            self._programs = programs = Programs(session, self.record, is_linear=not takes_zeros(module))
            with fastest_attention(module, session.autotuner):
                self.traced, self.record.gradient_rules = trace(
                    module, inputs, programs, session.cache, session.options.memory_budget
                )
            accept_batched_gradients(programs.inputs)
            if programs.backward_module is not None:
                self._backward = Backward(module, inputs, programs, self.reruns)
            self._hide_writes = hidden_writes.hider(module, programs.inputs)
        self.compiled = self._hide_writes(
            self._backward.around(self.traced) if self._backward else self.traced
        )
        return programs.inputs.mutated

    def get_ready(self, inputs: Sequence[Any], refusal: Callable[[], Reason | None]) -> None:
        """Builds the graph, or takes one step towards that if the call may run eagerly meanwhile."""
        session, record = self.session, self.record
        is_gradual = background.is_allowed(session) and self._is_new_to_the_cache(inputs)
        if is_gradual:
            record.building_in_call = session.record.calls
            if background.holds_back(session, _device_of(inputs) if self._programs.is_lowered else None):
                return
        with COMPILING, old_objects_frozen(), interruptible(), session.starting_up():
            if self.is_ready:  # another thread may have got there first
                return
            if is_gradual and not self._programs.is_lowered:
                return self._programs.precompile()
            with contextlib.suppress(TuningPaused):
                with session.autotuner.limited_to(background.SECONDS_A_CALL if is_gradual else math.inf):
                    record.eager_because = refusal()
                self.is_ready, record.building_in_call = True, None
                background.note_built(session)

    def _is_new_to_the_cache(self, inputs: Sequence[Any]) -> bool:
        """The verdict against eager is stored last, so with it the cache has all the rest."""
        if self._is_new is None:
            is_fit = self.allows_dry_runs(inputs)
            self._is_new = is_fit and not self.session.autotuner.has_chosen(*self._contest(inputs))
        return self._is_new

    def compile_forward(self) -> bool:
        """Returns whether it could."""
        try:
            self._programs.compile_forward()
        except Exception as error:
            self.session.fall_back(self.record.name, summary(error), error)
            self.record.error = summary(error)
            return False
        return True

    def count_call(self) -> None:
        record = self.record
        record.calls += 1
        if record.calls == STATIC_AFTER_CALLS and not record.eager_because and self._programs.sizes_seen == 1:
            self.session.shapes.forget(self._dynamic_shapes)

    def native(self) -> Function | None:
        """Returns the graph as one autograd node in C++, once it is autotuned, if it is small and simple."""
        if self._backward and self._backward.may_become_native and self._programs.are_settled:
            node, self._backward = self._backward.as_native_node(), None
            self._native = node and self._hide_writes(lambda *inputs: node(inputs))
        return self._native

    def allows_dry_runs(self, inputs: Sequence[Any]) -> bool:
        """Extra runs go unnoticed only if the graph has no collectives, no custom ops and no hooks."""
        programs = self._programs
        modules = filter(None, (programs.forward_module, programs.backward_module))
        return (
            programs.inputs.are_plain
            and len(programs.inputs.mutated) == len(inputs)
            and all(isinstance(value, torch.Tensor | int) for value in inputs)
            and any(isinstance(value, torch.Tensor) for value in inputs)
            and not any(map(_torch.has_opaque_ops, modules))
        )

    def is_slower(self, inputs: Sequence[Any]) -> bool:
        """Benchmarks forward and backward against eager, or recalls the verdict from the cache."""
        session, record = self.session, self.record
        key, device, candidates = self._contest(inputs)
        try:
            record.benchmark = session.autotuner.choose(
                record.name, key, device, candidates, partial(self._benchmark, inputs, device)
            )
        except CompileError:  # `strict` must hear of it
            raise
        except Exception as error:  # no memory for two, say; if the input is at fault, the real run will tell
            log.debug("%s was not benchmarked: %s", record.name, summary(error))
            self.next_benchmark = math.inf
            return False
        is_slower = record.benchmark.winner == "eager"
        if self._programs.has_dynamic_shapes:
            later = max(BENCHMARK_GAP * record.calls, SECOND_BENCHMARK)
            self.next_benchmark = record.calls + 1 if is_slower else later
        return is_slower

    def keeps_losing(self, inputs: Sequence[Any]) -> bool:
        """Benchmarks again, since the sizes that a graph gets may be far from its first ones."""
        if self._losses < LOSSES_IN_A_ROW and self._programs.sizes_seen > 1:
            with COMPILING, interruptible():
                self._losses = self._losses + 1 if self.is_slower(inputs) else 0
        return self._losses >= LOSSES_IN_A_ROW

    def _contest(self, inputs: Sequence[Any]) -> tuple[object, torch.device, tuple[str, ...]]:
        """Returns the key, the device and the candidates of the benchmark in this call."""
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        layouts = self._programs.example_layouts, [tensor.requires_grad for tensor in tensors]
        key = self._code, layouts, autocast_state(), torch.is_grad_enabled(), self.record.calls
        return key, _device_of(inputs), ("compiled", "eager")

    def _benchmark(self, inputs: Sequence[Any], device: torch.device) -> Times:
        session = self.session
        mutated, eager_has_run = self._programs.inputs.mutated, self.record.count(Route.FX_GRAPH) > 0
        sides = self.compiled, self.eager
        run = partial(benchmark_against_eager, *sides, inputs, mutated, device, eager_has_run, self.module)
        with (
            session.stage(f"autotuning {self.record.name}, and timing it against eager"),
            session.observed_by(None),
        ):
            return self._programs.cuda_graphs.benchmark(run)


def _device_of(inputs: Sequence[Any]) -> torch.device:
    return max((value for value in inputs if isinstance(value, torch.Tensor)), key=torch.Tensor.numel).device
