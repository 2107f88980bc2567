"""Python floats that change between calls, such as a temperature.

Dynamo passes one in as a tensor, and calls `item()`. Autograd's formulas would then fix its value, at the
price of a compilation for each. So the ops that can take a tensor in its place are given one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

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


def would_be_fixed(call: Node) -> bool:
    """Whether the node, which is being traced, needs the very value of a changing float."""
    return (
        call.op in ("call_function", "call_method")
        and any(map(_is_changing, call.all_input_nodes))
        and _name(call) not in (*_ON_FLOATS, *_ON_TENSORS, "tag_activation_checkpoint")
    )


def pass_floats_as_tensors(module: GraphModule) -> None:
    """Afterwards the graph's code shows each value that it depends on, which a cache needs."""
    tensors = {}
    for item in module.graph.find_nodes(op="call_method", target="item"):
        if _is_changing(item) and (source := item.all_input_nodes[0]).op == "placeholder":
            # torch turns this product back into the input. It fixes a float that is in no such op.
            one = _insert(item, torch.ones_like, source)
            tensors[item] = _insert(item.next, operator.mul, one, item)
    if tensors:
        _Rewrite(module, tensors).run()


class _Rewrite:
    def __init__(self, module: GraphModule, tensors: dict[Node, Node]) -> None:
        self._module = module
        self._given = dict(tensors)
        self._tensors = tensors  # for each float, the same as an fp64 tensor

    def run(self) -> None:
        graph = self._module.graph
        for node in list(graph.nodes):
            if node not in self._given.values() and not self._tensors.keys().isdisjoint(node.all_input_nodes):
                self._convert(node)
        for node in reversed(graph.nodes):
            if (
                node.op == "call_function"
                and not node.users
                and isinstance(_example(node), torch.types.py_sym_types)
            ):
                graph.erase_node(node)
        for number, tensor in self._given.items():
            if others := [user for user in number.users if user is not tensor]:
                value = torch.fx.experimental.symbolic_shapes.guard_scalar(_example(number))
                for user in others:
                    user.replace_input_with(number, value)  # type: ignore[arg-type]
        self._module.recompile()

    def _convert(self, node: Node) -> None:
        name, result = _name(node), _example(node)
        if name == "tag_activation_checkpoint":
            self._convert_checkpoint(node)
        elif any(_is_changing(source) and source not in self._tensors for source in node.all_input_nodes):
            return
        elif isinstance(result, torch.SymFloat) and name in _ON_FLOATS:
            like = next(self._tensors[source] for source in node.all_input_nodes if source in self._tensors)
            operands = (self._tensors.get(x) or _filled(node, like, x) for x in node.args)  # type: ignore[arg-type]
            self._tensors[node] = _insert(node, _ON_FLOATS[name], *operands)
        elif not isinstance(result, Tensor):
            return
        elif name in _COMPARISONS:
            other = next(x for x in map(_example, node.all_input_nodes) if isinstance(x, Tensor))
            self._give_tensors(node, torch.result_type(other, 1.0))
        elif not result.is_floating_point() or node.kwargs.get("requires_grad"):
            return
        elif name in _FILLS:
            self._convert_fill(node)
        elif name in _ARITHMETIC:
            self._move_alpha(node)
            self._give_tensors(node, torch.promote_types(result.dtype, torch.float32))
            if result.dtype.itemsize < 4:  # our operand wins the promotion, unless the other has dimensions
                _follow(node, Tensor.to, result.dtype)
        elif name in _CLAMPS | _CHOICES:
            self._give_tensors(node, result.dtype)

    def _give_tensors(self, node: Node, dtype: torch.dtype) -> None:
        def operand(value: Any) -> Any:
            if isinstance(value, Node) and value in self._tensors:
                return _insert(node, Tensor.to, self._tensors[value], _example(node).device, dtype)
            is_number = isinstance(_example(value), int | float | torch.SymInt)
            if is_number and _name(node) in _CLAMPS:  # its bounds are both tensors or both numbers
                return _insert(
                    node,
                    Tensor.to,
                    _filled(node, next(iter(self._given.values())), value),
                    _example(node).device,
                    dtype,
                )
            return value

        node.args = tuple(map(operand, node.args))
        node.kwargs = {name: operand(value) for name, value in node.kwargs.items()}

    def _move_alpha(self, node: Node) -> None:
        """`add(x, y, alpha=a)` is `add(x, y * a)`."""
        if "alpha" not in node.kwargs:
            return
        arguments = [*node.args, *(node.kwargs[name] for name in ("input", "other") if name in node.kwargs)]
        alpha, result = node.kwargs["alpha"], _example(node)
        other: Any = self._tensors.get(arguments[1], arguments[1])  # type: ignore[arg-type]
        if isinstance(alpha, Node) and alpha in self._tensors:
            alpha = _insert(node, Tensor.to, self._tensors[alpha], result.device, result.dtype)
            node.args, node.kwargs = (arguments[0], _insert(node, operator.mul, other, alpha)), {}

    def _convert_fill(self, node: Node) -> None:
        filling = node.kwargs.get("fill_value") or (node.args and node.args[-1])
        if isinstance(filling, Node) and filling in self._tensors:
            node.replace_input_with(filling, 1.0)  # type: ignore[arg-type]
            result = _example(node)
            _follow(
                node,
                operator.mul,
                _insert(node, Tensor.to, self._tensors[filling], result.device, result.dtype),
            )

    def _convert_checkpoint(self, node: Node) -> None:
        body = self._module.get_submodule(node.args[0].target)  # type: ignore[union-attr, arg-type]
        assert isinstance(body, GraphModule)
        tensors = {}
        for position, number in enumerate(body.graph.find_nodes(op="placeholder"), 1):
            if (tensor := self._tensors.get(node.args[position])) is not None:  # type: ignore[arg-type]
                node.update_arg(position, tensor)
                with body.graph.inserting_before(number):
                    tensors[number] = body.graph.placeholder(f"{number.name}_as_tensor")
                tensors[number].meta["example_value"] = _example(tensor)
        _Rewrite(body, dict(tensors)).run()
        for number in tensors:
            body.graph.erase_node(number)
        body.recompile()


