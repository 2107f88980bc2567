"""Records what Dynamo makes of a call that is one whole graph, and replays that in place of tracing.

A replay takes the place of Dynamo's interpreter alone. Dynamo counts the recompilation, calls the back end,
builds the guards and installs the code, as it does after tracing.
"""

from __future__ import annotations

import builtins
import contextlib
import logging
import marshal
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, ModuleType
from typing import Any, Protocol

import torch
from torch.fx import GraphModule

from agspeed_oss._support import ranks
from agspeed_oss._torch.aot.tracing import tracing_settings
from agspeed_oss._torch.compat.pickling import Name, NotStorable, find
from agspeed_oss._torch.compat.state import started_accelerator
from agspeed_oss._torch.dynamo import eager_frames, needless_breaks, needless_work
from agspeed_oss._torch.dynamo.utils import summary
from agspeed_oss._torch.patches import Patch

from . import pickling
from .fingerprints import Fingerprint
from .graphs import WRAPPERS, CapturedGraph, Input
from .guards import Sources, StoredGuards, Values

log = logging.getLogger(__name__)

Method = Callable[..., Any]

_OF_ANY_SCOPE = ("__name__", "__builtins__")


class Shelf(Protocol):
    """Keeps a few captures under each key."""

    def read(self, key: str) -> Iterator[bytes]: ...
    def write(self, key: str, capture: bytes) -> None: ...
    def wants(self, module: GraphModule) -> bool: ...


@dataclass
class _Capture:
    guards: StoredGuards
    graph: CapturedGraph
    code: bytes  # marshalled, without its constants
    constants: tuple[Any, ...]
    traced_code: bytes
    has_side_effects: bool
    # The globals that Dynamo has installed, by their names:
    modules: dict[str, Any] = field(default_factory=dict)  # with None for the dict of builtins
    logger_calls: dict[str, Any] = field(default_factory=dict)
    graph_name: str = ""
    runner_name: str = ""  # if the graph may hand its frame back


@dataclass
class _Recording:
    """Holds what one attempt at tracing has done so far."""

    output: Any
    variables: list[Any] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    sources: Sources = field(default_factory=lambda: Sources(_lasting_name))
    graph: CapturedGraph | None = None


class Conversion:
    """Follows Dynamo through one frame, over all its attempts."""

    def __init__(self, code: CodeType, shelf: Shelf, may_store: Callable[[], bool]) -> None:
        self.code, self._shelf, self._may_store = code, shelf, may_store
        self.recording: _Recording | None = None
        self._key: str | None = None
        self._candidates: Iterator[bytes] = iter(())
        self._replayed: _Capture | None = None
        self._new_code = code
        self.known_values: dict[Any, Any] = {}  # by source, for Dynamo to build its guards on

    def attempt(self, tx: Any, trace: Callable[[], None]) -> None:
        self.recording, self._replayed, self.known_values = None, None, {}
        if self._key is None:
            self._key = ""
            with _ignoring_errors("captures cannot be stored here"):
                self._key = _key(tx.output)
                self._candidates = self._shelf.read(self._key)
        for candidate in self._candidates:
            found = None
            with _ignoring_errors("a stored capture does not fit"):
                found = _checked(candidate, tx.output)
            if found:
                return self._replay(tx, *found)
        self.recording = _Recording(tx.output) if self._key else None
        return trace()

    def before_the_back_end(self, output: Any, module: GraphModule) -> None:
        if self._replayed and bool(self._replayed.runner_name) != eager_frames.may_hand_back(output):
            raise torch._dynamo.exc.RestartAnalysis(restart_reason="the stored code has no way back")
        recording, is_whole = self.recording, not module.compile_subgraph_reason.graph_break  # type: ignore[union-attr]
        if recording and is_whole and self._may_store() and self._shelf.wants(module):
            with _ignoring_errors("a capture is not stored"):
                recording.graph = CapturedGraph.of(module, recording.inputs, output, recording.sources)

    def finish(self, new_code: CodeType) -> CodeType:
        recording, self.recording = self.recording, None
        if recording and recording.graph and self._key:
            with _ignoring_errors("a capture is not stored"):
                self._shelf.write(self._key, _stored(recording, recording.graph, new_code))
        return self._new_code if self._replayed else new_code

    def _replay(self, tx: Any, capture: _Capture, values: Values, codes: list[CodeType]) -> None:
        from torch._dynamo.bytecode_transformation import create_instruction
        from torch._dynamo.output_graph import GraphCompileReason

        output, module = tx.output, None
        output.mark_bytecode_tracing_stop()
        with _ignoring_errors("a stored capture does not fit"), needless_work.NO_STACKS.applied():
            restored = capture.graph.restored(tx, values)
            capture.guards.install(output)
            module = restored
        if module is None:  # the next attempt starts from an empty graph
            raise torch._dynamo.exc.RestartAnalysis(restart_reason="a stored capture does not fit")
        log.debug("a stored capture takes the place of tracing")
        self._replayed, context = capture, output.tracing_context
        self.known_values = capture.guards.by_source(values)
        live = {code: code for code in codes}  # the graph keeps these alive, and with them their guards
        context.traced_code.extend(live.get(code, code) for code in marshal.loads(capture.traced_code))
        output.has_side_effects = capture.has_side_effects
        vars(module)["compile_subgraph_reason"] = GraphCompileReason("return_value", [], graph_break=False)
        # The back end gets a fake mode of its own, since the examples show the inputs after the graph.
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            context.fake_mode = torch._subclasses.FakeTensorMode(shape_env=output.shape_env)
        inputs = [node.meta["grapharg"].example for node in module.graph.find_nodes(op="placeholder")]
        graph = torch.compiler.disable(output.call_user_compiler(module, inputs))

        names = {capture.graph_name: output.install_global("__compiled_fn", graph)}
        if capture.runner_name:
            names[capture.runner_name] = eager_frames.install_runner(output)
        for name, message in capture.logger_calls.items():
            names[name] = output.install_global("__logger_call", needless_breaks.logger_call(*message))
        code = marshal.loads(capture.code)
        renamed = tuple(names.get(name, name) for name in code.co_names)
        self._new_code = code.replace(
            co_name=self.code.co_name, co_names=renamed, co_consts=capture.constants
        )
        # Dynamo assembles these, and `finish` gives it the stored code instead.
        ending = create_instruction("LOAD_CONST", argval=None), create_instruction("RETURN_VALUE")
        output.output_instructions.extend(ending)


