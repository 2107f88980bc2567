"""Notes each call of a module as Dynamo traces it, and answers one that repeats an earlier one."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from agspeed_oss._torch.compat.graphs import example_of, layout_of
from agspeed_oss._torch.compat.state import is_plain_example
from agspeed_oss._torch.dynamo import switches, translator
from agspeed_oss._torch.dynamo.utils import traced_frames
from agspeed_oss._torch.patches import Patch

from .copies import Differs, TracedCall
from .effects import Effects, is_constant, is_new
from .template import Template

log = logging.getLogger(__name__)

WORTH_REPEATING_FROM = 8  # nodes, or a checkpoint
TEMPLATES_OF_A_KIND = 6  # as where some layers' attention has a window

_CALLS = "agspeed_module_calls"  # on the graph of one attempt at a frame


class _Calls:
    def __init__(self, output: Any) -> None:
        self.reads: list[tuple[Any, Any]] = []
        self.cells: list[Any] = []  # the sources of their contents, which Dynamo reads only once
        self.effects = Effects(output)
        self._traced = defaultdict[Hashable, list[Template]](list)
        self._repeats = itertools.count()

    @staticmethod
    def of(output: Any) -> _Calls:
        return vars(output).get(_CALLS) or vars(output).setdefault(_CALLS, _Calls(output))

    def call(self, trace: Callable[[], Any], tx: Any, module: Any, given: Any) -> Any:
        output, arguments = tx.output, _Arguments(given, self.effects)
        if not (module.source and arguments.are_known and _is_plain_code(tx)):
            return trace()
        state, places = _state(tx), ((frame.f_code, frame.lineno) for frame in traced_frames())
        kind: Any = type(module.value), *places, state, *arguments.described
        templates = self._traced[kind]
        for template in templates:
            try:
                if self.effects.are_as_in(template.call.effects):
                    return template.repeat(tx, module, arguments.nodes, next(self._repeats))
            except Differs as difference:
                log.debug("%s is no twin of %s: %s", module.source.name, template.root.name, difference)

        last = next(iter(reversed(output.graph.nodes)), None)
        first_read, first_cell = len(self.reads), len(self.cells)
        before, effects = (state, _notes(output), arguments.described), self.effects.snapshot()
        result = trace()
        added = [*itertools.takewhile(lambda node: node is not last, reversed(output.graph.nodes))]
        nodes = [node for node in reversed(added) if node.op != "placeholder"]
        is_large = len(nodes) >= WORTH_REPEATING_FROM or any(node.op == "get_attr" for node in nodes)
        if not is_large or len(templates) >= TEMPLATES_OF_A_KIND:
            return result
        after = _state(tx), _notes(output), _Arguments(given, self.effects).described
        if after == before and self.effects.are_as_in(effects):
            taken = arguments.nodes, arguments.sources + self.cells[first_cell:], self.reads[first_read:]
            call = TracedCall(module, len(tx.nn_module_stack), *taken, effects, nodes, result)
            with contextlib.suppress(Differs):
                templates.append(Template(output, call))
        return result


class _Arguments:
    """Describes a call's arguments. One from outside the frame goes by its source, and may stay unread."""

    def __init__(self, given: tuple[Any, dict[str, Any]], effects: Effects) -> None:
        self._effects = effects
        self.nodes: list[Node] = []
        self.sources: list[Any] = []
        self.are_known = True
        self.described = [*map(self._describe, given[0]), *given[1], *map(self._describe, given[1].values())]

    def _describe(self, variable: Any) -> Hashable:
        kinds = torch._dynamo.variables
        if variable.source is not None:
            self.sources.append(variable.source)
            return variable.source
        if is_constant(variable):
            return repr(variable.value)
        if type(variable) is kinds.TupleVariable:
            return tuple(map(self._describe, variable.items))
        if type(variable) not in (kinds.TensorVariable, kinds.SymNodeVariable):
            self.are_known = False
            return None
        if (node := variable.proxy.node) not in self.nodes:
            self.nodes.append(node)
        if not isinstance(x := example_of(node), torch.Tensor):
            return self.nodes.index(node), str(x)
        if not is_plain_example(x) or x.is_inference() or self._effects.has_attributes(variable):
            self.are_known = False
            return None
        return self.nodes.index(node), layout_of(x), x.requires_grad, x.is_leaf, x._version


