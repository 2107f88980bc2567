"""TorchDynamo."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import itertools
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from traceback import FrameSummary
from types import CodeType, FunctionType
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.fx import GraphModule

from agspeed_oss._support.errors import CompileError

from . import (
    argument_checks,
    bookkeeping,
    changing_floats,
    eager_layers,
    needless_breaks,
    passed_along,
    recurrent_layers,
    stand_ins,
)
from .imports import imports_uninterrupted
from .node_watch import NodeWatch
from .patches import Patch
from .training_calls import is_a_step
from .transcription import Transcriber

_FRAME_HOOK = Patch(
    "frame hook",
    loss="every model runs eagerly",
    needs=(
        "torch._dynamo.types:ConvertFrameReturn(frame_exec_strategy, apply_to_code, guarded_code)",
        "torch._dynamo.types:FrameExecStrategy",
        *(f"torch._dynamo.types:FrameAction.{action}" for action in ("DEFAULT", "SKIP", "RUN_ONLY")),
        "torch._dynamo.trace_rules:check",
        "torch._dynamo.utils:graph_break_reasons",
    ),
)
_GUARDS = Patch(
    "guards",
    loss="every model runs eagerly, since Dynamo may miss a new hook or an unfrozen parameter",
    settings={
        "torch._dynamo.config:skip_nnmodule_hook_guards": False,
        "torch._dynamo.config:skip_tensor_guards_with_matching_dict_tags": False,
    },
)
_RECOMPILE_LIMIT = Patch(
    "recompile limit",
    loss="only torch's log says that code has reached the recompile limit, and runs eagerly",
    settings={"torch._dynamo.config:fail_on_recompile_limit_hit": True},
    needs=("torch._dynamo.exc:FailOnRecompileLimitHit",),
)
_UNMARKED = Patch(
    "profiler marks",
    loss="each call takes some microseconds longer",
    settings={"torch._dynamo.config:record_runtime_overhead": False},
)
_TRIES_PER_FRAME = 3  # one failure may only mean that one batch was malformed
_FRUITLESS_TRACES = 2  # of one frame, after which it counts as bookkeeping
_TRACES_FOR_FLOATS = 4  # of one frame, after which a graph break is better than a graph for each value
_CANNOT_RESUME = (
    "Dynamo cannot resume after a graph break in a loop, an nn.Sequential or some `with` blocks; "
    "report(model) shows the break"
)

_caller_numbers = itertools.count()


@dataclass
class Fragment:
    """In the `meta` of a graph that is only a part of its call."""

    earlier_graphs: int  # of its frame
    is_a_layer: bool  # of torch.nn, by itself
    is_given_up: bool = False  # the back end's answer: more graphs like this one are not worth tracing


class Listener(Protocol):
    def tracing(self) -> contextlib.AbstractContextManager[None]: ...
    def suspect(self, what: str, reason: str) -> None: ...
    def note_graph_break(self, reason: str, place: str | None) -> None: ...
    def note_recompile(self, cause: str) -> None: ...
    def note_eager_layer(self, name: str) -> None: ...


def capture(
    backend: Callable[[GraphModule, list[Any]], Callable[..., Any]],
    listener: Listener,
    most_nodes: int,
    steps: Transcriber,
) -> Callable[..., Any]:
    """A `call(function, *args, **kwargs)` that runs the function under Dynamo.

    A frame that cannot be compiled runs eagerly, and is reported by name.
    """
    function = _new_caller()
    try:
        _FRAME_HOOK.require()
        _GUARDS.require()
    except CompileError as error:
        listener.suspect("the whole model", str(error))
        return function

    from torch._dynamo import exc, trace_rules, utils
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    tracing, traces, fruitful = threading.local(), Counter[Any](), {function.__code__}
    barren: set[CodeType] = set()  # fruitless, and so is all that they call
    breaks: list[FrameSummary] = []
    eager_already = WeakSet[torch.nn.Module]()

    def compile_graph(module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        steps.review(module)
        code, ends_the_frame, does_work = tracing.code, _ends_the_frame(module), _does_work(module)
        fragment = Fragment(traces[code], tracing.is_a_layer)
        module.meta["is_the_whole_call"] = code is function.__code__ and ends_the_frame
        if not module.meta["is_the_whole_call"]:
            module.meta["fragment"] = fragment
        graph = backend(module, inputs)
        # What follows a break, or what the frame is given to call, may be worth more than this graph.
        if fragment.is_given_up and ends_the_frame and not tracing.has_callables:
            barren.add(code)
        if fragment.is_given_up and (ends_the_frame or not tracing.has_callables):
            fruitful.discard(code)
        elif does_work:
            fruitful.add(code)
        return graph

    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    with argument_checks.left_on():
        context: Any = torch._dynamo.optimize(
            compile_graph,
            guard_fail_fn=lambda failure: listener.note_recompile(_plain_cause(failure.reason)),
            **({"isolate_recompiles": True} if can_isolate else {}),
        )
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE is set
        return function
    convert_frame, failures = context.callback, Counter[Any]()
    limit_hit: Any = () if _RECOMPILE_LIMIT.obstacle else exc.FailOnRecompileLimitHit

    def give_up(action: Any, *, for_good: bool, callees: Any = None) -> Any:
        return ConvertFrameReturn(
            frame_exec_strategy=FrameExecStrategy(action, action if callees is None else callees),
            apply_to_code=for_good,
        )

    def convert_layer(layer: torch.nn.Module, frame: Any, *args: Any) -> Any:
        is_container = isinstance(layer, torch.nn.Sequential)  # its layers will answer for themselves
        if layer not in eager_already:
            is_at_a_break = not is_container and eager_layers.broke_the_graph(layer, frame, breaks)
            with (
                contextlib.nullcontext()
                if is_at_a_break
                else eager_layers.COMPILED_ALONE.applied(frame.f_code)
            ):
                converted = (convert_frame if is_at_a_break else convert)(frame, *args)
            if converted.guarded_code is not None:
                return converted
            eager_already.add(layer)
            if is_at_a_break:
                listener.note_eager_layer(type(layer).__name__)
            elif not is_container and eager_layers.COMPILED_ALONE.obstacle:
                listener.suspect(type(layer).__name__, _CANNOT_RESUME)
        # Not for good, since other layers and other models must see it.
        return give_up(FrameAction.SKIP, for_good=False, callees=FrameAction.DEFAULT)

    @functools.wraps(convert_frame)
    def convert_or_report(frame: Any, *args: Any) -> Any:
        code = frame.f_code
        is_fruitless = traces[code] >= _FRUITLESS_TRACES and code not in fruitful
        if bookkeeping.is_bookkeeper(frame) or (is_fruitless and code in barren):
            return give_up(FrameAction.SKIP, for_good=False)
        if bookkeeping.is_framework(frame) or is_fruitless:
            return give_up(FrameAction.SKIP, for_good=False, callees=FrameAction.DEFAULT)
        if (layer := eager_layers.layer_run_by(frame)) is not None:
            return convert_layer(layer, frame, *args)
        if trace_rules.check(code):  # torch's own, which Dynamo will decline at once
            return convert_frame(frame, *args)
        return convert(frame, *args)

    def convert(frame: Any, *args: Any) -> Any:
        code, known_breaks = frame.f_code, len(utils.graph_break_reasons)
        tracing.code, tracing.has_callables = code, any(map(callable, frame.f_locals.values()))
        tracing.is_a_layer = eager_layers.layer_run_by(frame) is not None
        watch = NodeWatch(most_nodes, breaks_at_floats=max(traces.values(), default=0) >= _TRACES_FOR_FLOATS)
        try:
            with (
                listener.tracing(),
                imports_uninterrupted(),
                _GUARDS.applied(),
                _RECOMPILE_LIMIT.applied(),
                _UNMARKED.applied(),
                needless_breaks.LOGGING.applied(),
                needless_breaks.UNOBSERVED_LEAVES.applied(),
                passed_along.UNGUARDED.applied(),
                bookkeeping.NEVER_INLINED.applied(),
                bookkeeping.OPTIMIZERS_UNCHANGED.applied(),
                argument_checks.KEPT_AS_CHECKS.applied(),
                changing_floats.SHARED_BY_CHECKPOINTS.applied(),
                changing_floats.FIXED_PER_TRACE.applied(),
                stand_ins.ASKED_FIRST.applied(),
                recurrent_layers.CAPTURED.applied(),
                watch.watching(),
                old_objects_frozen(),
            ):
                converted = steps.convert(lambda: convert_frame(frame, *args))
            traces[code] += converted.guarded_code is not None
            return converted
        except limit_hit:
            limit = recompile_limit()
            reason = f"it reached the recompile limit ({limit}); report(model) shows what keeps changing"
            listener.suspect(code.co_name, reason)
            return give_up(FrameAction.RUN_ONLY, for_good=True)
        except Exception as error:
            listener.suspect(code.co_name, watch.refusal or f"Dynamo could not trace it: {summary(error)}")
            failures[code] += 1
            return give_up(
                FrameAction.SKIP, for_good=bool(watch.refusal) or failures[code] >= _TRIES_PER_FRAME
            )
        finally:
            for found in utils.graph_break_reasons[known_breaks:]:
                breaks.extend(found.user_stack)
                place = found.user_stack[-1] if found.user_stack else None
                listener.note_graph_break(
                    found.reason.strip().splitlines()[0], place and f"{place.filename}:{place.lineno}"
                )

    context.callback = convert_or_report
    return context(function)


def _new_caller() -> Callable[..., Any]:
    """Dynamo keeps graphs, recompile counts and seen sizes by code object, and skips torch.nn's."""

    def entry(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"forward_{next(_caller_numbers)}")
    return FunctionType(code, entry.__globals__)


