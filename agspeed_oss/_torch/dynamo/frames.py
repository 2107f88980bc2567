"""Running a call under Dynamo: which of its frames are traced, and what is reported of the others."""

from __future__ import annotations

import builtins
import contextlib
import functools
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
from torch.fx import Graph, GraphModule

from agspeed_oss._support.errors import CompileError
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.patches import Patch

from . import (
    argument_checks,
    bookkeeping,
    dynamic_floats,
    dynamic_shapes,
    eager_layers,
    fake_impls,
    global_scopes,
    memoization,
    missing_guards,
    needless_breaks,
    passed_along,
    python_rng,
    recurrent_layers,
    tensor_hooks,
)
from .node_watch import NodeWatch
from .utils import exit_quietly, old_objects_frozen, recompile_limit, summary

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
_NO_ADVICE = Patch(
    "advice on scalars",
    loss="torch logs advice on `item()` that is meant for torch.compile",
    wraps={
        "torch._dynamo.variables.tensor:TensorVariable._warn_capture_scalar_outputs": lambda _: staticmethod(
            lambda: None
        )
    },
)
_VITAL = (
    _FRAME_HOOK,
    _GUARDS,
    missing_guards.MODULE_CALLS,
    global_scopes.OWN_GLOBALS,
    python_rng.LEFT_TO_PYTHON,
)
_WHILE_TRACING = (
    tensor_hooks.REGISTERED_IN_PYTHON,
    *_VITAL,
    missing_guards.ENVIRONMENT,
    python_rng.SEEDED_IN_PYTHON,
    _RECOMPILE_LIMIT,
    _UNMARKED,
    _NO_ADVICE,
    needless_breaks.LOGGING,
    needless_breaks.UNOBSERVED_LEAVES,
    passed_along.UNGUARDED,
    bookkeeping.NEVER_INLINED,
    bookkeeping.OPTIMIZERS_UNCHANGED,
    argument_checks.KEPT_AS_CHECKS,
    dynamic_floats.SHARED_BY_CHECKPOINTS,
    dynamic_floats.FIXED_PER_TRACE,
    fake_impls.ASKED_FIRST,
    recurrent_layers.CAPTURED,
    memoization.ARITHMETIC,
)
_TRIES_PER_FRAME = 3  # one failure may only mean that one batch was malformed
_FRUITLESS_TRACES = 2  # of one frame, after which it counts as bookkeeping
_TRACES_FOR_FLOATS = 4  # of one frame, after which a graph break is better than a graph for each value
_CANNOT_RESUME = (
    "Dynamo cannot resume after a graph break in a loop, an nn.Sequential or some `with` blocks; "
    "report(model) shows the break"
)

Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

_caller_numbers = itertools.count()


@dataclass
class Fragment:
    """In the `meta` of a graph that is only a part of its call."""

    earlier_graphs: int  # of its frame
    is_a_layer: bool  # of torch.nn, by itself
    is_given_up: bool = False  # the back end's answer: more graphs like this one are not worth tracing


class Listener(Protocol):
    may_trace: bool  # if not, a call that no graph fits runs eagerly

    @property
    def sizes(self) -> dynamic_shapes.ShapeHints: ...
    def tracing(self) -> contextlib.AbstractContextManager[None]: ...
    def suspect(self, what: str, reason: str) -> None: ...
    def note_graph_break(self, reason: str, place: str | None) -> None: ...
    def note_recompile(self, cause: str) -> None: ...
    def note_eager_layer(self, name: str) -> None: ...


class StepCapture(Protocol):
    def convert(self, trace: Callable[[], Any]) -> Any: ...
    def review(self, module: GraphModule) -> None: ...
    def is_a_step(self, graph: Graph) -> bool: ...


def capture(backend: Backend, listener: Listener, most_nodes: int, steps: StepCapture) -> Callable[..., Any]:
    """A `call(function, *args, **kwargs)` that runs the function under Dynamo.

    A frame that cannot be compiled runs eagerly, and is reported by name.
    """
    caller = _new_caller()
    try:
        for patch in _VITAL:
            patch.require()
    except CompileError as error:
        listener.suspect("the whole model", str(error))
        return caller

    exit_quietly()
    frames = _Frames(caller.__code__, backend, listener, most_nodes, steps)
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    with argument_checks.left_on():
        context: Any = torch._dynamo.optimize(
            frames.compile_graph,
            guard_fail_fn=lambda failure: listener.note_recompile(_plain_cause(failure.reason)),
            **({"isolate_recompiles": True} if can_isolate else {}),
        )
    if not hasattr(context, "callback"):  # TORCHDYNAMO_DISABLE is set
        return caller
    stock = context.callback

    @functools.wraps(stock)
    def callback(frame: Any, *args: Any) -> Any:
        return frames.admit(frame, lambda: stock(frame, *args))

    context.callback = callback
    return context(caller)


