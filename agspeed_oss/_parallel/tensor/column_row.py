"""Finds the column-parallel and row-parallel layers that form a pair, as in an MLP or in attention.

All that lies between them then works on this rank's features alone, and one all-reduce ends the pair.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor, nn
from torch.distributed import DeviceMesh
from torch.distributed.tensor import Shard

from agspeed_oss._parallel.analysis.graph import Graph, Value
from agspeed_oss._parallel.analysis.members import Path
from agspeed_oss._parallel.analysis.proof import WHOLE, Cut, Proof, Redistribute, Unproven, require_traced
from agspeed_oss._parallel.analysis.units import Assignment, Gathering, Unit
from agspeed_oss._parallel.rng import OnRngStream, RngFork

from .heads import head_attributes
from .linear import COLUMNS, ROWS, Split, features, made_whole


@dataclass(frozen=True)
class ColumnRowPair:
    """Names the modules of one pair, relative to their unit."""

    columns: tuple[str, ...]  # in the order of their calls
    row: str
    between: tuple[str, ...]  # the modules between them that have parameters
    parts: int = 1
    counts: tuple[tuple[str, str, int], ...] = ()  # attributes that count heads or features, and new values


@dataclass(frozen=True)
class Pairing:
    pairs: tuple[ColumnRowPair, ...] = ()
    gathered: tuple[tuple[Path, int], ...] = ()  # parts that the unit leaves behind, such as cached keys
    streams: tuple[tuple[str, bool], ...] = ()  # modules that enter (True) or leave the rank's RNG stream

    def assignments(self, unit: nn.Module, mesh: DeviceMesh, fork: RngFork) -> Iterator[Assignment]:
        at = unit.get_submodule
        for pair in self.pairs:
            yield from ((at(name), "_split", Split(COLUMNS, True, pair.parts)) for name in pair.columns)
            yield at(pair.row), "_split", Split(ROWS, True)
            yield from ((at(name), "_meets_parts", True) for name in pair.between)
            yield from ((at(name), attribute, count) for name, attribute, count in pair.counts)
        for name, is_own in self.streams:
            yield at(name), "forward", OnRngStream(at(name).forward, fork, is_own).forward
        if self.gathered:
            gathering = Gathering(unit, self.gathered, lambda x, dim: made_whole(x, Shard(dim), mesh))
            yield unit, "forward", gathering.forward


def pairing_of(unit: Unit, layers: Collection[str], ranks: int) -> tuple[Pairing, list[str]]:
    """Returns the pairs that are proven all together, and why the others are not."""
    graph = unit.trace(partial(_declare_layers, layers, (), ranks, False))
    require_traced(graph)
    pairing, reasons = Pairing(), []
    for found in _candidates(graph, unit):
        failure = None
        for pair in _variants(found, unit.module, ranks):
            try:
                pairing = _proven(unit, layers, (*pairing.pairs, pair), ranks)
                break
            except Unproven as error:
                failure = str(error)
        else:
            reasons += [failure] if failure else []
    return pairing, reasons


def _declare_layers(
    layers: Collection[str],
    pairs: Sequence[ColumnRowPair],
    ranks: int,
    is_a_part: bool,
    unit: nn.Module,
    graph: Graph,
) -> None:
    """Replaces each sharded layer by one node, which says what it takes and what it gives."""
    parts, rows = {name: pair.parts for pair in pairs for name in pair.columns}, {pair.row for pair in pairs}

    def forward(name: str, width: int, input: Tensor) -> Tensor:
        last = input.dim() - 1
        source = Cut(last) if name in rows else WHOLE
        target = Cut(last, parts[name]) if name in parts else WHOLE
        width //= ranks if is_a_part and name in parts else 1
        shape = (*input.shape[:-1], width)
        return graph.declare(Redistribute(source, target, name), input, shape, is_a_layer=True)

    for name in layers:
        layer = unit.get_submodule(name)
        layer.forward = partial(forward, name, features(layer)[1])
    for pair in pairs if is_a_part else ():
        for name, attribute, count in pair.counts:
            setattr(unit.get_submodule(name), attribute, count)


def _weights(graph: Graph) -> dict[Value, str]:
    """Maps each parameter to the name of its module."""
    paths = ((path, leaf) for path, leaf in graph.before.items() if path[-2:-1] == ("_parameters",))
    return {leaf: ".".join(path[2:-2:2]) for path, leaf in paths if isinstance(leaf, Value)}


def _candidates(graph: Graph, unit: Unit) -> Iterator[ColumnRowPair]:
    """A layer ends a pair if all that has a gradient in its input comes from layers that end none."""
    sources = {x.storage: {("input", "")} for x in unit.learned_inputs(graph)}
    sources |= {weight.storage: {("weight", owner)} for weight, owner in _weights(graph).items()}
    order, taken = list[str](), set[str]()
    for node in graph.nodes:
        found = set().union(*(sources.get(each.storage, ()) for each in node.operands))
        if isinstance(node.op, Redistribute):
            columns = {name for kind, name in found if kind == "layer"}
            if columns and ("input", "") not in found and not {node.name, *columns} & taken:
                between = sorted(name for kind, name in found if kind == "weight")
                yield ColumnRowPair(tuple(sorted(columns, key=order.index)), node.name, tuple(between))
                taken |= {node.name, *columns}
            order.append(node.name)
            found = {("layer", node.name)}
        sources |= {each.storage: found for each in (*node.results, *node.written)}


def _variants(pair: ColumnRowPair, unit: nn.Module, ranks: int) -> Iterator[ColumnRowPair]:
    """Code that reshapes to `self.heads` needs that number divided. So may code that names the width."""
    width = features(unit.get_submodule(pair.row))[0]
    outputs = [features(unit.get_submodule(name))[1] for name in pair.columns]
    parts = outputs[0] // width if len(outputs) == 1 and outputs[0] % width == 0 else 1
    if width % ranks or any(count % (parts * ranks) for count in outputs):
        return
    heads, widths = [], []
    for name in sorted({name.rpartition(".")[0] for name in (*pair.columns, pair.row)}):
        parent = unit.get_submodule(name)
        heads += [(name, key, n // ranks) for key, n in head_attributes(parent).items() if n % ranks == 0]
        keys = (key for key, n in vars(parent).items() if type(n) is int and n == width)
        widths += [(name, key, width // ranks) for key in keys]
    for counts in dict.fromkeys([(), tuple(heads), (*heads, *widths)]):
        for each in dict.fromkeys([parts, 1]):
            yield replace(pair, parts=each, counts=counts)


def _proven(unit: Unit, layers: Collection[str], pairs: Sequence[ColumnRowPair], ranks: int) -> Pairing:
    part = unit.trace(partial(_declare_layers, layers, pairs, ranks, True))
    proof = Proof(unit.trace(partial(_declare_layers, layers, pairs, ranks, False)), part, {}, ranks)
    for node in proof.whole.nodes:
        if isinstance(node.op, Redistribute):
            proof.require(node.results[0], node.name, type(node.op.target))
    gathered = unit.parts_left_behind(proof)
    for pair in pairs:
        unit.require_private([*pair.columns, pair.row, *pair.between], pair.counts)
    _require_whole_gradients(proof, unit, pairs)
    return Pairing(tuple(pairs), gathered, _streams(proof, unit))


def _require_whole_gradients(proof: Proof, unit: Unit, pairs: Sequence[ColumnRowPair]) -> None:
    """A whole tensor that meets a part gets a part of its gradient. Only those of `between` are added up."""
    between = {name for pair in pairs for name in pair.between}
    weights = _weights(proof.whole)
    summed = {weight.storage for weight, owner in weights.items() if owner in between}
    learned = {each.storage for each in (*weights, *unit.learned_inputs(proof.whole))} - summed
    for node in proof.whole.nodes:
        operands = {each.storage for each in node.operands if proof[each] == WHOLE}
        results = {each.storage for each in (*node.results, *node.written)}
        is_a_layer = isinstance(node.op, Redistribute)
        meets_a_part = not is_a_layer and any(proof[each] != WHOLE for each in node.operands)
        if operands & learned if meets_a_part else operands & summed and (is_a_layer or operands & learned):
            raise Unproven(f"{node} would get a part of a gradient")
        if not meets_a_part and operands & summed:
            summed |= results
        elif is_a_layer or operands & learned:
            learned |= results
    if any(value.storage in summed for _, value in proof.left_behind()):
        raise Unproven("a weight inside a pair is used outside it too")


def _streams(proof: Proof, unit: Unit) -> tuple[tuple[str, bool], ...]:
    """A module that draws a part of a mask needs the rank's own stream, and any other the common one."""
    is_own: dict[str, bool] = {}
    for node, placement in proof.random_ops.items():
        module, is_a_part = (node.scope or ("",))[-1], placement != WHOLE
        if is_own.setdefault(module, is_a_part) != is_a_part or (is_a_part and not (module or unit.name)):
            raise Unproven(f"{node} draws a part of a mask, and needs a module of its own for that")
    is_inside: dict[str, bool] = {}  # whether its callers are on the own stream
    for node in proof.random_ops:
        *callers, module = "", *node.scope
        found = next((is_own[caller] for caller in reversed(callers) if caller in is_own), False)
        if is_inside.setdefault(module, found) != found:
            raise Unproven(f"{node} is called both inside a pair and outside it")
    return tuple((module, own) for module, own in is_own.items() if own != is_inside[module])
