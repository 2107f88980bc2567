"""Finds the elements of each tensor in forward that can reach a result.

An op without a rule needs all of its operands. One with a rule may come to compute on other numbers than
eager's in its dead rows. So only ops whose value and derivative are finite for any modest operand have one:
backward multiplies those rows by a gradient of zero.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from agspeed_oss import _torch
from agspeed_oss._ops.attention.cpu import flash
from agspeed_oss._ops.attention.op import attention
from agspeed_oss._ops.loss_head.op import loss_head
from agspeed_oss._ops.rng import is_rng_op

from ..cse import computation_of, is_pure
from .regions import Region, along, moved, shape_of

aten = torch.ops.aten

Live = frozenset[Region] | None  # their union, or None for everything
Needs = Iterable[tuple[Any, Live]]  # of an op's operands; it needs all of one that is not listed

MOST_REGIONS = 6
LEAST_EPSILON = 1e-20  # under a square root, whose derivative has its power of -1.5

GEMMS = {aten.mm.default: 0, aten.addmm.default: 1}  # and where each has its left operand
RESHAPES = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze, aten.detach, aten.alias)
PERMUTES = (aten.t, aten.transpose, aten.permute)
_ELEMENTWISE = (
    *(aten.clone, aten._to_copy, aten.expand),
    *(aten.add, aten.sub, aten.neg, aten.abs, aten.clamp, aten.clamp_min),
    *(aten.relu, aten.leaky_relu, aten.gelu, aten.silu, aten.mish, aten.sigmoid, aten.tanh, aten.erf),
)
_READ_NO_ELEMENT = (aten.sym_size, aten.sym_stride, aten.sym_numel, aten.zeros_like, aten.ones_like)
_READ_STORAGE = (aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter)  # beside their operand too
_COSTLY = (aten.mm, aten.addmm, aten.bmm, aten.convolution)


# The masks


@dataclass(frozen=True)
class Attended:
    """The keys to which an additive mask lets some query attend."""

    bias: Node
    is_causal: bool


@dataclass(frozen=True)
class Picked:
    """What an indexing op takes from the first `dims` dimensions of its operand."""

    indexing: Any
    dims: int


@dataclass(frozen=True)
class Compared:
    """Where `relation(operand, number)` holds."""

    operand: Node
    relation: Any
    number: int


class Liveness:
    def __init__(self, joint: Graph, results: Iterable[object]) -> None:
        calls = [node for node in joint.nodes if node.op == "call_function"]
        effects = [node for node in calls if is_rng_op(node) or node.is_impure(impure_random=False)]
        windows = (n for n in calls if packet_of(n) in _READ_STORAGE and not _torch.is_in_backward(n))
        whole = (*results, *effects, *(_torch.memory_owner(node.args[0]) for node in windows))
        self.live: dict[Node, Live] = {node: None for node in whole if isinstance(node, Node)}
        self.modelled: set[Node] = set()
        self._early: dict[Node, Node] = {}
        self._first: dict[Hashable, Node] = {}
        for node in joint.nodes:
            if node.op != "output" and not _torch.is_in_backward(node):
                self._number(node)
        for node in reversed(joint.nodes):
            if node in self.live:
                self._visit(node)

    def early(self, node: Node) -> Any:
        """Returns the first node that equals this one, or None if it cannot be moved ahead of the layers."""
        return self._early.get(node)

    def _number(self, node: Node) -> None:
        """Checkpointed layers each convert the mask anew, and CSE leaves those copies apart."""
        if node.op != "call_function" or _torch.is_symbolic(node.meta.get("val")):
            is_cheap = node.op != "call_function" or not node.is_impure()
        else:
            is_cheap = is_pure(node) and packet_of(node) not in _COSTLY
        if is_cheap and all(source in self._early for source in node.all_input_nodes):
            self._early[node] = self._first.setdefault(computation_of(node, self._early.__getitem__), node)

    def _visit(self, node: Node) -> None:
        op: Any = node.args[0] if node.target is operator.getitem else node
        rule = _RULES.get(packet_of(op)) if _is_roomy(node) else None
        needs = [*rule(self, op, node, self.live[node])] if rule else []
        if needs:
            self.modelled.add(node)
        else:
            op, needs = node, [(node.args[0], frozenset())] if packet_of(node) in _READ_NO_ELEMENT else []
        unlisted = list[Any]()
        torch.fx.map_arg((op.args, op.kwargs), unlisted.append)
        for operand, live in needs:
            if isinstance(operand, Node):
                unlisted.remove(operand)
                self._need(operand, live)
        for operand in unlisted:
            self._need(operand, None)

    def _need(self, node: Node, more: Live) -> None:
        known = self.live.get(node, frozenset())
        is_few = known is not None and more is not None and len(known | more) <= MOST_REGIONS
        self.live[node] = known | more if is_few else None  # type: ignore[operator]


def packet_of(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _is_roomy(node: Node) -> bool:
    """In fp16, the statistics of a constant row overflow."""
    return getattr(node.meta.get("val"), "dtype", None) in (torch.float32, torch.bfloat16)


# A rule gets the op, the result that is asked about, and what is live in that.

Rule = Callable[[Liveness, Any, Node, Live], Needs]
_RULES: dict[Any, Rule] = {}


def _rule(*ops: Any) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys((getattr(op, "overloadpacket", op) for op in ops), rule))
        return rule

    return register


def _through(result: Node, live: Live, operand: Any, dims: Mapping[int, int] | None = None) -> Live:
    """`dims` maps the result's dimensions to the operand's. By default they align as in broadcasting."""
    if not live or not isinstance(operand, Node) or not torch.is_tensor(operand.meta.get("val")):
        return None
    shape, new_shape = shape_of(result), shape_of(operand)
    if dims is None:
        dims = {len(shape) - len(new_shape) + dim: dim for dim in range(len(new_shape))}
    regions = [moved(region, shape, new_shape, dims) for region in live]
    return None if None in regions else frozenset(filter(None, regions))


def _rank(node: Node) -> int:
    return node.meta["val"].dim()


def _all_but(operand: Node, result: Node, dims: Iterable[int]) -> dict[int, int]:
    """Maps the other dimensions, whether the op keeps these or drops them."""
    mixed = {dim % max(_rank(operand), 1) for dim in dims}
    others = [dim for dim in range(_rank(operand)) if dim not in mixed]
    return dict(zip(others, others, strict=True) if _rank(result) == _rank(operand) else enumerate(others))


def _argument(op: Node, position: int, name: str, default: Any = None) -> Any:
    return op.args[position] if position < len(op.args) else op.kwargs.get(name, default)


def _is_first(op: Node, result: Node) -> bool:
    return result is op or result.args[1:] == (0,)


@_rule(*RESHAPES)
def _reshape(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    return [(op.args[0], live)] if _is_roomy(op.args[0]) and op.target is not aten.view.dtype else []


@_rule(*PERMUTES)
def _permute(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    order = [*range(rank := _rank(op))]
    if packet_of(op) is aten.permute:
        order = [dim % rank for dim in op.args[1]]
    elif rank > 1:
        first, second = op.args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    return [(op.args[0], _through(result, live, op.args[0], dict(enumerate(order))))]


@_rule(*_ELEMENTWISE)
def _elementwise(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    return [(operand, _through(result, live, operand)) for operand in op.args]


@_rule(aten.div)
def _divide(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    return [] if op.args[1] == 0 else [(op.args[0], _through(result, live, op.args[0]))]


@_rule(aten.pow)
def _power(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    return [(op.args[0], _through(result, live, op.args[0]))] if op.args[1] in (2, 3) else []


@_rule(aten.rsqrt)
def _root(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    """It takes the pattern of an RMS norm, whose operand is positive whatever the row holds."""
    total = op.args[0]
    if packet_of(total) is not aten.add or total.kwargs or not all(map(_is_safe_epsilon, total.args[1:])):
        return []
    squares = total.args[0]
    while packet_of(squares) in (aten.mean, aten.sum):
        squares = squares.args[0]
    is_square = squares.target is aten.pow.Tensor_Scalar and squares.args[1] == 2
    return (
        [(total, live)] if is_square or (packet_of(squares) is aten.mul and len({*squares.args}) == 1) else []
    )


def _is_safe_epsilon(value: object) -> bool:
    return isinstance(value, float) and value >= LEAST_EPSILON


@_rule(aten.mul)
def _multiply(graph: Liveness, op: Any, result: Node, live: Live) -> Needs:
    """A product with a mask, as in mean pooling, needs nothing where that is zero."""
    for operand, other in (op.args, op.args[::-1]):
        yield operand, _through(result, live, operand) or _selected(graph, operand, other, aten.ne.Scalar)


@_rule(aten.masked_fill)
def _masked_fill(graph: Liveness, op: Any, result: Node, live: Live) -> Needs:
    operand, mask, _ = op.args
    return [(operand, _through(result, live, operand) or _selected(graph, operand, mask, aten.eq.Scalar))]


def _selected(graph: Liveness, operand: Any, mask: Any, relation: Any) -> Live:
    """Only a mask of integers counts. The gradient of a learned gate needs the rows that it shuts."""
    if not all(isinstance(each, Node) and torch.is_tensor(each.meta.get("val")) for each in (operand, mask)):
        return None
    while packet_of(mask) is aten.expand or (packet_of(mask) is aten._to_copy and _is_roomy(mask)):
        mask = mask.args[0]
    shape, own = shape_of(operand), shape_of(mask)
    dims = {len(shape) - len(own) + dim: size for dim, size in enumerate(own) if size != 1}
    is_integer = not (mask.meta["val"].is_floating_point() or mask.meta["val"].is_complex())
    if not (is_integer and graph.early(mask) and dims and all(d >= 0 and shape[d] == dims[d] for d in dims)):
        return None
    return frozenset([along(Compared(graph.early(mask), relation, 0), shape, dims)])


@_rule(aten.sum, aten.mean)
def _reduce(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    operand, dims = op.args[0], _argument(op, 1, "dim")
    return [(operand, _through(result, live, operand, _all_but(operand, result, dims)))] if dims else []


@_rule(aten.native_layer_norm)
def _layer_norm(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    operand, normalized, *_, epsilon = op.args
    if not (_is_first(op, result) and _is_safe_epsilon(epsilon)):
        return []
    return [(operand, _through(result, live, operand, _all_but(operand, result, range(-len(normalized), 0))))]


@_rule(*GEMMS)
def _gemm(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    if op.target not in GEMMS:
        return []
    left = op.args[GEMMS[op.target]]
    return [(left, _through(result, live, left, {0: 0}))]


@_rule(aten.cat)
def _concatenate(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    for operand in op.args[0]:
        is_alike = _rank(operand) == _rank(result)  # an empty vector may stand for anything
        dims = _all_but(operand, result, [_argument(op, 1, "dim", 0)]) if is_alike else {}
        yield operand, _through(result, live, operand, dims)


@_rule(aten.split, aten.split_with_sizes, aten.unbind)
def _split(_: Liveness, op: Any, result: Node, live: Live) -> Needs:
    dim = _argument(op, 1 if packet_of(op) is aten.unbind else 2, "dim", 0)
    return [(op.args[0], _through(result, live, op.args[0], _all_but(op.args[0], result, [dim])))]


@_rule(aten.select, aten.slice)
def _slice(graph: Liveness, op: Any, result: Node, live: Live) -> Needs:
    operand = op.args[0]
    dim = _argument(op, 1, "dim", 0) % _rank(operand)
    if shape_of(operand) == shape_of(result):
        return [(operand, live)]
    inherited = _through(result, live, operand, _all_but(operand, result, [dim]))
    return [(operand, inherited or _picked(graph, op, dim + 1))]


@_rule(aten.index)
def _index(graph: Liveness, op: Any, result: Node, live: Live) -> Needs:
    operand, indices = op.args
    are_positions = all(each is None or each.meta["val"].dtype is torch.int64 for each in indices)
    return [(operand, _picked(graph, op, len(indices)))] if are_positions else []


def _picked(graph: Liveness, op: Any, dims: int) -> Live:
    """It is worth a mask if it leaves out half of the rows."""
    operand, *settings = op.all_input_nodes
    taken, whole = (math.prod(map(_torch.example_size_of, n.meta["val"].shape)) for n in (op, operand))
    if dims == _rank(operand) or 2 * taken > whole or not all(map(graph.early, settings)):
        return None
    return frozenset([along(Picked(op, dims), shape_of(operand), range(dims))])


@_rule(attention, flash)
def _attention(graph: Liveness, op: Any, result: Node, live: Live) -> Iterator[tuple[Any, Live]]:
    if not _is_first(op, result):
        return
    query, key, value = op.args[:3]
    yield query, _through(result, live, query, {0: 0, 1: 1, 2: 2})
    is_ours = op.target is attention
    bias = op.args[3] if is_ours else op.kwargs.get("attn_mask")
    if bias is None or not graph.early(bias) or not _is_roomy(bias):
        return
    batches, _, _, keys = [1, 1, 1, 1, *shape_of(bias)][-4:]
    mask = Attended(graph.early(bias), op.args[6] if is_ours else _argument(op, 4, "is_causal", False))
    for operand in (key, value):
        shape = shape_of(operand)
        if keys == shape[2] != 1 and batches in (1, shape[0]):
            yield operand, frozenset([along(mask, shape, (2,) if batches == 1 else (0, 2))])


@_rule(loss_head)
def _loss_head(graph: Liveness, op: Any, result: Node, live: Live) -> Needs:
    hidden, _, _, labels, ignored, *_ = op.args
    if not (_is_first(op, result) and graph.early(labels)):
        return []
    mask = Compared(graph.early(labels), aten.ne.Scalar, ignored)
    return [(hidden, frozenset([along(mask, shape_of(hidden), [0])]))]
