"""Python floats that change between calls, such as a temperature.

Dynamo passes one in as a tensor, and calls `item()`. Autograd's formulas would then fix its value, at the
price of a compilation for each. So the ops that can take a tensor in its place are given one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.types import py_sym_types

from agspeed_oss._torch.compat.graphs import graphs_in
from agspeed_oss._torch.patches import Patch

# Ops go by their bare names, which are the same for a function, a method and an operator.
_ON_FLOATS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs")},
    "sym_max": torch.maximum,
    "sym_min": torch.minimum,
    "sym_sqrt": torch.sqrt,
    "sym_float": torch.clone,
}
_ARITHMETIC = {"add", "sub", "mul", "div", "truediv", "pow", "multiply", "divide", "true_divide"}
_ARITHMETIC |= {"iadd", "isub", "imul", "itruediv", "ipow"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max"}
_CHOICES = {"where", "masked_fill", "lerp"}
_FILLS = {"scalar_tensor", "tensor", "as_tensor", "full", "full_like", "new_full"}
_ON_TENSORS = _ARITHMETIC | _COMPARISONS | _CLAMPS | _CHOICES | _FILLS
_INLINED = {"tag_activation_checkpoint", "autograd_function_apply"}  # what counts is the ops in their bodies
_STOCK_MODULES = ("torch", "torch._refs", "torch.ops.higher_order", "_operator", "builtins")


def _in_the_outermost_graph(stock: Callable[..., Any]) -> Callable[..., Any]:
    """If Dynamo first meets a float inside a checkpoint, it calls `item()` there, out of the rest's reach."""

    def wrap_symfloat(*args: Any, **kwargs: Any) -> Any:
        from torch._dynamo.output_graph import OutputGraph

        with mock.patch.object(OutputGraph, "current_tracer", OutputGraph.root_tracer):
            return stock(*args, **kwargs)

    return wrap_symfloat


SHARED_BY_CHECKPOINTS = Patch(
    "floats in checkpoints",
    loss="a model may run eagerly if a checkpoint shares a changing float with later code",
    wraps={"torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat": _in_the_outermost_graph},
    needs=tuple(f"torch._dynamo.output_graph:OutputGraph.{which}_tracer" for which in ("current", "root")),
)
# Once Dynamo has had to fix a float, it fixes each of that name, in every frame of every model.
FIXED_PER_TRACE = Patch(
    "fixed floats",
    loss="a changing float may reach the recompile limit because of another with the same name",
    wraps={"torch._dynamo.symbolic_convert:TensorifyState.force_specializations": lambda _: set()},
)


def would_be_fixed(call: Node) -> bool:
    """Whether the node needs the very value of a changing float. It need not have its example yet."""
    name, floats = _name(call), _changing_inputs(call)
    if not floats or call.op not in ("call_function", "call_method") or name in _INLINED:
        return False
    has_tensor = name in _FILLS or any(isinstance(_example(x), Tensor) for x in call.all_input_nodes)
    return (
        name not in (_ON_TENSORS if has_tensor else {*_ON_FLOATS, *_COMPARISONS})
        or any(number not in (*call.args, *call.kwargs.values()) for number in floats)  # it is in a list
        or any(call.kwargs.get(option) for option in ("out", "requires_grad"))
    )


def may_leave_its_domain(call: Node) -> bool:
    """Whether Python may raise at this arithmetic on a changing float, where a tensor would not."""
    if not _is_changing(call):
        return False
    if _name(call) == "truediv":
        return isinstance(call.args[1], Node)
    is_a_whole_power = _name(call) == "pow" and call.args[1] in range(16)
    return _name(call) in ("pow", "sym_sqrt") and not is_a_whole_power


def pass_floats_as_tensors(module: GraphModule) -> None:
    if carriers := float_carriers(module.graph):
        with _example(carriers[0]).fake_mode:
            for part in graphs_in(module):
                _rewrite(part)


def may_fix_a_float(module: GraphModule) -> bool:
    """Whether tracing may depend on a value that the code does not show. Ask once floats are tensors."""
    items = [item for carrier in float_carriers(module.graph) for item in carrier.users]
    return not all(_is_changing(item) and len(item.users) == 1 for item in items)


def _rewrite(module: GraphModule) -> None:
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    graph, tensors = module.graph, dict[Any, Node]()  # for each float, the same as an fp64 tensor
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        floats = _changing_inputs(node)
        if _is_changing(node) and not floats:
            # torch turns this product back into the input. It fixes a float that is in no such op.
            place = first_call if node.op == "placeholder" else node.next
            one = _insert(place, torch.ones, (), dtype=torch.float64, device="cpu")
            tensors[node] = _insert(place, operator.mul, one, node)
        elif would_be_fixed(node):  # torch would try to go on with a symbol, and fails for some ops
            for number in floats:
                node.replace_input_with(number, guard_scalar(_example(number)))
        elif floats and all(number in tensors for number in floats):
            _convert(node, tensors)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and isinstance(_example(node), py_sym_types):
            graph.erase_node(node)
    module.recompile()


