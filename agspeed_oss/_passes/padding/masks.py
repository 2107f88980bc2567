"""Multiplies a GEMM's left operand by the mask of its live rows.

The product fuses into the kernel that makes the operand, and the GEMM's routine leaves out rows of zeros. So
the result is right whichever routine runs. A NaN stays a NaN, and an infinity, which a later `tanh` may make
finite, stays an infinity.
"""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from agspeed_oss import _torch
from agspeed_oss._compiler.target import TARGETS
from agspeed_oss._ops.gemm.cpu import skips_zeros
from agspeed_oss._torch.compat.symbols import Formula

from ..cse import CHECKPOINT_TAGS
from .liveness import GEMMS, PERMUTES, RESHAPES, Attended, Compared, Liveness, Picked, packet_of
from .regions import Region, Size, pieces_of, shape_of

aten = torch.ops.aten

WORTH_A_MASK_FROM = 1 << 22  # multiply-adds
HIDING_GAP = 1e30  # no scores make up for it, so a key whose bias is this far below another's has no weight


class _Unbuildable(Exception):
    """This operand keeps all of its rows."""


def zero_dead_rows(joint: Graph, results: Iterable[object], is_true_derivative: Callable[[], bool]) -> None:
    """Backward must be the derivative of forward, since only then is a dead row's gradient zero."""
    gemms = (node for op in GEMMS for node in joint.find_nodes(op="call_function", target=op))
    operands = {_left_operand(gemm) for gemm in gemms if _could_gain(gemm)}
    if not operands:
        return
    liveness = Liveness(joint, results)
    if not (any(map(liveness.live.get, operands)) and is_true_derivative()):
        return
    builder = _Builder(joint, liveness)
    for operand in sorted(operands):
        # A view must go on sharing its memory, which the product would not.
        if (regions := liveness.live.get(operand)) and _torch.memory_owner(operand) is operand:
            with contextlib.suppress(_Unbuildable):
                builder.mask(operand, regions)


def _could_gain(gemm: Any) -> bool:
    result, right = gemm.meta["val"], gemm.args[-1].meta["val"]
    work = math.prod(map(_torch.example_size_of, (result.shape[0], *right.shape)))
    is_on_the_host = result.device.type in TARGETS and TARGETS[result.device.type].is_host
    is_ours = is_on_the_host and result.dtype in (torch.float32, torch.bfloat16) and skips_zeros(result.dtype)
    return is_ours and work >= WORTH_A_MASK_FROM and not _torch.is_in_backward(gemm)


def _left_operand(gemm: Any) -> Node:
    node = gemm.args[GEMMS[gemm.target]]
    while packet_of(node) in (*RESHAPES, *PERMUTES):
        node = node.args[0]
    return node


def _placement_of(node: Node) -> list[Any]:
    example = node.meta["val"]
    strides = (stride for size, stride in zip(shape_of(node), example.stride(), strict=True) if size != 1)
    return [*map(Formula.of, (example.storage_offset(), *strides))]