def recompile_limit() -> int:
    return torch._dynamo.config.recompile_limit


def _does_work(module: GraphModule) -> bool:
    """In a training step, the graphs that matter are those that gradients flow through."""
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    is_differentiable = any(getattr(result, "requires_grad", False) for result in results)
    return is_differentiable or not torch.is_grad_enabled() or is_a_step(module.graph)


def _ends_the_frame(module: GraphModule) -> bool:
    """And nothing comes before it: Dynamo draws Python's random numbers ahead of the graph."""
    output = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    return not (module.compile_subgraph_reason.graph_break or output.random_calls)  # type: ignore[union-attr]


def _plain_cause(failed_guard: str) -> str:
    """Without Dynamo's numbering, and without our own entry at the root of every name."""
    first = next(iter(failed_guard.strip().splitlines()), "")
    first = re.sub(r"^[\d/]+: ", "", first).replace("function.__self__", "self")
    return re.sub(r"\s+", " ", first)


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Where Dynamo meets a call of the result, it makes that call at once, and leaves it out of the graph."""

    def run() -> None:
        function()

    vars(run)["_dynamo_marked_constant"] = True  # `assume_constant_result`, without importing Dynamo
    return run


def is_compiled_by_torch(model: object) -> bool:
    return hasattr(model, "_torchdynamo_orig_callable") or "_orig_mod" in getattr(model, "_modules", ())


@contextlib.contextmanager
def old_objects_frozen() -> Iterator[None]:
    """Tracing makes enough objects to set off full collections, which would walk all of torch's each time."""
    if gc.get_freeze_count():  # by an enclosing block or by the user, who would not want it undone
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.collect()  # of new objects only. Tracing leaves cycles that hold the model.
        gc.unfreeze()


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


def is_restart(error: BaseException) -> bool:
    """Whether the exception is Dynamo's way of tracing a frame again, and so must get through."""
    return isinstance(error, torch._dynamo.exc.RestartAnalysis)


def frame_being_compiled() -> int | None:
    """A number that all recompilations of one frame share."""
    compile_id = torch._guards.CompileContext.current_compile_id()
    return compile_id.frame_id if compile_id else None