@contextlib.contextmanager
def _ignoring_errors(consequence: str) -> Iterator[None]:
    """Tracing is always right, and so a change in torch costs no more than that."""
    try:
        yield
    except Exception as error:
        log.debug("%s: %s", consequence, summary(error), exc_info=not isinstance(error, NotStorable))


def _key(output: Any) -> str:
    """Covers the state that tracing reads without a source, and enough of the call to tell models apart."""
    if output.torch_function_mode_stack or output.functorch_layers or output.nn_modules:
        raise NotStorable("a mode, a transform or a traced hook is active")
    if getattr(output, "fx_annotation", None):  # from torch 2.16 on
        raise NotStorable("its nodes are annotated")
    key, distributed = Fingerprint(), torch.distributed
    key.add((sys.version, str(tracing_settings()), output.global_state_guard.__getstate__()))
    key.add((output.dual_level, output.current_device, tuple(g.create_fn_name() for g in output.guards)))
    for config in torch._dynamo.config, torch.compiler.config, torch.fx.experimental._config:
        key.add({name: value for name, value in config.get_config_copy().items() if name != "debug_dir_root"})
    key.add(_accelerators())  # Dynamo folds these, and the rank, to constants
    if ranks.is_distributed():
        key.add((distributed.get_rank(), distributed.get_world_size(), str(distributed.get_backend())))

    function, args, kwargs = (output.local_scope[name] for name in ("function", "args", "kwargs"))
    key.add((getattr(function, "__qualname__", None), *kwargs))
    key.add(tuple(type(value).__name__ for value in (*args, *kwargs.values())))
    if isinstance(model := getattr(function, "__self__", None), torch.nn.Module):
        key.add((model.training, *(weight.shape for weight in torch.nn.Module.parameters(model))))
    return key.digest()


def _accelerators() -> tuple[Any, ...]:
    """It starts no device that the script has not started."""
    kind, count = torch.accelerator.current_accelerator(), torch.accelerator.device_count()
    if not (devices := started_accelerator()):
        return kind, count
    return kind, devices.current_device(), *map(devices.get_device_name, range(count))


def _lasting_name(name: str) -> str:
    """Dynamo numbers most globals, and in another process it may give that number to something else."""
    return name if name.startswith("__import_") else f"{name}_stored"


def _stored(recording: _Recording, graph: CapturedGraph, code: CodeType) -> bytes:
    output, scope = recording.output, recording.output.global_scope
    guards = StoredGuards.of(output, recording.variables, recording.sources)
    roots = [
        s.global_name for s in recording.sources.originals if type(s) is torch._dynamo.source.GlobalSource
    ]
    used = [name for name in (*code.co_names, *roots) if name in scope and name not in _OF_ANY_SCOPE]
    names = tuple(_lasting_name(name) if name in used else name for name in code.co_names)
    bare = marshal.dumps(code.replace(co_names=names, co_consts=()))
    traced = marshal.dumps([*{id(each): each for each in output.tracing_context.traced_code}.values()])
    capture = _Capture(guards, graph, bare, code.co_consts, traced, output.has_side_effects)
    for name, value in ((_lasting_name(name), scope[name]) for name in used):
        if name.startswith("__compiled_fn"):
            capture.graph_name = name
        elif name.startswith("__eager_frame"):
            capture.runner_name = name
        elif name.startswith("__logger_call"):
            capture.logger_calls[name] = value.message
        elif isinstance(value, ModuleType) or value is vars(builtins):
            capture.modules[name] = value if isinstance(value, ModuleType) else None
        else:
            raise NotStorable(f"it needs the global {name}")

    data, referred = pickling.dumps(capture)
    values = guards.values_in(output.local_scope, _modules_of(capture))
    fingerprint = _fingerprint(capture, values, referred)
    digest = fingerprint.digest()
    guards.check_coverage(values, fingerprint, output, recording.variables)
    for address in guards.addresses(values):
        if pickle.encode_long(address) in data or str(address).encode() in data:
            raise NotStorable("it depends on the address of an object")
    return pickle.dumps((data, referred, digest))


