"""Copies the nodes of a traced call into the graph, and makes Dynamo's variables for their results."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._guards import Source
from torch.fx import Node, Proxy, map_arg

from agspeed_oss._torch.compat.graphs import example_of
from agspeed_oss._torch.compat.state import base_of

from .effects import Snapshot, is_constant


class Differs(Exception):
    """The call must be traced."""


@dataclass
class TracedCall:
    """Dynamo has traced this call of a module, and it has changed nothing."""

    module: Any  # Dynamo's variable
    depth: int  # of the calls of modules around it
    arguments: list[Node]  # those that the frame has computed
    passed: list[Source]  # the others, and what it found in cells
    reads: list[tuple[Source, Any]]
    effects: Snapshot
    nodes: list[Node]
    result: Any

    @property
    def result_nodes(self) -> list[Node]:
        return [variable.proxy.node for variable in _tensors_in(self.result)]


def copy_call(tx: Any, call: TracedCall, inputs: dict[Node, Node], number: int) -> Any:
    """Returns the copy's result. It shares the call's examples, but for results and views of its inputs."""
    pairs = ((example_of(old), example_of(new)) for old, new in inputs.items())
    given = {old.untyped_storage(): (old, new) for old, new in pairs if isinstance(old, Tensor)}
    copies, results = dict(inputs), call.result_nodes

    def example_for(node: Node, example: Any) -> Any:
        if not isinstance(example, Tensor):
            return example
        if node in results:
            return _new_like(example)
        old, new = given.get(example.untyped_storage(), (None, None))
        if new is None or old is new or example.dtype is not new.dtype:
            return example
        with torch.set_grad_enabled(example.requires_grad):
            return new if old is example else new.as_strided(*_placement(example))

    with tx.fake_mode:
        for node in call.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: copies.get(source, source))
            copy = copies[node] = tx.output.create_node(node.op, node.target, args, kwargs)
            inner = [*node.meta.get("nn_module_stack", {}).items()][call.depth :]
            stack = tx.nn_module_stack | {f"{key} repeated {number}": module for key, module in inner}
            copy.meta = node.meta | copy.meta | {"nn_module_stack": stack}
            if "example_value" in node.meta:
                copy.meta["example_value"] = example_for(node, example_of(node))
    return _rebuilt(tx, call.result, copies)


def _placement(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _new_like(example: Tensor) -> Tensor:
    """It has a history, and is a view, where the example has and is."""
    is_a_view = base_of(example) is not example
    elements = example.untyped_storage().nbytes() // example.itemsize
    with torch.enable_grad():
        memory = example.new_empty(elements).requires_grad_(example.requires_grad).clone()
        view = memory.as_strided(*_placement(example))
        return view if is_a_view else torch.ops.aten._unsafe_view(view, view.shape)


def _tensors_in(variable: Any) -> list[Any]:
    kinds = torch._dynamo.variables
    if type(variable) is kinds.TupleVariable:
        return [tensor for item in variable.items for tensor in _tensors_in(item)]
    if type(variable) is kinds.TensorVariable:
        return [variable]
    if is_constant(variable) and variable.source is None:
        return []
    raise Differs(f"it returns a {type(variable).__name__}")


def _rebuilt(tx: Any, variable: Any, copies: dict[Node, Node]) -> Any:
    from torch._dynamo.variables.builder import wrap_fx_proxy

    kinds = torch._dynamo.variables
    if type(variable) is kinds.TupleVariable:
        return kinds.TupleVariable([_rebuilt(tx, item, copies) for item in variable.items])
    if is_constant(variable):
        return variable
    node = copies[variable.proxy.node]
    return wrap_fx_proxy(tx, Proxy(node, tx.output.current_tracer), node.meta.pop("example_value"))
