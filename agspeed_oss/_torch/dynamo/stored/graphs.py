"""Stores Dynamo's graph with its example values, and restores it on the inputs of a live frame.

Dynamo itself makes those inputs, as it would while tracing. So it decides which sizes are dynamic, guards
them, and remembers them for the next trace. The stored graph fits only if all comes out as it once did.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import Source
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from agspeed_oss._torch.compat.graphs import example_of, module_of
from agspeed_oss._torch.compat.symbols import Formula, depends_on_data, examples_in, is_symbolic

from .guards import Sources, Values
from .pickling import NotStorable, name_of

# The methods with which Dynamo makes an input. It keeps `wrap_tensor` in a table, out of a patch's reach.
WRAPPERS = {"_wrap": Tensor, "wrap_symint": int, "wrap_symfloat": float}

_BLOCKS = ("tag_activation_checkpoint", "autograd_function_apply")  # others keep a part of themselves aside
_PYTHONS_MODULES = ("_operator", "builtins", "math")
# Nothing behind Dynamo reads these, or they come with a live input.
_DROPPED = {"creation_timestamp", "source_fn_stack", "nn_module_stack", "grapharg", "tensor_dict"}


class Input(NamedTuple):
    """A tensor or a number that Dynamo took from the frame. It need not have become a placeholder."""

    wrapper: str
    source: Source
    outcome: str

    @staticmethod
    def of(wrapper: str, source: Source, variable: Any) -> Input:
        proxy = vars(variable).get("proxy")
        return Input(wrapper, source, "constant" if proxy is None else _described(example_of(proxy.node)))


def _is_plain(example: Tensor) -> bool:
    is_dense = type(example) is torch._subclasses.FakeTensor and example.layout is torch.strided
    return is_dense and not (
        example.is_nested or example.is_neg() or example.is_conj() or example.is_inference()
    )


def _described(example: Any) -> str:
    """It shows the symbols as they were made, before any guard has replaced one."""
    if isinstance(example, Tensor):
        if not _is_plain(example):
            return "no plain tensor"
        numbers = map(_described, (*example.shape, *example.stride(), example.storage_offset()))
        return f"{example.dtype} {example.device} {example.requires_grad} {' '.join(numbers)}"
    return str(example.node._expr if is_symbolic(example) else example)


class _Tensor(NamedTuple):
    number: int  # an op may return the very tensor that it was given
    storage: int
    layout: tuple[Any, Any, Any]  # its offset, sizes and strides
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    is_written: bool


@dataclass(frozen=True)
class _Reference:
    position: int


class _Node(NamedTuple):
    op: str
    name: str
    target: Any
    annotation: Any
    arguments: Any
    meta: dict[str, Any]


@dataclass
class _Module:
    nodes: list[_Node]
    blocks: dict[str, _Module]
    meta: dict[str, Any]


@dataclass
class StoredGraph:
    inputs: list[Input]
    placeholders: list[Source]
    module: _Module
    claims: list[Any]  # that tracing made about the symbols
    ranges: dict[Any, Any]

    @staticmethod
    def of(module: GraphModule, inputs: list[Input], output: Any, sources: Sources) -> StoredGraph:
        """Call it before the back end, which edits the graph and makes claims of its own."""
        environment = output.shape_env
        if any(each.wrapper == "wrap_symfloat" and each.outcome != "constant" for each in inputs):
            raise NotStorable("it has a dynamic float")
        if environment.deferred_runtime_asserts or environment.var_to_range.keys() - examples_in(environment):
            raise NotStorable("its sizes depend on data")
        arguments = [node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")]
        return StoredGraph(
            [each._replace(source=sources.keep(each.source)) for each in inputs],
            [sources.keep(argument.source) for argument in arguments],
            _Writer().module(module, meta={}),
            [guard.expr for guard in environment.guards],
            _ranges(environment),
        )

    def restored(self, tx: Any, values: Values) -> GraphModule:
        """Makes the inputs in Dynamo's empty graph. It raises if they do not fit."""
        from torch._dynamo.variables.builder import VariableBuilder

        for stored in self.inputs:
            wrapper, source, _ = stored
            variable = getattr(VariableBuilder(tx, source), wrapper)(values[id(source)])
            if (found := Input.of(wrapper, source, variable)) != stored:
                raise NotStorable(f"{source.name} is {found.outcome}, and was {stored.outcome}")
        environment = tx.output.shape_env
        if not all(claim.xreplace(examples_in(environment)) for claim in self.claims):
            raise NotStorable("tracing would take another branch at these sizes")
        for claim in self.claims:
            environment.evaluate_expr(claim)
        if _ranges(environment) != self.ranges:
            raise NotStorable("its sizes have other bounds")
        live = {node.meta["grapharg"].source: node for node in tx.output.graph.find_nodes(op="placeholder")}
        with environment.suppress_guards():
            return _Reader(tx.output.fake_mode).module(self.module, [live[s] for s in self.placeholders])