class _Builder:
    def __init__(self, joint: Graph, liveness: Liveness) -> None:
        self._graph, self._liveness = joint, liveness
        inputs = joint.find_nodes(op="placeholder")
        numbers = (node for node in inputs if isinstance(node.meta.get("val"), torch.SymInt))
        self._symbols = {Formula.of(node.meta["val"]).expression: node for node in numbers}
        self._built: dict[Any, Node] = {}

    def mask(self, operand: Node, regions: frozenset[Region]) -> None:
        users = [*operand.users]
        with self._graph.inserting_before(min(users)):
            self._anchor = self._graph.call_function(aten.alias.default, (operand,))
        self._anchor.meta.update(operand.meta)
        try:
            self._operand, shape = operand, shape_of(operand)
            if (key := (regions, *shape)) not in self._built:
                masks = (self._broadcastable(region, shape) for region in sorted(regions, key=str))
                self._built[key] = reduce(lambda *pair: self._call(aten.logical_or.default, *pair), masks)
            infinite = self._call(aten.eq.Scalar, self._call(aten.abs.default, operand), math.inf)
            kept = self._call(aten.logical_or.default, infinite, self._hoisted(self._built[key]))
            masked = self._call(aten.mul.Tensor, operand, kept)
        finally:
            self._graph.erase_node(self._anchor)
        if _placement_of(masked) != _placement_of(operand):  # which the views after it rely on
            raise _Unbuildable
        masked.meta.update({tag: operand.meta[tag] for tag in CHECKPOINT_TAGS if tag in operand.meta})
        # The derivative of an op without a rule may divide by its result, as that of `sqrt` does.
        for user in users:
            if operand in self._liveness.modelled or self._is_needed(user):
                user.replace_input_with(operand, masked)

    def _is_needed(self, node: Node) -> bool:
        picks = (user for user in node.users if user.target is operator.getitem)
        return any(each in self._liveness.live for each in (node, *picks))

    def _broadcastable(self, region: Region, shape: Sequence[Size]) -> Node:
        if (pieces := pieces_of(region, shape)) is None:
            raise _Unbuildable
        sizes = [math.prod(piece.extent for piece in pieces if piece.dim == dim) for dim in range(len(shape))]
        if any(size not in (1, whole) for size, whole in zip(sizes, shape, strict=True)):
            raise _Unbuildable
        if region.mask not in self._built:
            self._built[region.mask] = self._compute(region.mask)
        places = [(piece.dim, self._example(piece.outer)) for piece in pieces]
        mask = self._reshape(self._hoisted(self._built[region.mask]), [piece.extent for piece in pieces])
        mask = self._call(aten.permute.default, mask, sorted(range(len(pieces)), key=places.__getitem__))
        return self._reshape(mask, sizes)

    def _compute(self, mask: Attended | Compared | Picked) -> Node:
        call = self._call
        match mask:
            case Compared(operand, relation, number):
                return call(relation, self._hoisted(operand), number)
            case Attended(bias, is_causal):
                hidden = call(aten.eq.Scalar, self._hoisted(bias), -math.inf)
                if not is_causal:  # or else the greater bias could be that of a later key
                    gap = call(aten.sub.Tensor, call(aten.amax.default, bias, [-1], True), bias)
                    hidden = call(aten.logical_or.default, hidden, call(aten.ge.Scalar, gap, HIDING_GAP))
                seen = call(aten.logical_not.default, hidden)
                for _ in range(min(bias.meta["val"].dim() - 1, 2)):  # the queries, and then the heads
                    seen = call(aten.any.dim, seen, -2)
                return seen
            case Picked(indexing, dims):
                operand, *settings = indexing.args
                torch.fx.map_arg(settings, self._hoisted)
                shape = shape_of(operand)[:dims]
                rows = call(aten.arange.default, self._number(math.prod(shape)), device=torch.device("cpu"))
                rank = operand.meta["val"].dim()
                numbered = self._reshape(rows, [*shape, *[1] * (rank - dims)])
                picked = self._reshape(call(indexing.target, numbered, *settings), [-1])
                ones, zeros = (
                    call(op, like, dtype=torch.float32)
                    for op, like in ((aten.ones_like.default, picked), (aten.zeros_like.default, rows))
                )
                return call(aten.ne.Scalar, call(aten.index_add.default, zeros, 0, picked, ones), 0)

    def _hoisted(self, node: Node) -> Node:
        """Moves the node ahead of the mask, along with all that it needs."""
        late, pending = set[Node](), [node]
        while pending:
            if (current := pending.pop()) is self._operand:
                raise _Unbuildable
            if current not in late and current > self._operand and current.op != "placeholder":
                late.add(current)
                pending += current.all_input_nodes
        for each in sorted(late):
            if each > self._anchor:
                self._anchor.prepend(each)
        return node

    def _reshape(self, node: Node, sizes: Sequence[Size]) -> Node:
        dense = self._call(aten.clone.default, node, memory_format=torch.contiguous_format)
        return self._call(aten.view.default, dense, [*map(self._number, sizes)])

    def _number(self, size: Size) -> int | Node:
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self._symbols:
            return self._symbols[size]
        if not (size.is_Add or size.is_Mul):
            raise _Unbuildable
        op = operator.add if size.is_Add else operator.mul
        return reduce(lambda *pair: self._call(op, *pair), map(self._number, size.args))

    def _example(self, size: Size) -> int:
        number = self._number(size)
        return number if isinstance(number, int) else _torch.example_size_of(number.meta["val"])

    def _call(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return _torch.insert(self._anchor, op, *args, **kwargs)
