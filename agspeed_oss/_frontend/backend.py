"""Takes each graph that Dynamo captures, and returns a function that sends its calls to the dispatcher."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from agspeed_oss import _torch
from agspeed_oss._compiler.target import make_room_for_eager
from agspeed_oss._step.capture import training_calls
from agspeed_oss._support import collector
from agspeed_oss._support.record import GraphRecord
from agspeed_oss._support.routes import Reason, Route
from agspeed_oss._support.stack import on_a_large_stack
from agspeed_oss._torch.aot.postponement import Postponed
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.dynamo.eager_graphs import as_in_eager
from agspeed_oss._torch.dynamo.utils import is_restart, old_objects_frozen, recompile_limit, summary

from . import background, frames, overlaps, step_timer
from .dispatch import dispatch_graph, dispatch_step, refusal_before_tracing
from .graph import MOST_NODES, Graph
from .session import COMPILING, Session
from .step import WholeStep
from .stored_captures import StoredCaptures

log = logging.getLogger(__name__)

Function = Callable[..., Any]


def capture(session: Session) -> Function:
    """Returns a `run(function, *args, **kwargs)` under Dynamo, which has no graphs yet."""
    with interruptible(), collector.paused():  # the first call imports much of torch
        backend = partial(compile_graph, session)
        return frames.capture(backend, session, MOST_NODES, session.steps, StoredCaptures(session))


def compile_graph(session: Session, module: GraphModule, inputs: list[Any]) -> Function:
    if inputs and not any(isinstance(value, torch.Tensor) for value in inputs) and _only_counts(module):
        return module.forward  # arithmetic on a step counter, say
    location = next(filter(None, map(_torch.source_line, module.graph.nodes)), None)
    name = f"graph {len(session.record.graphs)}"
    record = GraphRecord(name, location, session.recompile_cause, session.is_for_evaluation)
    record.breaks_at = _break_after(module)
    graph = Graph(session, record, module)
    run = _graph_runner(graph)
    try:
        if training_calls.is_a_step(module.graph):
            run = _step_runner(WholeStep(session, record, module))
        elif reason := refusal_before_tracing(graph):
            graph.leave_to_eager(reason)
        else:
            graph.prepare()
            postponed = background.puts_off_tracing(session) and Postponed.of(module, inputs)
            run = _traced_later(graph, postponed) if postponed else _traced(graph, inputs)
    except Exception as error:
        if is_restart(error):
            raise
        _give_up(graph, error)
    session.record.graphs.append(record)
    return run


def _traced(graph: Graph, inputs: Sequence[Any]) -> Function:
    another = partial(_for_another_overlap, graph.session, graph.record.name, graph.module)
    return overlaps.guarded(_graph_runner(graph), inputs, graph.trace(inputs), another)


def _traced_later(graph: Graph, postponed: Postponed) -> Function:
    session, record = graph.session, graph.record
    run: Function | None = None

    @on_a_large_stack
    def trace(inputs: Sequence[Any]) -> Function:
        try:
            with postponed.resumed(inputs):
                return _traced(graph, [*inputs])
        except Exception as error:
            _give_up(graph, error)
            return _graph_runner(graph)

    def run_graph(*inputs: Any) -> Any:
        nonlocal run
        if run is None:
            if background.holds_back(session):
                record.building_in_call = session.record.calls
                session.note(record, Route.FX_GRAPH, Reason.BUILDING)
                make_room_for_eager()
                return graph.eager(*inputs)
            with COMPILING, old_objects_frozen(), interruptible(), session.starting_up():
                run = run or trace(inputs)  # another thread may have got there first
            record.building_in_call = None
        return run(*inputs)

    return run_graph


def _give_up(graph: Graph, error: Exception) -> None:
    log.debug("%s could not be traced", graph.record.name, exc_info=True)
    graph.leave_to_eager(Reason.FAILED)
    graph.record.error = summary(error)
    graph.session.suspect(graph.record.name, graph.record.error)


def _graph_runner(graph: Graph) -> Function:
    def run_graph(*inputs: Any) -> Any:
        route, reason, run = dispatch_graph(graph, inputs)
        graph.session.note(graph.record, route, reason)
        return run(*inputs)

    return run_graph


def _step_runner(step: WholeStep) -> Function:
    def run_step(*inputs: Any) -> Any:
        """`NotImplemented` says that nothing has changed, and has the user's own code take the call."""
        step.record.calls += 1
        route, reason, run = dispatch_step(step, inputs)
        timer = step_timer.timer_for(step.session.record)
        results = timer.time(step.record, "step", run) if timer and route is not Route.EAGER else run()
        if results is None and route is Route.NATIVE:
            route, reason, run = dispatch_step(step, inputs, tried_natively=True)
            results = run()
        if results is None and route is Route.COMPILED:
            route, reason = Route.EAGER, Reason.WOULD_RAISE
        step.session.note(step.record, route, reason)
        step.record.building_in_call = step.session.record.calls if reason is Reason.BUILDING else None
        return NotImplemented if results is None else results

    return run_step


def _for_another_overlap(session: Session, name: str, module: GraphModule, traces: int) -> Function:
    if traces < recompile_limit():
        return partial(capture(session), module)
    session.fall_back(name, "its inputs keep overlapping in new ways, and it reached the recompile limit")
    return as_in_eager(module)


def _break_after(module: GraphModule) -> tuple[str, str] | None:
    end = getattr(module, "compile_subgraph_reason", None)
    if not (end and end.graph_break and end.user_stack):
        return None
    return end.reason.strip().splitlines()[0], f"{end.user_stack[-1].filename}:{end.user_stack[-1].lineno}"


def _only_counts(module: GraphModule) -> bool:
    return all(not getattr(node.meta.get("example_value"), "shape", ()) for node in _torch.nodes_in(module))
