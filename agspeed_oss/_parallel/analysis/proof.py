"""Proves that code computes on parts of a tensor what it computes on the whole.

The code is traced twice, on the whole and on a part, and the graphs are compared node by node. Each value
gets a placement, which says how the whole is made of the parts. Code that depends on the size of the cut
axis, as `x / len(x)` does, shows as a difference between the graphs.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from agspeed_oss._torch.compat.distributed import flatten, without_modes

from . import rules
from .graph import RESHAPES, Graph, Node, Value
from .loss_weights import Added, Constant, Counted, Divided, LossWeights
from .members import Path, named
from .rules import Signature

_SIZES = {"size", "shape", "sizes", "repeats"}  # arguments whose effect shows in the result's shape
_LINEAR = {"neg", "sum", "mean", "select", "slice", "permute", "transpose", "expand"}
_LINEAR |= {*RESHAPES, *rules.COPIES}


@dataclass(frozen=True)
class Whole:
    """Every part has the whole value."""


@dataclass(frozen=True)
class Cut:
    """The dimension is `runs` runs laid end to end, and each part has its own slice of every run."""

    dim: int
    runs: int = 1


@dataclass(frozen=True)
class Partial:
    """The whole is a weighted sum of the parts."""

    weights: LossWeights


@dataclass(frozen=True)
class Mixed:
    """The whole cannot be had from the parts. That matters only if a result depends on it."""

    reason: str
    scope: tuple[str, ...] = ()


Placement = Whole | Cut | Partial | Mixed
WHOLE = Whole()


@dataclass(frozen=True)
class Redistribute:
    """Is the op of a node that a plan adds, such as a collective or a sharded layer."""

    source: Whole | Cut
    target: Whole | Cut
    name: str

    def __str__(self) -> str:
        return self.name


class Unproven(Exception):
    def __init__(self, reason: str, scope: tuple[str, ...] = ()) -> None:
        super().__init__(reason)
        self.scope = scope


class Proof:
    def __init__(
        self,
        whole: Graph,
        part: Graph,
        given: Mapping[Value, Cut],
        count: int,
        by_part: frozenset[str] = frozenset(),
    ) -> None:
        """There are `count` parts. The user has accepted that the ops named `by_part` see one at a time."""
        self._count, self._by_part = count, by_part
        self._placements: dict[Value, Placement] = dict(given)
        self._aliases: defaultdict[int, set[Value]] = defaultdict(set)
        self.whole, self.part, self.given = whole, part, given
        self.random_ops: dict[Node, Placement] = {}
        for value in given:
            self._aliases[value.storage].add(value)
        for node, twin in zip(whole.nodes, part.nodes, strict=False):
            if node.name != twin.name or _numbers(node) != _numbers(twin):
                self._fail(f"the code takes another branch on a part, at {node}", node.scope)
            self._enter(node, twin)
        if whole.failure or part.failure:
            self._fail(f"on a part, {part.failure}", tuple(part.scope))
        if len(whole.nodes) != len(part.nodes):
            self._fail("the code runs another number of ops on a part", ())
        for subject, scope, value in whole.seen:
            if self[value] != WHOLE:
                raise Unproven(f"a hook on {subject} would see a part", scope)

    def _fail(self, reason: str, scope: tuple[str, ...]) -> None:
        """Blames the first op that mixed the parts, if one did: shapes that do not fit are its effect."""
        for node in self.whole.nodes:
            has_a_part = any(isinstance(self[each], Cut) for each in node.operands)
            if has_a_part and node.results and isinstance(cause := self[node.results[0]], Mixed):
                raise Unproven(cause.reason, cause.scope)
        raise Unproven(reason, scope)

    def __getitem__(self, value: Value) -> Placement:
        return self._placements.get(value, WHOLE)

    def require(self, value: Value, what: str, *kinds: type) -> Any:
        """Returns the value's placement, which must be of one of these kinds."""
        if isinstance(placement := self[value], kinds):
            return placement
        if isinstance(placement, Mixed):
            raise Unproven(placement.reason, placement.scope)
        maker = next((node for node in reversed(self.whole.nodes) if value in node.results), None)
        raise Unproven(f"{what} would get a part of {maker or 'an input'}", maker.scope if maker else ())

    def left_behind(self) -> Iterator[tuple[Path, Value]]:
        """Yields the new tensors that the caller can reach afterwards. All else must be as on the whole."""
        whole, part = self.whole, self.part
        for value in whole.kept:
            self.require(value, "a list or a variable outside the model", Whole)
        for path in whole.after.keys() | part.after.keys():
            leaf, twin = whole.after.get(path, ...), part.after.get(path, ...)
            if leaf is whole.before.get(path, ...) and twin is part.before.get(path, ...):
                continue
            if (leaf.number != getattr(twin, "number", None)) if isinstance(leaf, Value) else leaf != twin:
                raise Unproven(f"{named(path)} depends on the size of a part")
        for path, leaf in whole.after.items():
            if isinstance(leaf, Value) and leaf is not whole.before.get(path):
                yield path, leaf

    def _enter(self, node: Node, twin: Node) -> None:
        for value, other in zip(node.operands, twin.operands, strict=True):
            if value not in self._placements and not _are_one_constant(value, other):
                self._placements[value] = _mixed(node, "reads a tensor that depends on the size of a part")
            self._aliases[value.storage].add(value)
        results = zip(node.results, twin.results, strict=True)
        placements = [self._placement(node, twin, result, other) for result, other in results]
        for target in node.written:
            placement = placements[node.results.index(target)] if target in node.results else None
            if placement is None and all(self[each] == WHOLE for each in node.operands):
                placement = WHOLE
            # The other views of its memory no longer are what they were.
            if placement != self[target] or isinstance(placement, Mixed):
                stale = placement if isinstance(placement, Mixed) else _mixed(node, "writes a part to a view")
                self._placements |= dict.fromkeys(self._aliases[target.storage], stale)
        for value, placement in zip(node.results, placements, strict=True):
            self._placements[value] = placement
            self._aliases[value.storage].add(value)
        if node.is_random and placements:
            self.random_ops[node] = placements[0]

    def _placement(self, node: Node, twin: Node, result: Value, other: Value) -> Placement:
        operands = [] if node.name in rules.FACTORIES else [self[each] for each in node.operands]
        differing = [dim for dim, size in enumerate(result.shape) if other.shape[dim : dim + 1] != (size,)]
        is_same = _constants(node) == _constants(twin)
        if is_same and result.shape == other.shape and all(each == WHOLE for each in operands):
            return WHOLE
        if node.has_own_backward:
            return _mixed(node, "lies in an autograd function, whose backward may mix the parts")
        if node.is_random and node.arguments.get("generator"):
            return _mixed(node, "draws from a generator of its own")
        if isinstance(node.op, Redistribute):
            return self._redistributed(node)
        first = operands[0] if operands else None
        if node.name == "div" and isinstance(first, Partial) and not node.arguments.get("rounding_mode"):
            is_alike = is_same and all(each == WHOLE for each in operands[1:])
            return first if is_alike else Partial(Divided(first.weights, node, twin))
        signature = _signature(node, self._by_part)
        read = [each for each, _ in signature.operands] if signature and signature.operands else node.operands
        if operands and (mixed := next((p for each in read if isinstance(p := self[each], Mixed)), None)):
            return mixed
        dim = differing[0] if differing else None
        if result.shape != tuple(n * self._count if d == dim else n for d, n in enumerate(other.shape)):
            return _mixed(node, "gives a shape that is no part of the whole's")
        if any(isinstance(each, Partial) for each in operands) and dim is None:
            return self._of_partials(node, is_same)
        if node.name in rules.FACTORIES and is_same and dim is not None:
            like = self[node.operands[0]] if node.name.endswith("_like") else None
            return like if isinstance(like, Cut) else Cut(dim)
        if (
            isinstance(first, Cut)
            and dim is not None
            and (moved := self._moved(node, twin, first, result, dim))
        ):
            return moved
        if not is_same:
            return _mixed(node, "takes a number that depends on the size of a part")
        if signature is None:
            return _mixed(node, "is not known to keep the parts apart")
        return self._by_labels(node, twin, signature, result, dim)

    def _redistributed(self, node: Node) -> Placement:
        if (found := self[node.operands[0]]) == node.op.source or isinstance(found, Mixed):
            return found if isinstance(found, Mixed) else node.op.target
        return _mixed(node, "needs all of its input" if node.op.source == WHOLE else "needs another part")

    def _moved(self, node: Node, twin: Node, cut: Cut, result: Value, dim: int) -> Cut | None:
        """Follows the ops that rearrange the cut dimension itself."""
        x = node.operands[0]
        if node.name in RESHAPES:
            found = reshaped(cut, x.shape, result.shape)
            is_aligned = found and found.dim == dim and result.shape[dim] % (found.runs * self._count) == 0
            return found if is_aligned else None
        if node.name in ("split", "split_with_sizes", "chunk") and dim == cut.dim:
            run = x.shape[dim] // cut.runs
            pairs = zip(node.results, twin.results, strict=True)
            if all(a.shape[dim] % run == 0 and a.shape[dim] == b.shape[dim] * self._count for a, b in pairs):
                return Cut(dim, result.shape[dim] // run)
        return None

    def _by_labels(
        self, node: Node, twin: Node, signature: Signature, result: Value, dim: int | None
    ) -> Placement:
        mixes, results = _mixed(node, "mixes the parts"), signature.labels_of(node, result)
        cuts = [(each, labels, cut) for each, labels in signature.operands if (cut := self[each]) != WHOLE]
        if not all(isinstance(cut, Cut) for *_, cut in cuts):
            return mixes
        found = {(labels[cut.dim], cut.runs) for _, labels, cut in cuts if isinstance(cut, Cut)}
        if not found and dim is not None and node.name in ("expand", "repeat", "broadcast_tensors"):
            found = {(results[dim], 1)}
        if len(found) != 1:
            return mixes
        ((label, runs),) = found
        if label is None:
            if node.name in ("sum", "mean") and dim is None:
                return Partial(Constant(1 if node.name == "sum" else 1 / self._count))
            return mixes
        sizes = set()
        for each, labels in signature.operands:
            for place, size in enumerate(each.shape):
                if labels[place] == label and size > 1:
                    if self[each] != Cut(place, runs):
                        return mixes
                    sizes.add(size)
        if len(sizes) > 1 and not (node.arguments.get("enable_gqa") and runs == 1):
            return mixes
        if dim is not None:
            return Cut(dim, runs) if results[dim] == label else mixes
        if node.name not in (*rules.ELEMENTWISE_LOSSES, *rules.CLASS_LOSSES):
            return mixes
        if node.arguments["reduction"] == rules.SUM:
            return Partial(Constant(1))
        if node.name in rules.CLASS_LOSSES and not node.arguments["target"].dtype.is_floating_point:
            return Partial(Counted(node, twin))
        return Partial(Constant(1 / self._count))

    def _of_partials(self, node: Node, is_same: bool) -> Placement:
        """A weighted sum passes through linear ops."""
        placements = [self[each] for each in node.operands]
        weights = [each.weights for each in placements if isinstance(each, Partial)]
        first, given = placements[0], node.arguments
        if is_same and not any(isinstance(each, Cut) for each in placements):
            is_exact = node.results[0].dtype.is_floating_point or not node.operands[0].dtype.is_floating_point
            if node.name in _LINEAR and is_exact and node.results[0].dtype != torch.bool:
                return first
            if node.name == "mul" and len(weights) == 1:
                return Partial(weights[0])
            if node.name in ("add", "sub", "rsub", "stack", "cat"):
                number = given.get("other", 0)
                has_whole = len(weights) < len(placements) or not (isinstance(number, Value) or number == 0)
                return Partial(Added(tuple(weights), has_whole, node))
        return _mixed(node, "is not linear in a sum over the parts")


def require_traced(graph: Graph) -> None:
    if graph.failure:
        raise Unproven(graph.failure, tuple(graph.scope))
    if node := next(iter(graph.data_dependent), None):
        raise Unproven(f"{node} depends on the values of a tensor", node.scope)


def _mixed(node: Node, what: str) -> Mixed:
    return Mixed(f"{node} {what}", node.scope)


def _numbers(node: Node) -> list[list[int]]:
    return [[value.number for value in values] for values in (node.operands, node.results)]


def _constants(node: Node) -> str:
    """Returns the arguments that are no tensors, in a form in which a NaN equals itself."""
    has_a_shape = node.name in (*RESHAPES, *rules.FACTORIES, "expand", "repeat")
    given = [value for name, value in node.arguments.items() if not (has_a_shape and name in _SIZES)]
    return repr([leaf for leaf in flatten(given)[0] if not isinstance(leaf, Value | torch.Generator)])


def _are_one_constant(value: Value, other: Value) -> bool:
    if value.source is None or other.source is None or value.source is other.source:
        return value.shape == other.shape
    with without_modes():
        return torch.equal(value.source, other.source)


def _signature(node: Node, by_part: frozenset[str] = frozenset()) -> Signature | None:
    if node.name in by_part:
        labels = [0, *[None] * (len(node.results[0].shape) - 1)]
        return Signature([(node.operands[0], labels)], labels)
    return rules.signature_of(node)


def reshaped(cut: Cut, shape: tuple[int, ...], new_shape: tuple[int, ...]) -> Cut | None:
    """Finds the cut in another shape of the same elements."""
    runs = math.prod(shape[: cut.dim]) * cut.runs
    for dim, size in enumerate(new_shape):
        if runs < size:
            return Cut(dim, runs) if size % runs == 0 else None
        if size == 0 or runs % size:
            return None
        runs //= size
    return None


def follow(graph: Graph, start: Value, cut: Cut, by_part: frozenset[str] = frozenset()) -> dict[Value, Cut]:
    """Finds the values that have the same axis as `start`, forwards and backwards. It proves nothing."""
    touching: defaultdict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in (*node.operands, *node.results):
            touching[value].append(node)
    found, waiting = {start: cut}, [start]
    while waiting:
        value = waiting.pop()
        for node in touching[value]:
            for other, its_cut in _linked(node, value, found[value], by_part):
                if other not in found and its_cut and other.shape[its_cut.dim] > 1:
                    found[other] = its_cut
                    waiting.append(other)
    return found


def _linked(
    node: Node, value: Value, cut: Cut, by_part: frozenset[str]
) -> Iterator[tuple[Value, Cut | None]]:
    if isinstance(node.op, Redistribute):
        ends = {node.operands[0]: node.op.source, node.results[0]: node.op.target}
        yield from ((each, end) for each, end in ends.items() if isinstance(end, Cut) and ends[value] == cut)
    elif node.name in RESHAPES or node.name.endswith("_like"):
        for each in (*node.operands, *node.results):
            yield each, reshaped(cut, value.shape, each.shape)
    elif signature := _signature(node, by_part):
        labelled = [*signature.operands, *((each, signature.labels_of(node, each)) for each in node.results)]
        own = {labels[cut.dim] for each, labels in labelled if each is value and cut.dim < len(labels)}
        own.discard(None)
        for each, labels in labelled:
            dims = (dim for dim, label in enumerate(labels[: len(each.shape)]) if label in own)
            yield from ((each, Cut(dim, cut.runs)) for dim in dims)
