"""Decides how each call runs, and why.

A call of the model passes `dispatch_call`. Each graph that Dynamo finds in it then passes `dispatch_graph`,
or `dispatch_step` if it holds a whole training step. Each returns a route, a reason and the function to call.
The first rule that applies wins. A graph or a step that fails to compile says so in its record, and
`frames.py` decides which frames become graphs at all.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from agspeed_oss import _torch
from agspeed_oss._compiler.target import make_room_for_eager
from agspeed_oss._step.arguments import Arguments
from agspeed_oss._support.routes import Reason, Route

from . import admission, step_timer
from .call import Call
from .graph import Graph
from .history import CallHistory
from .session import this_thread
from .step import WholeStep

Dispatch = tuple[Route, Reason, Callable[..., Any]]


def dispatch_call(history: CallHistory, call: Call) -> Dispatch:
    """The function takes the call's own arguments."""
    session, eager = history.session, call.function
    if session.is_over:  # a framework's wrapper may still call us
        return Route.EAGER, Reason.RESTORED, eager
    if this_thread.is_paused:
        return Route.EAGER, Reason.INSIDE_EAGER, eager
    if session.is_setting_up and not _torch.saved_tensor_hooks_are_active():  # one method calls another
        return Route.EAGER, Reason.SETS_UP, eager
    if not history.eager_checkpoints.are_over and history.eager_checkpoints.hold_back_this_call():
        return Route.EAGER, Reason.EAGER_CHECKPOINT, eager
    if history.unprofitable and call.signature() in history.unprofitable:
        return Route.EAGER, Reason.NO_GRAPH_PAYS, eager
    if _torch.another_tracer_is_active():
        return Route.EAGER, Reason.OTHER_TRACER, eager
    if direct := history.find_direct(call):
        return Route.DIRECT, Reason.USUAL, direct
    if call.has_tensors_without_data():
        return Route.EAGER, Reason.OTHER_TRACER, eager
    if not torch.is_grad_enabled():
        is_optional = session.options.backend == "auto" and not call.is_training()
        if call.names_a_cache() or (is_optional and call.may_hold_a_cache()):
            return Route.EAGER, Reason.DECODING, eager
        if is_optional and not history.evaluation.has_paid(call):
            return Route.EAGER, Reason.EVALUATION, eager
        if is_optional:
            return (
                Route.DYNAMO,
                Reason.EVALUATION_PAYS,
                history.under_dynamo(history.evaluation.session, call),
            )
    if session.options.may_prefer_eager and not session.observer and history.is_a_rare_short_batch(call):
        make_room_for_eager()
        return Route.EAGER, Reason.SHORT_BATCH, eager
    if not history.first_calls.are_over and history.first_calls.hold_back(call):
        return Route.EAGER, Reason.BUILDING, eager
    return Route.DYNAMO, Reason.USUAL, history.under_dynamo(session, call)


def dispatch_graph(graph: Graph, inputs: Sequence[Any]) -> Dispatch:
    """The function takes the graph's inputs. The first real calls compile the graph, and benchmark it."""
    session, record = graph.session, graph.record
    if not graph.is_ready:
        if _torch.fake_mode_is_active():  # DDP's graph splitter asks for example outputs
            return Route.COMPILED, Reason.OTHER_TRACER, graph.traced
        graph.get_ready(inputs, partial(_refusal_once_built, graph, inputs))
        if not graph.is_ready:
            make_room_for_eager()
            return Route.FX_GRAPH, Reason.BUILDING, graph.eager
    graph.count_call()
    if record.eager_because:
        return Route.FX_GRAPH, record.eager_because, graph.eager
    is_doubtful = graph.reruns.are_usual or record.calls >= graph.next_benchmark
    if is_doubtful and not (session.observer or _torch.route_must_stay()):
        if graph.reruns.are_usual:
            return Route.FX_GRAPH, Reason.RERUNS_ARE_USUAL, graph.eager
        if graph.keeps_losing(inputs):
            return Route.FX_GRAPH, Reason.KEEPS_LOSING, graph.eager
    if not (native := graph.native()):
        return Route.COMPILED, Reason.USUAL, graph.compiled
    if watcher := session.watcher():
        return Route.COMPILED, watcher, graph.compiled
    if step_timer.timer_for(session.record):  # it cannot see the native node's backward
        return Route.COMPILED, Reason.TIMED, graph.compiled
    return Route.NATIVE, Reason.USUAL, native


def refusal_before_tracing(graph: Graph) -> Reason | None:
    """Says why a graph that was just captured will never be compiled, if so."""
    if admission.hooks_a_result(graph.module):
        return Reason.HOOKS_A_RESULT
    if graph.session.options.may_prefer_eager and not _torch.saved_tensor_hooks_are_active():
        return admission.refusal(graph.module)
    return None


def _refusal_once_built(graph: Graph, inputs: Sequence[Any]) -> Reason | None:
    # The clock decides when evaluation is compiled, and that differs from rank to rank.
    if graph.session.is_for_evaluation and not graph.allows_dry_runs(inputs):
        return Reason.EVALUATION_COMMUNICATES
    if not graph.compile_forward():
        return Reason.FAILED
    if graph.session.options.may_prefer_eager and graph.allows_dry_runs(inputs) and graph.is_slower(inputs):
        return Reason.EAGER_IS_FASTER
    return None


def dispatch_step(step: WholeStep, inputs: Sequence[Any], tried_natively: bool = False) -> Dispatch:
    """The function takes no arguments. It returns None if it has changed nothing, and then eager must run.

    The native route checks its guards as it runs. Where they fail, the caller asks again.
    """
    if step.is_taken_apart:
        return Route.EAGER, Reason.TAKEN_APART, _nothing
    watcher = step.session.watcher()
    if watcher and watcher not in (Reason.PROFILER, Reason.VERIFY):  # it wants to see autograd, or each op
        return Route.EAGER, watcher, _nothing
    if step.schedule_ends and step.schedule_ends():
        return Route.EAGER, Reason.WOULD_RAISE, _nothing
    try:
        arguments = Arguments(step.graph, inputs)
    except ArithmeticError:  # in the step's arithmetic on Python's numbers
        return Route.EAGER, Reason.WOULD_RAISE, _nothing
    if not (watcher or tried_natively) and (native := step.native_for(arguments)):
        return Route.NATIVE, Reason.USUAL, native
    if compiled := step.compiled_for(arguments):
        return Route.COMPILED, watcher or Reason.USUAL, compiled
    make_room_for_eager()
    if step.is_building:
        return Route.EAGER, Reason.BUILDING, _nothing
    return Route.EAGER, Reason.TAKEN_APART if step.is_taken_apart else Reason.FIRST_OF_ITS_KIND, _nothing


def _nothing() -> None:
    return None