def _checked(stored: bytes, output: Any) -> tuple[_Capture, Values, list[CodeType]]:
    """Returns the capture, the values of its sources and their code, if the frame has its fingerprint."""
    data, referred, digest = pickle.loads(stored)
    capture: _Capture = pickle.loads(data)
    modules = _modules_of(capture)
    values = capture.guards.values_in(output.local_scope, modules)
    if (fingerprint := _fingerprint(capture, values, referred)).digest() != digest:
        raise NotStorable("the code or a value that it reads has changed")
    if any(output.global_scope.get(name, module) is not module for name, module in modules.items()):
        raise NotStorable("an earlier graph knows another module by the same name")
    output.global_scope.update(modules)
    return capture, values, fingerprint.codes


def _modules_of(capture: _Capture) -> dict[str, Any]:
    return {name: module or vars(builtins) for name, module in capture.modules.items()}


def _fingerprint(capture: _Capture, values: Values, referred: list[Name]) -> Fingerprint:
    fingerprint = capture.guards.fingerprint(values)
    fingerprint.add(tuple(find(*name) for name in referred))
    return fingerprint


def _finishing(stock: Method, conversion: Conversion) -> Method:
    def compile_frame(code: CodeType, *args: Any, **kwargs: Any) -> Any:
        compiled = stock(code, *args, **kwargs)
        if code is conversion.code:
            compiled.bytecode = conversion.finish(compiled.bytecode)
        return compiled

    return compile_frame


def _attempting(stock: Method, conversion: Conversion) -> Method:
    return lambda tx: (
        conversion.attempt(tx, partial(stock, tx)) if tx.f_code is conversion.code else stock(tx)
    )


def _showing_the_graph(stock: Method, conversion: Conversion) -> Method:
    def compile_graph(output: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if output.root_tx.f_code is conversion.code:
            conversion.before_the_back_end(output, module)
        return stock(output, module, *args, **kwargs)

    return compile_graph


def _knowing_the_values(stock: Method, conversion: Conversion) -> Method:
    def init(builder: Any, code: CodeType, *args: Any, **kwargs: Any) -> None:
        stock(builder, code, *args, **kwargs)
        if code is conversion.code:
            getattr(builder, "src_get_value_cache", {}).update(conversion.known_values)

    return init


def _noting_variables(stock: Method, conversion: Conversion) -> Method:
    def init(variable: Any, *args: Any, **kwargs: Any) -> None:
        stock(variable, *args, **kwargs)
        if conversion.recording:
            conversion.recording.variables.append(variable)

    return init


def _noting_inputs(wrapper: str, stock: Method, conversion: Conversion) -> Method:
    def wrap(builder: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        variable, recording = stock(builder, value, *args, **kwargs), conversion.recording
        if recording and issubclass(type(value), WRAPPERS[wrapper]) and builder.tx.output is recording.output:
            recording.inputs.append(Input.of(wrapper, builder.source, variable))
        return variable

    return wrap


_DYNAMO = "torch._dynamo"
STORED = Patch(
    "stored captures",
    loss="each run traces the model's Python anew, so it starts later",
    wraps={
        f"{_DYNAMO}.convert_frame:compile_frame(code)": _finishing,
        f"{_DYNAMO}.symbolic_convert:InstructionTranslator.run(self)": _attempting,
        f"{_DYNAMO}.output_graph:OutputGraph.call_user_compiler(self, gm)": _showing_the_graph,
        f"{_DYNAMO}.guards:GuardBuilder.__init__(self, f_code)": _knowing_the_values,
        f"{_DYNAMO}.variables.base:VariableTracker.__init__": _noting_variables,
        **{
            f"{_DYNAMO}.variables.builder:VariableBuilder.{name}(self, value)": partial(_noting_inputs, name)
            for name in WRAPPERS
        },
    },
    needs=(
        f"{_DYNAMO}.convert_frame:DynamoOutput(tracer_output, bytecode)",
        f"{_DYNAMO}.guards:_get_closure_vars",
        f"{_DYNAMO}.output_graph:GraphCompileReason(reason, user_stack, graph_break)",
        f"{_DYNAMO}.output_graph:OutputGraph.mark_bytecode_tracing_stop",
        "torch._functorch.config:fake_tensor_allow_unsafe_data_ptr_access",
        "torch._guards:Source._name_template",
    ),
    builds_on=(eager_frames.HANDED_BACK,),
)
