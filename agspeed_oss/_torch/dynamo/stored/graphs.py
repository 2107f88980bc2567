"""Stores Dynamo's graph with its example values, and restores it on the inputs of a live frame.

Dynamo itself makes those inputs, as it would while tracing. So it decides which sizes are dynamic, guards
them, and remembers them for the next trace. The stored graph fits only if all comes out as it once did.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import Source
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from agspeed_oss._torch.compat.graphs import example_of, graphs_in
from agspeed_oss._torch.compat.pickling import NotStorable, name_of
from agspeed_oss._torch.compat.stored_graphs import Reader, StoredGraph, Writer, is_storable
from agspeed_oss._torch.compat.symbols import examples_in, is_symbolic

from .guards import Sources, Values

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


def _described(example: Any) -> str:
    """It shows the symbols as they were made, before any guard has replaced one."""
    if isinstance(example, Tensor):
        if not is_storable(example) or example.is_inference():
            return "no plain tensor"
        numbers = map(_described, (*example.shape, *example.stride(), example.storage_offset()))
        return f"{example.dtype} {example.device} {example.requires_grad} {' '.join(numbers)}"
    return str(example.node._expr if is_symbolic(example) else example)


@dataclass
class CapturedGraph:
    inputs: list[Input]
    placeholders: list[Source]
    module: StoredGraph
    claims: list[Any]  # that tracing made about the symbols
    ranges: dict[Any, Any]

    @staticmethod
    def of(module: GraphModule, inputs: list[Input], output: Any, sources: Sources) -> CapturedGraph:
        """Call it before the back end, which edits the graph and makes claims of its own."""
        environment = output.shape_env
        if any(each.wrapper == "wrap_symfloat" and each.outcome != "constant" for each in inputs):
            raise NotStorable("it has a dynamic float")
        if environment.deferred_runtime_asserts or environment.var_to_range.keys() - examples_in(environment):
            raise NotStorable("its sizes depend on data")
        arguments = [node.meta["grapharg"] for node in module.graph.find_nodes(op="placeholder")]
        _check(module)
        return CapturedGraph(
            [each._replace(source=sources.keep(each.source)) for each in inputs],
            [sources.keep(argument.source) for argument in arguments],
            Writer("example_value", _kept_of, keeps_aliases=True).graph(module),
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
        return Reader("example_value", tx.output.fake_mode).graph(
            self.module, [live[s] for s in self.placeholders]
        )


def _ranges(environment: Any) -> dict[Any, Any]:
    return {symbol: (ends.lower, ends.upper) for symbol, ends in environment.var_to_range.items()}


def _check(module: GraphModule) -> None:
    is_torchs_own = cache(_is_torchs_own)
    for part in graphs_in(module):
        for node in part.graph.nodes:
            if node.op == "get_attr" and not isinstance(getattr(part, node.target), GraphModule):
                raise NotStorable("it holds a constant tensor")
            if node.op.startswith("call") and not is_torchs_own(node.op, node.target):
                raise NotStorable(f"it calls {node.target}")
            if any(isinstance(x, Tensor) and x.is_inference() for x in tree_leaves(example_of(node))):
                raise NotStorable("it holds a tensor of inference mode")


def _kept_of(node: Node) -> dict[str, Any]:
    return {key: value for key, value in node.meta.items() if key not in _DROPPED}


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