def _insert(before: Node, function: Callable[..., Any], *args: Any) -> Node:
    with before.graph.inserting_before(before):
        if function is Tensor.to:
            node = before.graph.call_method("to", args)
        else:
            node = before.graph.call_function(function, args)
    examples: Any = map_arg(args, _example)
    node.meta.update(example_value=function(*examples), stack_trace=before.meta.get("stack_trace"))
    return node


def _follow(node: Node, function: Callable[..., Any], argument: Any) -> None:
    """Those who used the node now use `function(node, argument)`."""
    follower = _insert(node.next, function, node, argument)
    node.replace_all_uses_with(follower, lambda user: user is not follower)


def _filled(before: Node, like: Node, number: Any) -> Node:
    return _insert(before, torch.full_like, like, number)


def _is_changing(node: Node) -> bool:
    """Not a float that was read from a tensor, nor one that was worked out from sizes."""
    example = _example(node)
    return isinstance(example, torch.SymFloat) and any(
        symbol.name.startswith("zf") for symbol in example.node.expr.free_symbols
    )


def _example(value: Any) -> Any:
    return value.meta.get("example_value") if isinstance(value, Node) else value


def _name(node: Node) -> str:
    """Empty for anybody's op but torch's and Python's own, whatever it is called."""
    if node.op == "call_method":
        return str(node.target).strip("_")
    is_stock = getattr(node.target, "__module__", None) in (
        "torch",
        "_operator",
        "builtins",
        "torch.ops.higher_order",
    )
    return getattr(node.target, "__name__", "").strip("_") if is_stock else ""
