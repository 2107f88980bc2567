"""Decides which frames of a call Dynamo traces, and reports those that run eagerly."""

from __future__ import annotations

import contextlib
import re
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from traceback import FrameSummary
from types import CodeType
from typing import Any, Protocol
from weakref import WeakSet

import torch
from torch.fx import Graph, GraphModule

from agspeed_oss._support.errors import CompileError
from agspeed_oss._support.stack import on_a_large_stack
from agspeed_oss._torch.compat import engine
from agspeed_oss._torch.compat.signals import interruptible
from agspeed_oss._torch.dynamo import eager_layers, frames
from agspeed_oss._torch.dynamo.dynamic_shapes import ShapeHints
from agspeed_oss._torch.dynamo.frames import Backend, give_up
from agspeed_oss._torch.dynamo.node_watch import NodeWatch
from agspeed_oss._torch.dynamo.stored.captures import STORED, Conversion, Shelf
from agspeed_oss._torch.dynamo.utils import old_objects_frozen, recompile_limit, summary

from .custom_functions import CustomFunctions
from .session import COMPILING

# The values in these packages change in every step, so Dynamo stays out of them and of all that they call.
_METRICS = ("torchmetrics", "tqdm", "wandb", "tensorboard")
_BOOKKEEPERS = (*_METRICS, "logging", "torch.optim", "torch.utils.tensorboard")
# These may call back into the model, as we do when a function calls `backward`.
_FRAMEWORKS = ("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning", "agspeed_oss")

_TRIES_PER_FRAME = 3  # one failure may only mean that one batch was malformed
_FRUITLESS_TRACES = 2  # of one frame, after which it counts as bookkeeping
_TRACES_FOR_FLOATS = 4  # of one frame, after which a graph break is better than a graph for each value
_CANNOT_RESUME = (
    "Dynamo cannot resume after a graph break in a loop, an nn.Sequential or some `with` blocks; "
    "report(model) shows the break"
)


@dataclass
class Fragment:
    """Describes, in its `meta`, a graph that is only a part of its call."""

    earlier_graphs: int  # of its frame
    is_a_layer: bool  # of torch.nn, by itself
    is_given_up: bool = False  # the back end's answer: more graphs like this one are not worth tracing


class _SetsUp(Exception):
    pass


class Listener(Protocol):
    may_trace: bool  # if not, a call that no graph fits runs eagerly
    custom_functions: CustomFunctions

    @property
    def shapes(self) -> ShapeHints: ...
    def tracing(self) -> contextlib.AbstractContextManager[None]: ...
    def lets_eager_set_up(self) -> bool: ...
    def suspect(self, what: str, reason: str) -> None: ...
    def note_graph_break(self, reason: str, place: str | None) -> None: ...
    def note_recompile(self, cause: str) -> None: ...
    def note_eager_layer(self, name: str) -> None: ...


class StepCapture(Protocol):
    def convert(self, trace: Callable[[], Any]) -> Any: ...
    def review(self, module: GraphModule) -> None: ...
    def is_a_step(self, graph: Graph) -> bool: ...


def capture(
    backend: Backend, listener: Listener, most_nodes: int, steps: StepCapture, shelf: Shelf | None
) -> Callable[..., Any]:
    """Returns a `call(function, *args, **kwargs)` that runs the function under Dynamo."""
    caller = frames.new_caller()
    policy = _Frames(caller.__code__, backend, listener, most_nodes, steps, shelf)
    try:
        return frames.hooked(caller, policy.compile_graph, policy.admit, listener.note_recompile)
    except CompileError as error:
        listener.suspect("the whole model", str(error))
        return caller


