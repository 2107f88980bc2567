"""Recognizes dynamic floats in Dynamo's graphs: Python floats that change, such as a temperature.

Dynamo passes one in as a tensor, and calls `item()`. `_passes/dynamic_floats.py` gives that tensor to the ops
that can take one. Any other op specializes the graph to the float's value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from agspeed_oss._torch.compat.graphs import example_of
from agspeed_oss._torch.patches import Patch

# Ops go by their bare names, which are the same for a function, a method and an operator.
ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs")},
    "sym_max": torch.maximum,
    "sym_min": torch.minimum,
    "sym_sqrt": torch.sqrt,
    "sym_float": torch.clone,
}
ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "multiply", "divide", "true_divide"}
ARITHMETIC |= {"iadd", "isub", "imul", "itruediv", "ipow"}
COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
CHOICES = {"where", "masked_fill", "lerp"}
FILLS = {"scalar_tensor", "tensor", "as_tensor", "full", "full_like", "new_full"}
_ON_TENSORS = ARITHMETIC | COMPARISONS | CLAMPS | CHOICES | FILLS
_INLINED = {"tag_activation_checkpoint", "autograd_function_apply"}  # what counts is the ops in their bodies
_STOCK_MODULES = ("torch", "torch._refs", "torch.ops.higher_order", "_operator", "builtins")


def _in_the_outermost_graph(stock: Callable[..., Any]) -> Callable[..., Any]:
    """If Dynamo first meets a float inside a checkpoint, it calls `item()` there, out of the rest's reach."""

    def wrap_symfloat(*args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.output_graph import OutputGraph

        with mock.patch.object(OutputGraph, "current_tracer", OutputGraph.root_tracer):
            return stock(*args, **kwargs)

    return wrap_symfloat


DYNAMIC_FLOATS = Patch(
    "dynamic floats",
    loss="a model with a changing float may run eagerly, or reach the recompile limit",
    wraps={
        "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat": _in_the_outermost_graph,
        # Once Dynamo has specialized a float, it specializes each of that name, in all frames of all models.
        "torch._dynamo.symbolic_convert:TensorifyState.force_specializations": lambda _: set(),
    },
    needs=tuple(f"torch._dynamo.output_graph:OutputGraph.{which}_tracer" for which in ("current", "root")),
)


def must_specialize(call: Node) -> bool:
    """Whether the node needs the very value of a dynamic float. It need not have its example yet."""
    name, floats = bare_name(call), dynamic_inputs(call)
    if not floats or call.op not in ("call_function", "call_method") or name in _INLINED:
        return False
    has_tensor = name in FILLS or any(isinstance(example_of(x), Tensor) for x in call.all_input_nodes)
    return (
        name not in (_ON_TENSORS if has_tensor else {*ON_FLOATS, *COMPARISONS})
        or any(number not in (*call.args, *call.kwargs.values()) for number in floats)  # it is in a list
        or any(call.kwargs.get(option) for option in ("out", "requires_grad"))
    )


def may_leave_its_domain(call: Node) -> bool:
    """Whether Python may raise at this arithmetic on a dynamic float, where a tensor would not."""
    if not is_dynamic(call):
        return False
    if bare_name(call) == "truediv":
        return isinstance(call.args[1], Node)
    is_a_whole_power = bare_name(call) == "pow" and call.args[1] in range(16)
    return bare_name(call) in ("pow", "sym_sqrt") and not is_a_whole_power


def may_specialize_a_float(module: GraphModule) -> bool:
    """Whether tracing may depend on a value that the code does not show. Ask once floats are tensors."""
    items = [item for carrier in float_carriers(module.graph) for item in carrier.users]
    return not all(is_dynamic(item) and len(item.users) == 1 for item in items)


def float_carriers(graph: Graph) -> list[Node]:
    """Returns the inputs through which Dynamo passes floats, even those that it has specialized since."""

    def is_carrier(node: Node) -> bool:
        number = getattr(example_of(node), "item_memo", None)
        return isinstance(number, torch.SymFloat) and str(number.node._expr).startswith("zf")

    return list(filter(is_carrier, graph.find_nodes(op="placeholder")))


def dynamic_inputs(node: Node) -> list[Node]:
    return list(filter(is_dynamic, node.all_input_nodes))


def is_dynamic(node: Node) -> bool:
    """Whether the node is a dynamic float, and not one that comes from a tensor's data or from sizes."""
    example = example_of(node)
    return isinstance(example, torch.SymFloat) and any(
        symbol.name.startswith("zf") for symbol in example.node.expr.free_symbols
    )


def is_torchs_own(call: Node) -> bool:
    """Whether the node calls an op of torch or an operator of Python, and not a namesake."""
    return call.op == "call_method" or getattr(call.target, "__module__", None) in _STOCK_MODULES


def bare_name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).strip("_") if is_torchs_own(node) else ""