def _is_plain_code(tx: Any) -> bool:
    """A step's calls, a transform and a mode all keep a state that a copy of the nodes would not move."""
    has_modes = tx.symbolic_torch_function_state.mode_stack or torch._C._are_functorch_transforms_active()
    return tx.output.is_root_tracer() and not (has_modes or translator.is_capturing_a_step())


def _state(tx: Any) -> str:
    annotations = torch.fx.traceback.get_current_meta().get("custom")
    modes = torch.is_inference_mode_enabled(), torch.autograd.forward_ad._current_level
    return str((switches.read_settings(), annotations, modes))


def _notes(output: Any) -> tuple[int, ...]:
    """Counts what Dynamo will do beside the graph."""
    effects = output.side_effects
    return (*map(len, (output.root_tx.debug_locals, output.random_calls, effects.tensor_hooks)),)


def _calling(stock: Callable[..., Any]) -> Callable[..., Any]:
    def call_module(module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        return _Calls.of(tx.output).call(lambda: stock(module, tx, args, kwargs), tx, module, (args, kwargs))

    return call_module


def _noting_reads(stock: Callable[..., Any]) -> Callable[..., Any]:
    def build(builder: Any, value: Any) -> Any:
        _Calls.of(builder.tx.output).reads.append((builder.source, value))
        return stock(builder, value)

    return build


def _noting_lazy_reads(stock: Callable[..., Any]) -> Any:
    """An object that the frame has read before comes from a cache, and never reaches the builder."""

    def create(value: Any, source: Any, **options: Any) -> Any:
        if tx := options.get("tx"):
            _Calls.of(tx.output).reads.append((source, value))
        return stock(value, source, **options)

    return staticmethod(create)


def _noting_cells(stock: Callable[..., Any]) -> Callable[..., Any]:
    def load_cell(effects: Any, cellvar: Any) -> Any:
        if (contents := stock(effects, cellvar)).source and not is_new(cellvar):
            _Calls.of(effects.output_graph_weakref()).cells.append(contents.source)
        return contents

    return load_cell


def _noting_effects(is_an_attribute: bool, stock: Callable[..., Any]) -> Callable[..., Any]:
    def change(effects: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
        _Calls.of(effects.output_graph_weakref()).effects.note(item, is_an_attribute)
        return stock(effects, item, *args, **kwargs)

    return change


_EFFECTS = "torch._dynamo.side_effects:SideEffects"
_VARIABLES = "torch._dynamo.variables"
CAPTURED_ONCE = Patch(
    "repeated blocks",
    loss="a deep model takes longer to capture",
    wraps={
        f"{_VARIABLES}.builder:VariableBuilder.__call__(self, value)": _noting_reads,
        f"{_VARIABLES}.lazy:LazyVariableTracker.create(value, source, tx)": _noting_lazy_reads,
        f"{_EFFECTS}.load_cell(self, cellvar)": _noting_cells,
        f"{_EFFECTS}.store_attr(self, item)": partial(_noting_effects, True),
        f"{_EFFECTS}.mutation(self, var)": partial(_noting_effects, False),
        f"{_VARIABLES}:UnspecializedNNModuleVariable.call_function(self, tx, args, kwargs)": _calling,
    },
    needs=(
        "torch._dynamo.guards:_get_closure_vars",
        "torch._dynamo.output_graph:OutputGraph.create_node",
        "torch._dynamo.symbolic_convert:tls",
        f"{_VARIABLES}:VariableTracker.visit(fn, value, cache, side_effects)",
        "torch._guards:ChainedSource._name_template",
        "torch._guards:Guard.inner_create_fn",
        f"{_VARIABLES}.builder:wrap_fx_proxy(tx, proxy, example_value)",
    ),
    since=(2, 14),
)