def _ranges(environment: Any) -> dict[Any, Any]:
    return {symbol: (ends.lower, ends.upper) for symbol, ends in environment.var_to_range.items()}


def _mapped(function: Callable[[Any], Any], example: Any) -> Any:
    is_a_sequence = isinstance(example, (list, tuple)) and type(example) is not _Tensor
    if not is_a_sequence:
        return function(example)
    return type(example)([_mapped(function, item) for item in example])


class _Writer:
    def __init__(self) -> None:
        self._tensors: dict[int, _Tensor] = {}
        self._storages: dict[torch.UntypedStorage, int] = {}
        self._equal: dict[Any, Any] = {}  # so that each is pickled once
        self._is_torchs_own = cache(_is_torchs_own)

    def module(self, module: GraphModule, meta: dict[str, Any]) -> _Module:
        references = {node: _Reference(n) for n, node in enumerate(module.graph.nodes)}
        blocks = {
            node.target: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")
        }
        if not all(isinstance(block, GraphModule) for block in blocks.values()):
            raise NotStorable("it holds a constant tensor")
        nodes = [self._node(node, references) for node in references]
        return _Module(
            nodes, {name: self.module(block, dict(block.meta)) for name, block in blocks.items()}, meta
        )

    def _node(self, node: Node, references: dict[Node, Any]) -> _Node:
        if node.op.startswith("call") and not self._is_torchs_own(node.op, node.target):
            raise NotStorable(f"it calls {node.target}")
        meta = {key: value for key, value in node.meta.items() if key not in _DROPPED}
        if "stack_trace" in meta:
            meta["stack_trace"] = self._shared(meta["stack_trace"])
        if "example_value" in meta:
            meta["example_value"] = _mapped(self._example, meta["example_value"])
        arguments = map_aggregate((node.args, node.kwargs), lambda x: references[x] if type(x) is Node else x)
        return _Node(node.op, node.name, node.target, node.type, arguments, meta)

    def _shared(self, value: Any) -> Any:
        return self._equal.setdefault(value, value)

    def _example(self, example: Any) -> Any:
        if is_symbolic(example):
            if depends_on_data(example):
                raise NotStorable("its sizes depend on data")
            return self._shared(Formula.of(example))
        if not isinstance(example, Tensor):
            return example
        if id(example) not in self._tensors:
            if not _is_plain(example):
                raise NotStorable("it holds a value that is no plain tensor")
            storage = self._storages.setdefault(example.untyped_storage(), len(self._storages))
            layout = _layout(example)
            layout = self._shared(
                _mapped(self._example, layout) if example._has_symbolic_sizes_strides else layout
            )
            traits = example.dtype, self._shared(example.device), example.requires_grad, example._version > 0
            self._tensors[id(example)] = _Tensor(len(self._tensors), storage, layout, *traits)
        return self._tensors[id(example)]