def _convert(node: Node, tensors: dict[Any, Node]) -> None:
    name, result, number = _name(node), _example(node), _changing_inputs(node)[0]

    def as_tensor(value: Any) -> Node:
        return tensors.get(value) or _insert(node, torch.full_like, tensors[number], value)

    def give_tensors(dtype: torch.dtype) -> None:
        def operand(value: Any) -> Any:
            # A clamp's bounds are both tensors or both numbers.
            is_bound = name in _CLAMPS and isinstance(_example(value), (int, float, *py_sym_types))
            if is_bound or (isinstance(value, Node) and value in tensors):
                return _insert(node, Tensor.to, as_tensor(value), result.device, dtype)
            return value

        node.args = tuple(map(operand, node.args))
        node.kwargs = {key: operand(value) for key, value in node.kwargs.items()}

    if isinstance(result, torch.SymFloat):
        tensors[node] = _insert(node, _ON_FLOATS[name], *map(as_tensor, node.args))
        if may_leave_its_domain(node):
            is_finite = _insert(node, operator.lt, _insert(node, torch.abs, tensors[node]), torch.inf)
            _insert(node, torch._assert_async, is_finite, "arithmetic on a Python float has no finite result")
    elif not isinstance(result, Tensor):
        return
    elif name in _FILLS:
        node.replace_input_with(number, 1.0)  # type: ignore[arg-type]
        _follow(node, operator.mul, _insert(node, Tensor.to, tensors[number], result.device, result.dtype))
    elif name in _COMPARISONS:
        other = next(x for x in map(_example, node.all_input_nodes) if isinstance(x, Tensor))
        give_tensors(torch.result_type(other, 1.0))
    elif name in _ARITHMETIC:
        give_tensors(wide := torch.promote_types(result.dtype, torch.float32))
        _move_alpha(node)
        if wide != result.dtype:  # our operand wins the promotion, unless the other has dimensions
            _follow(node, Tensor.to, result.dtype)
    elif name in _CLAMPS | _CHOICES:
        give_tensors(result.dtype)


def _move_alpha(node: Node) -> None:
    """`add(x, y, alpha=a)` is `add(x, y * a)`."""
    if isinstance(_example(alpha := node.kwargs.get("alpha")), Tensor):
        operands = [*node.args, *(node.kwargs[key] for key in ("input", "other") if key in node.kwargs)]
        node.args, node.kwargs = (operands[0], _insert(node, operator.mul, operands[1], alpha)), {}


def _insert(before: Node, function: Callable[..., Any], *args: Any, **constants: Any) -> Node:
    with before.graph.inserting_before(before):
        if function is Tensor.to:
            node = before.graph.call_method("to", args)
        else:
            node = before.graph.call_function(function, args, constants)
    examples: Any = map_arg(args, _example)
    node.meta.update(example_value=function(*examples, **constants), stack_trace=before.stack_trace)
    return node


def _follow(node: Node, function: Callable[..., Any], argument: Any) -> None:
    """Those who used the node now use `function(node, argument)`."""
    follower = _insert(node.next, function, node, argument)
    node.replace_all_uses_with(follower, lambda user: user is not follower)


def float_carriers(graph: Graph) -> list[Node]:
    """The inputs through which Dynamo passes floats, even those that it has fixed since."""

    def is_carrier(node: Node) -> bool:
        number = getattr(_example(node), "item_memo", None)
        return isinstance(number, torch.SymFloat) and str(number.node._expr).startswith("zf")

    return list(filter(is_carrier, graph.find_nodes(op="placeholder")))


def _changing_inputs(node: Node) -> list[Node]:
    return list(filter(_is_changing, node.all_input_nodes))


def _is_changing(node: Node) -> bool:
    """Not a float that was read from a tensor, nor one that was worked out from sizes."""
    example = _example(node)
    return isinstance(example, torch.SymFloat) and any(
        symbol.name.startswith("zf") for symbol in example.node.expr.free_symbols
    )


def _example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_torchs_own(call: Node) -> bool:
    """Python's operators count too. Anybody else's op does not, whatever it is called."""
    return call.op == "call_method" or getattr(call.target, "__module__", None) in _STOCK_MODULES


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target)).strip("_") if is_torchs_own(node) else ""