class _Frames:
    """Admits frames by how earlier ones fared. A frame is fruitless if none of its graphs did useful work."""

    def __init__(
        self,
        root: CodeType,
        backend: Backend,
        listener: Listener,
        most_nodes: int,
        steps: StepCapture,
        shelf: Shelf | None,
    ) -> None:
        self._root, self._backend, self._listener = root, backend, listener
        self._most_nodes, self._steps, self._shelf = most_nodes, steps, shelf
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
        if not self._listener.may_trace or is_barren or _belongs_to(_BOOKKEEPERS, frame):
            return give_up("SKIP", for_good=False)
        if is_fruitless or _belongs_to(_FRAMEWORKS, frame):
            return give_up("SKIP", for_good=False, callees="DEFAULT")
        if (layer := eager_layers.layer_run_by(frame)) is not None:
            return self._convert_layer(layer, frame, trace)
        if frames.is_skipped_by_dynamo(code):  # torch's own, which Dynamo will decline at once
            return trace()
        for context in filter(engine.is_a_python_function, frame.f_locals.values()):
            if engine.unpacks_only_once(context):  # Dynamo would be the one to do it
                return give_up("SKIP", for_good=False, callees="DEFAULT")
            self._listener.custom_functions.note(context)
        with interruptible():
            return self._convert(frame, trace)

    def compile_graph(self, module: GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        self._steps.review(module)
        code, has_callables = self._current.code, self._current.has_callables
        self._stop_at_a_set_up()
        ends_the_frame = frames.ends_the_frame(module)
        does_work = _does_work(module) or self._steps.is_a_step(module.graph)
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

    def _name_of(self, frame: Any) -> str:
        """Names the user's function, and not our caller or one of Dynamo's resume functions."""
        if frame.f_code is self._root:
            return getattr(frame.f_locals["function"], "__name__", "the call")
        return re.sub(r"torch_dynamo_resume_in_(\w+?)_at_(\d+)$", r"\1 after line \2", frame.f_code.co_name)

    def _stop_at_a_set_up(self) -> None:
        if self._current.watch.sets_up and self._listener.lets_eager_set_up():
            self._current.is_stopped = True
            raise _SetsUp

    def _convert_layer(self, layer: torch.nn.Module, frame: Any, trace: Callable[[], Any]) -> Any:
        is_container = isinstance(layer, torch.nn.Sequential)  # its layers will answer for themselves
        if layer not in self._eager_layers:
            if is_at_a_break := not is_container and eager_layers.broke_the_graph(layer, frame, self._breaks):
                converted = trace()
            else:
                with interruptible(), eager_layers.COMPILED_ALONE.applied(frame.f_code):
                    converted = self._convert(frame, trace)
            if converted.guarded_code is not None or (not is_at_a_break and self._current.is_stopped):
                return converted
            self._eager_layers.add(layer)
            if is_at_a_break:
                self._listener.note_eager_layer(type(layer).__name__)
            elif not is_container and eager_layers.COMPILED_ALONE.obstacle:
                self._listener.suspect(type(layer).__name__, _CANNOT_RESUME)
        # Not for good, since other layers and other models must see it.
        return give_up("SKIP", for_good=False, callees="DEFAULT")

    @on_a_large_stack
    def _convert(self, frame: Any, trace: Callable[[], Any]) -> Any:
        # An exception holds all of the trace that it ends, so garbage is collected after the handler.
        with COMPILING, old_objects_frozen():
            return self._convert_or_give_up(frame, trace)

    def _convert_or_give_up(self, frame: Any, trace: Callable[[], Any]) -> Any:
        code, listener = frame.f_code, self._listener
        self._current.code, self._current.has_callables = code, any(map(callable, frame.f_locals.values()))
        self._current.is_stopped, name = False, self._name_of(frame)
        self._current.is_a_layer = eager_layers.layer_run_by(frame) is not None
        floats_keep_changing = max(self._traces.values(), default=0) >= _TRACES_FOR_FLOATS
        self._current.watch = watch = NodeWatch(self._most_nodes, breaks_at_floats=floats_keep_changing)
        known_breaks = len(frames.graph_breaks())

        def may_store() -> bool:
            """A replay would tell us of neither."""
            return not watch.sets_up and len(frames.graph_breaks()) == known_breaks

        stored: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if self._shelf and code is self._root:
            stored = STORED.applied(Conversion(code, self._shelf, may_store))
        try:
            with listener.tracing(), frames.patched(watch, listener.shapes, _METRICS), stored:
                converted = self._steps.convert(trace)
            self._stop_at_a_set_up()  # a frame without a graph never reaches the back end
            self._traces[code] += converted.guarded_code is not None
            return converted
        except Exception as error:
            if self._current.is_stopped:  # Dynamo wraps what we raise
                return give_up("SKIP", for_good=False)
            if frames.is_the_recompile_limit(error):
                reason = f"it reached the recompile limit ({recompile_limit()})"
                listener.suspect(name, f"{reason}; report(model) shows what keeps changing")
                return give_up("RUN_ONLY", for_good=True)
            listener.suspect(name, watch.refusal or f"Dynamo could not trace it: {summary(error)}")
            self._failures[code] += 1
            return give_up("SKIP", for_good=bool(watch.refusal) or self._failures[code] >= _TRIES_PER_FRAME)
        finally:
            for found in () if self._current.is_stopped else frames.graph_breaks()[known_breaks:]:
                self._breaks.extend(found.user_stack)
                place = found.user_stack[-1] if found.user_stack else None
                listener.note_graph_break(
                    found.reason.strip().splitlines()[0], place and f"{place.filename}:{place.lineno}"
                )


def _does_work(module: GraphModule) -> bool:
    """In a training step, the graphs that matter are those that gradients flow through."""
    results = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    is_differentiable = any(getattr(result, "requires_grad", False) for result in results)
    return is_differentiable or not torch.is_grad_enabled()


def _belongs_to(packages: tuple[str, ...], frame: Any) -> bool:
    module = frame.f_globals.get("__name__")
    is_the_caller = module == frames.__name__
    return not is_the_caller and any(f"{module}.".startswith(f"{package}.") for package in packages)
