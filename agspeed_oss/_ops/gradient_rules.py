"""Swaps the ops of csrc/gradient_rules.cpp into a Dynamo graph.

This has to precede AOTAutograd: once autograd has chosen a derivative, no decomposition can change it.
A swap keeps the values, dtype and strides of the result. Where that is in doubt, the node stays as it is.
"""

from __future__ import annotations

import inspect
import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from agspeed_oss import _torch

aten = torch.ops.aten

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def swap_in_gradient_rules(graph_module: fx.GraphModule) -> list[str]:
    """Rewrites `graph_module` in place, and returns the name of the rule at each site that changed."""
    graph = graph_module.graph
    if _torch.opens_transform(graph):
        return []
    aliases = _Aliases(graph)
    swapped: dict[fx.Node, str] = {}
    for node in list(graph.nodes):
        if swap := _match(node, aliases):
            node.op, node.target = "call_function", getattr(torch.ops.agspeed, swap.rule).default
            node.args, node.kwargs = swap.args, {}
            swapped[node] = swap.rule
            if swap.absorbs is not None:
                graph.erase_node(swap.absorbs)
                del swapped[swap.absorbs]
    if swapped:
        graph_module.recompile()
    return [*swapped.values(), *_swap_in_checkpoints(graph_module)]


class _Swap(NamedTuple):
    """The call to `torch.ops.agspeed.<rule>` that a node becomes, and an earlier swap that it takes over."""

    rule: str
    args: tuple[Any, ...]
    absorbs: fx.Node | None = None


class _Aliases:
    """Which nodes hold the same memory, as their example values show."""

    def __init__(self, graph: fx.Graph) -> None:
        self._holders: dict[torch.UntypedStorage, list[fx.Node]] = defaultdict(list)
        for node in graph.nodes:
            value = _example(node)
            for item in value if isinstance(value, (tuple, list)) else (value,):
                if _torch.is_fake(item) and item.layout == torch.strided:
                    self._holders[item.untyped_storage()].append(node)

    def of(self, node: fx.Node) -> list[fx.Node]:
        """Every node that shares memory with `node`, itself included, in graph order."""
        return self._holders[_example(node).untyped_storage()]


# A pattern takes the node and the graph's aliases, and then the call's arguments under torch's names.


def _silu(node: fx.Node, aliases: _Aliases, input: fx.Node, inplace: bool = False) -> _Swap | None:
    if inplace:
        # The write can be dropped only if nothing could see it: the memory is new, and ours alone.
        is_new = input.op in ("call_function", "call_method") and aliases.of(input)[0] is input
        if not (is_new and len(input.users) == 1):
            return None
    return _Swap("silu", (input,))


def _swiglu(node: fx.Node, aliases: _Aliases, input: object, other: object) -> _Swap | None:
    for silu, up in ((input, other), (other, input)):
        if not (isinstance(silu, fx.Node) and isinstance(up, fx.Node)):
            continue
        if silu.target is not torch.ops.agspeed.silu.default or len(silu.users) != 1 or up is silu:
            continue
        (gate,) = silu.all_input_nodes
        activation, factor = _example(silu), _example(up)
        if (
            _is_plain(factor)
            and factor.dtype == activation.dtype
            and factor.device == activation.device
            and statically_known_true(sym_eq(factor.shape, activation.shape))
            # A product takes the layout of its first operand, and the rule puts the activation first.
            and statically_known_true(sym_eq(_example(node).stride(), activation.stride()))
            and not _may_write_between(silu, node, aliases.of(gate))
        ):
            return _Swap("swiglu", (gate, up), absorbs=silu)
    return None


def _gelu(node: fx.Node, aliases: _Aliases, input: fx.Node, approximate: str = "none") -> _Swap | None:
    return _Swap("gelu", (input, approximate))


def _rms_norm(
    node: fx.Node,
    aliases: _Aliases,
    input: fx.Node,
    normalized_shape: Any,
    weight: Any = None,
    eps: Any = None,
) -> _Swap | None:
    result = _example(node)
    if not result.is_contiguous():  # The rule's result always is; eager's can be channels-last.
        return None
    if result.dtype != _example(input).dtype:
        # CUDA's autocast runs this op in fp32, and it knows nothing of ours.
        with node.graph.inserting_before(node):
            input = node.graph.call_method("to", (input, result.dtype))
        input.meta.update(node.meta)
    return _Swap("rms_norm", (input, normalized_shape, weight, eps))


# Each pattern, with the targets that Dynamo may record for it. A string is a tensor method.
_SPELLINGS: dict[Callable[..., _Swap | None], tuple[object, ...]] = {
    _silu: (F.silu, aten.silu, aten.silu.default),
    _swiglu: (operator.mul, torch.mul, torch.multiply, aten.mul, aten.mul.Tensor, "mul", "multiply"),
    _gelu: (F.gelu, aten.gelu, aten.gelu.default),
    _rms_norm: (F.rms_norm, torch.rms_norm, aten.rms_norm, aten.rms_norm.default),
}
_PATTERNS = {target: pattern for pattern, targets in _SPELLINGS.items() for target in targets}


def _match(node: fx.Node, aliases: _Aliases) -> _Swap | None:
    pattern = _PATTERNS.get(node.target) if node.op in ("call_function", "call_method") else None
    if pattern is None or not (_is_plain(_example(node)) and _example(node).requires_grad):
        return None
    operands = map(_example, node.all_input_nodes)
    if not all(_is_plain(value) for value in operands if value is None or isinstance(value, torch.Tensor)):
        return None
    try:
        inspect.signature(pattern).bind(node, aliases, *node.args, **node.kwargs)
    except TypeError:  # An argument that the rule has no equivalent for, such as `out`.
        return None
    return pattern(node, aliases, *node.args, **node.kwargs)


def _swap_in_checkpoints(graph_module: fx.GraphModule) -> list[str]:
    names = []
    for node in graph_module.graph.nodes:
        if node.op == "call_function" and node.target.__name__ == "tag_activation_checkpoint":
            names += swap_in_gradient_rules(getattr(graph_module, node.args[0].target))
    return names


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_plain(value: Any) -> bool:
    return _torch.is_plain_example(value) and value.dtype in _DTYPES


def _may_write_between(first: fx.Node, last: fx.Node, holders: list[fx.Node]) -> bool:
    """Whether a node between two others is handed the memory of `holders`, other than to index it."""
    node = first.next
    while node is not last:
        if node.target is not operator.getitem and any(used in holders for used in node.all_input_nodes):
            return True
        node = node.next
    return False
