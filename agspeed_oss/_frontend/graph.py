"""One graph that Dynamo captured, from tracing to its steady state."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss import _extension, _torch
from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._ops.precompile import precompile_routines
from agspeed_oss._passes.dynamic_floats import pass_floats_as_tensors
from agspeed_oss._runtime.autotune.autotuner import Times, winner
from agspeed_oss._runtime.autotune.benchmark import race
from agspeed_oss._step.capture import training_calls
from agspeed_oss._support.cache import digest
from agspeed_oss._support.errors import CompileError
from agspeed_oss._support.record import GraphRecord
from agspeed_oss._torch.aot.batching import accept_batched_gradients
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.dynamo.eager_graphs import as_in_eager
from agspeed_oss._torch.dynamo.utils import is_restart, old_objects_frozen, recompile_limit, summary
from agspeed_oss._trace.linearity import takes_zeros
from agspeed_oss._trace.tracing import trace

from . import admission, frames, hidden_writes, overlaps
from .autograd.backward import Backward
from .autograd.rerun import RerunPolicy
from .dynamic_shapes import STATIC_AFTER_CALLS
from .programs import Programs
from .session import COMPILING, Session
from .step import Step

log = logging.getLogger(__name__)

MOST_NODES = 50_000  # a Llama of 126 layers has a quarter of that


def capture(session: Session) -> Callable[..., Any]:
    """A `call(function, *args, **kwargs)` with no memory of earlier ones."""
    with interruptible():
        return frames.capture(partial(compile_graph, session), session, MOST_NODES, session.steps)


def compile_graph(session: Session, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """The Dynamo back end."""
    if inputs and not any(isinstance(value, torch.Tensor) for value in inputs) and _only_counts(module):
        return module.forward  # arithmetic on a step counter, say
    location = next(filter(None, map(_torch.source_line, module.graph.nodes)), None)
    record = GraphRecord(f"graph {len(session.record.graphs)}", location, session.recompile_cause)
    record.is_for_evaluation = session.is_for_evaluation
    eager = as_in_eager(module)
    is_a_step = training_calls.is_a_step(module.graph)
    if not is_a_step and (reason := _reason_to_stay_eager(session, module)):
        record.eager_because = reason
        session.record.graphs.append(record)
        return eager
    try:
        if is_a_step:
            graph = Step(session, record, module).call
        else:
            with session.stage(f"deriving the backward pass of {record.name}"):
                traced = Graph(session, record, module, inputs, eager)
            another = partial(_for_another_overlap, session, record.name, module)
            graph = overlaps.guarded(traced.call, inputs, traced.written_inputs, another)
    except Exception as error:
        if is_restart(error):
            raise
        log.debug("%s could not be traced", record.name, exc_info=True)
        graph, record.eager_because = eager, summary(error)
        session.suspect(record.name, record.eager_because)
    session.record.graphs.append(record)
    return graph


def _reason_to_stay_eager(session: Session, module: GraphModule) -> str | None:
    results = {id(node.meta.get("example_value")) for node in module.graph.output_node().all_input_nodes}
    if not results.isdisjoint(map(id, _torch.hooked_examples(module))):
        return "it puts a hook on a result, which must run before any that the caller adds"
    is_free_to_choose = session.options.backend == "auto" and session.options.memory_budget == 1
    if not (is_free_to_choose and (reason := admission.refusal(module))):
        return None
    module.meta["fragment"].is_given_up = not admission.has_weights(module)
    return reason


def _for_another_overlap(session: Session, name: str, module: GraphModule, traces: int) -> Any:
    if traces < recompile_limit():
        return partial(capture(session), module)
    session.fall_back(name, "its inputs keep overlapping in new ways, and it reached the recompile limit")
    return as_in_eager(module)


def _only_counts(module: GraphModule) -> bool:
    return all(not getattr(node.meta.get("example_value"), "shape", ()) for node in _torch.nodes_in(module))


class Graph:
    def __init__(
        self,
        session: Session,
        record: GraphRecord,
        module: GraphModule,
        inputs: list[Any],
        eager: Callable[..., Any],
    ) -> None:
        if (nodes := sum(1 for _ in _torch.nodes_in(module))) > MOST_NODES:
            raise CompileError(f"it has {nodes} operations, and the limit is {MOST_NODES}")
        pass_floats_as_tensors(module)
        self._session = session
        self._record = record
        self._eager = eager
        self._varying = session.sizes.remember(nodes)
        self._code = digest(*(part.code for part in _torch.graphs_in(module)))

        _extension.load(session.cache)
        precompile_routines(module, session.cache)
        self._programs = Programs(session, record, is_linear=not takes_zeros(module))
        self._traced, record.gradient_rules = trace(
            module, inputs, self._programs, session.cache, session.options.memory_budget
        )
        accept_batched_gradients(self._programs.inputs)
        self._reruns, compiled = RerunPolicy(record), self._traced
        if self._programs.backward_module is not None:
            compiled = Backward(module, inputs, self._programs, self._reruns).around(compiled)
        self._compiled = hidden_writes.kept_hidden(compiled, module, self._programs.inputs)
        self.written_inputs = self._programs.inputs.mutated
        self._run: Callable[..., Any] | None = None

    def call(self, *inputs: Any) -> Any:
        if self._run is None:
            if _torch.fake_mode_is_active():  # DDP's graph splitter asks for example outputs
                return self._traced(*inputs)
            with COMPILING, old_objects_frozen(), interruptible():
                self._run = self._run or self._prepare(inputs)
                return self.call(*inputs)
        self._record.calls += 1
        if (
            self._record.calls == STATIC_AFTER_CALLS
            and self._run is not self._eager
            and self._programs.sizes_seen == 1
        ):
            self._session.sizes.forget(self._varying)
        self._session.compiled_calls += self._run is not self._eager
        is_eager = not self._session.observer and self._reruns.leaves_call_to_eager()
        return self._eager(*inputs) if is_eager else self._run(*inputs)

    def _prepare(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        # The clock decides when evaluation is compiled, and that differs from rank to rank.
        if self._session.is_for_evaluation and not self._can_rehearse(inputs):
            self._record.eager_because = "it is evaluation, and calls custom ops or collectives"
            return self._eager
        try:
            self._programs.compile_forward()
        except Exception as error:
            self._session.fall_back(self._record.name, summary(error), error)
            self._record.eager_because = summary(error)
            return self._eager
        options = self._session.options
        if (
            options.backend == "auto"
            and options.memory_budget == 1  # eager would not keep to it
            and self._can_rehearse(inputs)
            and self._race(inputs) == "eager"
        ):
            self._record.eager_because = "eager is faster"
            return self._eager
        return self._compiled

    def _can_rehearse(self, inputs: Sequence[Any]) -> bool:
        """Whether extra runs would go unnoticed: no collectives, no custom ops, no hooks inside the graph."""
        programs = self._programs
        modules = [
            module for module in (programs.forward_module, programs.backward_module) if module is not None
        ]
        return (
            programs.inputs.are_plain
            and len(programs.inputs.mutated) == len(inputs)
            and all(isinstance(value, torch.Tensor | int) for value in inputs)
            and any(isinstance(value, torch.Tensor) for value in inputs)
            and not any(map(_torch.has_opaque_ops, modules))
        )

    def _times(self, inputs: Sequence[Any], device: torch.device) -> Times:
        """Replays take memory, so they join the race only if eager would win it otherwise."""
        cuda_graphs = self._programs.cuda_graphs
        run = partial(race, self._compiled, self._eager, inputs, self._programs.inputs.mutated, device)
        with cuda_graphs.paused():
            times = run()
        if cuda_graphs.are_possible and winner(times) == "eager":
            try:
                times = run(cuda_graphs.calls_until_captured)
            finally:
                cuda_graphs.release()  # they were made on the race's inputs
        return times

    def _race(self, inputs: Sequence[Any]) -> str:
        tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
        device = max(tensors, key=torch.Tensor.numel).device
        layouts = self._programs.example_layouts, [tensor.requires_grad for tensor in tensors]

        def measure() -> dict[str, float | None]:
            with (
                self._session.stage(f"tuning {self._record.name}, and racing it against eager"),
                self._session.observed_by(None),
            ):
                return self._times(inputs, device)

        key = (self._code, layouts, autocast_state(), torch.is_grad_enabled())
        try:
            self._record.race = self._session.autotuner.choose(
                self._record.name, key, device, ("compiled", "eager"), measure
            )
        except CompileError:  # `strict` must hear of it
            raise
        except Exception as error:  # no memory for two, say; if the input is at fault, the real run will tell
            log.debug("%s was not raced: %s", self._record.name, summary(error))
            return "compiled"
        return self._record.race.winner