class _Frames:
    """Decides which frames Dynamo traces, by how earlier ones fared. A `trace` is its work on one frame."""

    def __init__(
        self, root: CodeType, backend: Backend, listener: Listener, most_nodes: int, steps: StepCapture
    ) -> None:
        self._root, self._backend, self._listener = root, backend, listener
        self._most_nodes, self._steps = most_nodes, steps
        self._current = threading.local()
        self._traces, self._failures = Counter[CodeType](), Counter[CodeType]()
        self._fruitful = {root}
        self._barren: set[CodeType] = set()  # fruitless, and so is all that they call
        self._breaks: list[FrameSummary] = []
        self._eager_layers = WeakSet[torch.nn.Module]()

    def admit(self, frame: Any, trace: Callable[[], Any]) -> Any:
        code = frame.f_code
        is_fruitless = self._traces[code] >= _FRUITLESS_TRACES and code not in self._fruitful
        is_barren = is_fruitless and code in self._barren
        if not self._listener.may_trace or is_barren or bookkeeping.is_bookkeeper(frame):
            return _give_up("SKIP", for_good=False)
        if is_fruitless or bookkeeping.is_framework(frame):
            return _give_up("SKIP", for_good=False, callees="DEFAULT")
        if (layer := eager_layers.layer_run_by(frame)) is not None:
            return self._convert_layer(layer, frame, trace)
        if torch._dynamo.trace_rules.check(code):  # torch's own, which Dynamo will decline at once
            return trace()
        with interruptible():
            return self._convert(frame, trace)

    def compile_graph(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._steps.review(module)
        code, has_callables = self._current.code, self._current.has_callables
        ends_the_frame, does_work = (
            _ends_the_frame(module),
            _does_work(module) or self._steps.is_a_step(module.graph),
        )
        fragment = Fragment(self._traces[code], self._current.is_a_layer)
        module.meta["is_the_whole_call"] = code is self._root and ends_the_frame
        if not module.meta["is_the_whole_call"]:
            module.meta["fragment"] = fragment
        graph = self._backend(module, inputs)
        # What follows a break, or what the frame is given to call, may be worth more than this graph.
        if fragment.is_given_up and ends_the_frame and not has_callables:
            self._barren.add(code)
        if fragment.is_given_up and (ends_the_frame or not has_callables):
            self._fruitful.discard(code)
        elif does_work:
            self._fruitful.add(code)
        return graph

    def _convert_layer(self, layer: torch.nn.Module, frame: Any, trace: Callable[[], Any]) -> Any:
        is_container = isinstance(layer, torch.nn.Sequential)  # its layers will answer for themselves
        if layer not in self._eager_layers:
            if is_at_a_break := not is_container and eager_layers.broke_the_graph(layer, frame, self._breaks):
                converted = trace()
            else:
                with interruptible(), eager_layers.COMPILED_ALONE.applied(frame.f_code):
                    converted = self._convert(frame, trace)
            if converted.guarded_code is not None:
                return converted
            self._eager_layers.add(layer)
            if is_at_a_break:
                self._listener.note_eager_layer(type(layer).__name__)
            elif not is_container and eager_layers.COMPILED_ALONE.obstacle:
                self._listener.suspect(type(layer).__name__, _CANNOT_RESUME)
        # Not for good, since other layers and other models must see it.
        return _give_up("SKIP", for_good=False, callees="DEFAULT")

    def _convert(self, frame: Any, trace: Callable[[], Any]) -> Any:
        code, listener = frame.f_code, self._listener
        self._current.code, self._current.has_callables = code, any(map(callable, frame.f_locals.values()))
        self._current.is_a_layer = eager_layers.layer_run_by(frame) is not None
        floats_keep_changing = max(self._traces.values(), default=0) >= _TRACES_FOR_FLOATS
        watch = NodeWatch(self._most_nodes, breaks_at_floats=floats_keep_changing)
        limit_hit: Any = () if _RECOMPILE_LIMIT.obstacle else torch._dynamo.exc.FailOnRecompileLimitHit
        known_breaks = len(torch._dynamo.utils.graph_break_reasons)
        try:
            with listener.tracing(), _patched(listener), watch.watching(), old_objects_frozen():
                converted = self._steps.convert(trace)
            self._traces[code] += converted.guarded_code is not None
            return converted
        except limit_hit:
            limit = recompile_limit()
            reason = f"it reached the recompile limit ({limit}); report(model) shows what keeps changing"
            listener.suspect(code.co_name, reason)
            return _give_up("RUN_ONLY", for_good=True)
        except Exception as error:
            listener.suspect(code.co_name, watch.refusal or f"Dynamo could not trace it: {summary(error)}")
            self._failures[code] += 1
            return _give_up("SKIP", for_good=bool(watch.refusal) or self._failures[code] >= _TRIES_PER_FRAME)
        finally:
            for found in torch._dynamo.utils.graph_break_reasons[known_breaks:]:
                self._breaks.extend(found.user_stack)
                place = found.user_stack[-1] if found.user_stack else None
                listener.note_graph_break(
                    found.reason.strip().splitlines()[0], place and f"{place.filename}:{place.lineno}"
                )


@contextlib.contextmanager
def _patched(listener: Listener) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in _WHILE_TRACING:
            stack.enter_context(patch.applied())
        stack.enter_context(dynamic_shapes.HINTED.applied(listener.sizes))
        yield


def _give_up(action: str, *, for_good: bool, callees: str | None = None) -> Any:
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy

    strategy = FrameExecStrategy(getattr(FrameAction, action), getattr(FrameAction, callees or action))
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=for_good)


def _new_caller() -> Callable[..., Any]:
    """Dynamo keeps graphs, recompile counts and seen sizes by code object, and skips torch.nn's.

    It stores what a graph refers to in the frame's globals, so each caller has its own of those too.
    """

    def entry(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"forward_{next(_caller_numbers)}")
    return FunctionType(code, {"__name__": __name__, "__builtins__": vars(builtins)})


def _does_work(module: GraphModule) -> bool:
    """In a training step, the graphs that matter are those that gradients flow through."""
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    is_differentiable = any(getattr(result, "requires_grad", False) for result in results)
    return is_differentiable or not torch.is_grad_enabled()


def _ends_the_frame(module: GraphModule) -> bool:
    return not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]


def _plain_cause(failed_guard: str) -> str:
    """Without Dynamo's numbering, and without our own entry at the root of every name."""
    first = next(iter(failed_guard.strip().splitlines()), "")
    first = re.sub(r"^[\d/]+: ", "", first).replace("function.__self__", "self")
    return re.sub(r"\s+", " ", first)