def _layout(tensor: Tensor) -> tuple[Any, Any, Any]:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride()


def _is_torchs_own(op: str, target: Any) -> bool:
    """Anybody else's op gave its example values by code that no guard leads to."""
    if op == "call_module":
        return False
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.__name__ in _BLOCKS
    if isinstance(target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(target).startswith(("aten.", "prims."))
    function = getattr(Tensor, target, None) if op == "call_method" else target
    if isinstance(function, FunctionType) and not function.__code__.co_filename.startswith(torch.__path__[0]):
        return False
    if op == "call_method":
        return True
    module = (name_of(target) or [""])[0] if hasattr(target, "__qualname__") else ""
    return module in _PYTHONS_MODULES or (module.partition(".")[0] == "torch" and "_dynamo" not in module)


class _Reader:
    """Its examples have the layout, the memory and the version of the first ones, but no autograd history."""

    def __init__(self, fake_mode: Any) -> None:
        self._mode = fake_mode
        self._tensors: dict[int, Tensor] = {}
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._layouts = cache(lambda layout: _mapped(self._example, layout))
        self._numbers = cache(self._number)

    def module(self, stored: _Module, inputs: list[Node]) -> GraphModule:
        graph, nodes, live = Graph(), list[Node](), iter(inputs)

        def argument(value: Any) -> Any:
            return nodes[value.position] if type(value) is _Reference else value

        for op, name, target, annotation, arguments, meta in stored.nodes:
            args, kwargs = map_aggregate(arguments, argument)
            nodes.append(node := graph.create_node(op, target, args, kwargs, name, annotation))
            node.meta = meta
            if op == "placeholder" and inputs:
                node.meta = self._input(meta, next(live))
            elif "example_value" in meta:
                meta["example_value"] = _mapped(self._example, meta["example_value"])
        module = module_of({name: self.module(block, []) for name, block in stored.blocks.items()}, graph)
        module.meta.update(stored.meta)
        return module

    def _input(self, meta: dict[str, Any], live: Node) -> dict[str, Any]:
        stored, example = meta["example_value"], example_of(live)
        if type(stored) is _Tensor:
            layout = _mapped(Formula.of, _layout(example))
            expected = _mapped(Formula.of, self._layouts(stored.layout))
            if (layout, example.requires_grad) != (expected, stored.requires_grad):
                raise NotStorable("it changes the layout of an input")
            self._storages[stored.storage] = example.untyped_storage()
            self._keep(stored, example)
        return live.meta | meta | {"example_value": example}

    def _example(self, stored: Any) -> Any:
        if type(stored) is Formula:
            return self._numbers(stored)
        if type(stored) is not _Tensor:
            return stored
        if stored.number not in self._tensors:
            shape = torch.empty(0, dtype=stored.dtype, device="meta")
            storage = self._storages.setdefault(stored.storage, shape.untyped_storage())
            offset, sizes, strides = self._layouts(stored.layout)
            if any(map(is_symbolic, (offset, *sizes, *strides))):  # `set_` would work out the storage's size
                shape = shape.set_(storage, 0, (0,), (1,)).as_strided(sizes, strides, offset)
            else:
                shape.set_(storage, offset, sizes, strides)
            shape.requires_grad_(stored.requires_grad)
            self._keep(stored, torch._subclasses.FakeTensor(self._mode, shape, stored.device))
        return self._tensors[stored.number]

    def _keep(self, stored: _Tensor, fake: Tensor) -> None:
        self._tensors[stored.number] = fake
        torch._C._autograd._unsafe_set_version_counter((fake,), (int(stored.is_written),))

    def _number(self, formula: Formula) -> Any:
        from torch.fx.experimental.sym_node import SymNode, wrap_node

        environment = self._mode.shape_env
        example = formula.kind(formula.expression.xreplace(examples_in(environment)))
        return wrap_node(SymNode(formula.expression, environment, formula.kind, example))
