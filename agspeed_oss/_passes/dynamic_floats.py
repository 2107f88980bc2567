"""Passes a Python float that changes between calls as a tensor, to the ops that can take one.

Autograd's formulas would otherwise specialize on its value, at the price of a compilation for each.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg
from torch.types import py_sym_types

from agspeed_oss._torch.compat.graphs import example_of, graphs_in
from agspeed_oss._torch.dynamo import dynamic_floats as dynamic


def pass_floats_as_tensors(module: GraphModule) -> None:
    if carriers := dynamic.float_carriers(module.graph):
        with example_of(carriers[0]).fake_mode:
            for part in graphs_in(module):
                _rewrite(part)


def _rewrite(module: GraphModule) -> None:
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    graph, tensors = module.graph, dict[Any, Node]()  # for each float, the same as an fp64 tensor
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in list(graph.nodes):
        floats = dynamic.dynamic_inputs(node)
        if dynamic.is_dynamic(node) and not floats:
            # torch turns this product back into the input. It specializes a float that is in no such op.
            place = first_call if node.op == "placeholder" else node.next
            one = _insert(place, torch.ones, (), dtype=torch.float64, device="cpu")
            tensors[node] = _insert(place, operator.mul, one, node)
        elif dynamic.must_specialize(node):  # torch would try to go on with a symbol, and fails for some ops
            for number in floats:
                node.replace_input_with(number, guard_scalar(example_of(number)))
        elif floats and all(number in tensors for number in floats):
            _convert(node, tensors)
    for node in reversed(graph.nodes):
        if node.op == "call_function" and not node.users and isinstance(example_of(node), py_sym_types):
            graph.erase_node(node)
    module.recompile()


def _convert(node: Node, tensors: dict[Any, Node]) -> None:
    name, result, number = dynamic.bare_name(node), example_of(node), dynamic.dynamic_inputs(node)[0]

    def as_tensor(value: Any) -> Node:
        return tensors.get(value) or _insert(node, torch.full_like, tensors[number], value)

    def beside_result(tensor: Node, dtype: torch.dtype) -> Node:
        """Its memory is not pinned, so it has been read when the copy returns, and the host need not wait."""
        return _insert(node, Tensor.to, tensor, result.device, dtype, non_blocking=True)

    def give_tensors(dtype: torch.dtype) -> None:
        def operand(value: Any) -> Any:
            # A clamp's bounds are both tensors or both numbers.
            is_bound = name in dynamic.CLAMPS and isinstance(example_of(value), (int, float, *py_sym_types))
            if is_bound or (isinstance(value, Node) and value in tensors):
                return beside_result(as_tensor(value), dtype)
            return value

        node.args = tuple(map(operand, node.args))
        node.kwargs = {key: operand(value) for key, value in node.kwargs.items()}

    if isinstance(result, torch.SymFloat):
        tensors[node] = _insert(node, dynamic.ON_FLOATS[name], *map(as_tensor, node.args))
        if dynamic.may_leave_its_domain(node):
            is_finite = _insert(node, operator.lt, _insert(node, torch.abs, tensors[node]), torch.inf)
            _insert(node, torch._assert_async, is_finite, "arithmetic on a Python float has no finite result")
    elif not isinstance(result, Tensor):
        return
    elif name in dynamic.FILLS:
        node.replace_input_with(number, 1.0)  # type: ignore[arg-type]
        _follow(node, operator.mul, beside_result(tensors[number], result.dtype))
    elif name in dynamic.COMPARISONS:
        other = next(x for x in map(example_of, node.all_input_nodes) if isinstance(x, Tensor))
        give_tensors(torch.result_type(other, 1.0))
    elif name in dynamic.ARITHMETIC:
        give_tensors(wide := torch.promote_types(result.dtype, torch.float32))
        _move_alpha(node)
        if wide != result.dtype:  # our operand wins the promotion, unless the other has dimensions
            _follow(node, Tensor.to, result.dtype)
    elif name in dynamic.CLAMPS | dynamic.CHOICES:
        give_tensors(result.dtype)


def _move_alpha(node: Node) -> None:
    """`add(x, y, alpha=a)` is `add(x, y * a)`."""
    if isinstance(example_of(alpha := node.kwargs.get("alpha")), Tensor):
        operands = [*node.args, *(node.kwargs[key] for key in ("input", "other") if key in node.kwargs)]
        node.args, node.kwargs = (operands[0], _insert(node, operator.mul, operands[1], alpha)), {}


def _insert(before: Node, function: Callable[..., Any], *args: Any, **constants: Any) -> Node:
    with before.graph.inserting_before(before):
        if function is Tensor.to:
            node = before.graph.call_method("to", args, constants)
        else:
            node = before.graph.call_function(function, args, constants)
    examples: Any = map_arg(args, example_of)
    node.meta.update(example_value=function(*examples, **constants), stack_trace=before.stack_trace)
    return node


def _follow(node: Node, function: Callable[..., Any], argument: Any) -> None:
    """Makes the node's users use `function(node, argument)`."""
    follower = _insert(node.next, function, node, argument)
    node.replace_all_uses_with(follower, lambda user: user is not follower)
