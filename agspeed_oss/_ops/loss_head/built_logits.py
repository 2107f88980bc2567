"""Makes the logits the only tensor of their size in a linear layer with a softmax loss.

Backward recomputes the log-probabilities. The gradient of the logits is, apart from one sum per row,
elementwise in the classes, and only GEMMs read it. So each chunk of it is made, used and
freed before the next.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils.checkpoint import CheckpointPolicy

from agspeed_oss import _torch
from agspeed_oss._compiler.target import target_of

from ..result_gradients import gradient_of_result

aten = torch.ops.aten

CHUNK_BYTES = 16 << 20
MOST_CHUNKS = 16
CHAINED_ON_A_GPU = 4  # GEMMs that add to one result, which spares memory; more would round too often
CLASS_UNIT = 64

_SOFTMAX = aten._log_softmax_backward_data.default
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.expand.default, aten.slice_backward.default)
_COPIES = (aten._to_copy.default, aten.clone.default, aten.detach.default, aten.alias.default)


def recompute_log_probabilities(joint: Graph) -> None:
    """Recomputes log-probabilities in backward from the logits, which are written anyway."""
    for backward in joint.find_nodes(op="call_function", target=_SOFTMAX):
        node: Any = backward.args[1]
        while node.target in (aten.sub.Tensor, *_COPIES) and "recompute" not in node.meta:
            node.meta.update(recompute=CheckpointPolicy.MUST_RECOMPUTE, ac_graph_id=0)
            if node.target is aten.sub.Tensor and getattr(node.args[1], "target", None) is aten.amax.default:
                break  # the first step of our decomposition
            node = node.args[0]


def chunk_loss_heads(backward: GraphModule) -> GraphModule:
    gemms = backward.graph.find_nodes(op="call_function", target=aten.mm.default)
    for gradient in dict.fromkeys(node.args[0] for node in gemms):
        assert isinstance(gradient, Node)
        example, uses = gradient.meta["val"], _uses(gradient)
        size = _torch.example_size_of(example.numel()) * example.element_size()
        is_large = isinstance(example.shape[1], int) and size >= 3 * CHUNK_BYTES
        if is_large and uses and _follows_softmax(gradient):
            _chunk(gradient, uses, min(size // CHUNK_BYTES, MOST_CHUNKS))
            backward.graph.eliminate_dead_code()
    return backward


def _classes(node: Any) -> Any:
    example = node.meta.get("val") if isinstance(node, Node) else None
    return example.shape[-1] if isinstance(example, torch.Tensor) and example.dim() else None


def _spans(source: Node, classes: int) -> bool:
    return isinstance(_classes(source), int) and _classes(source) == classes


def _is_by_class(node: Node) -> bool:
    """Whether each class of the result needs only that class of the operands."""
    target: Any = node.target
    last = (-1, node.meta["val"].dim() - 1)
    if target in _RESHAPES:
        keeps_order = target is not aten.slice_backward.default or node.args[2] not in last
        return keeps_order and _spans(node.all_input_nodes[0], _classes(node))
    if target is _SOFTMAX:
        return node.args[2] in last and node.meta["val"].element_size() <= 4
    return target in (*_COPIES, gradient_of_result) or torch.Tag.pointwise in getattr(target, "tags", ())


def _follows_softmax(node: Node) -> bool:
    seen, pending = {node}, [node]
    while pending:
        if _is_by_class(current := pending.pop()):
            if current.target is _SOFTMAX:
                return True
            sources = {source for source in current.all_input_nodes if _spans(source, _classes(node))} - seen
            seen |= sources
            pending += sources
    return False


def _uses(gradient: Node) -> list[Node]:
    """Returns the GEMMs and sums that read the gradient, or nothing if any other op does."""
    uses = []
    for user in gradient.users:
        left, readers = (user, [*user.users]) if user.target is aten.t.default else (gradient, [user])
        for reader in readers:
            target, args = reader.target, reader.args
            is_gemm = target is aten.mm.default and args[0] is left and args[1] is not left
            is_bias = left is gradient and target is aten.sum.dim_IntList and args[1:] == ([0], True)
            if not (is_gemm or is_bias):
                return []
            uses.append(reader)
    return uses


def _chunk(gradient: Node, uses: list[Node], count: int) -> None:
    classes, anchor = _classes(gradient), max(uses)
    width = -(-classes // (count * CLASS_UNIT)) * CLASS_UNIT
    waiting = [user for use in uses for user in use.users if user < anchor]

    def call(op: Any, *args: Any, **kwargs: Any) -> Node:
        return _torch.insert(anchor, op, *args, **kwargs)

    row_sums: dict[Node, Node] = {}
    pieces: dict[Node, list[Node]] = {use: [] for use in uses}
    chained = 1 if target_of(gradient.meta["val"].device).is_host else CHAINED_ON_A_GPU
    for number, start in enumerate(range(0, classes, width)):
        end = min(start + width, classes)
        chunk = _Slicer(call, classes, start, end, row_sums)(gradient)
        for use, found in pieces.items():
            if use.target is not aten.mm.default:
                found.append(call(use.target, chunk, *use.args[1:]))
            elif use.args[0] is gradient:
                rows = call(aten.slice.Tensor, use.args[1], 0, start, end)
                op, *so_far = (aten.addmm.default, found.pop()) if number % chained else (use.target,)
                found.append(call(op, *so_far, chunk, rows))
            else:
                found.append(call(use.target, call(aten.t.default, chunk), use.args[1]))

    for use, found in pieces.items():
        if use.target is aten.mm.default and use.args[0] is gradient:
            dtype = use.meta["val"].dtype
            whole = call(aten.sum.dim_IntList, call(aten.stack.default, found), [0], dtype=dtype)
        else:
            whole = call(aten.cat.default, found, int(use.target is not aten.mm.default))
        use.replace_all_uses_with(whole)
    _move_after(anchor, waiting)


def _move_after(anchor: Node, users: list[Node]) -> None:
    """Moves the nodes, and those before the anchor that depend on them."""
    moved = set(users)
    for node in anchor.graph.nodes:
        if node < anchor and not moved.isdisjoint(node.all_input_nodes):
            moved.add(node)
    for node in sorted(moved, reverse=True):
        anchor.append(node)


@dataclass
class _Slicer:
    """Computes a range of a node's classes."""

    _call: Callable[..., Node]
    _classes: int
    _start: int
    _end: int
    _row_sums: dict[Node, Node]
    _done: dict[Node, Node] = field(default_factory=dict)

    def __call__(self, node: Node) -> Node:
        if not _spans(node, self._classes):
            return node
        if node not in self._done:
            self._done[node] = self._slice(node)
        return self._done[node]

    def _slice(self, node: Node) -> Node:
        call, args = self._call, list[Any](node.args)
        if not _is_by_class(node):
            return call(aten.slice.Tensor, node, -1, self._start, self._end)
        if node.target in _RESHAPES:
            return call(node.target, self(args[0]), [*args[1][:-1], self._end - self._start], *args[2:])
        if node.target is not _SOFTMAX:
            return call(node.target, *map_arg(args, self), **map_arg(node.kwargs, self))
        if node not in self._row_sums:
            self._row_sums[node] = call(aten.sum.dim_IntList, args[0], [-1], True, dtype=torch.float32)
        grad, logarithm = (call(aten._to_copy.default, self(arg), dtype=torch.float32) for arg in args[:2])
        share = call(aten.mul.Tensor, call(aten.exp.default, logarithm), self._row_sums[node])
        return call(aten._to_copy.default, call(aten.sub.Tensor, grad, share), dtype=node.meta["val"].dtype)
