"""Cuts a pipeline's batch along the axis for which there is a proof, and joins the microbatches' results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss._parallel.analysis import rules
from agspeed_oss._parallel.analysis.graph import Graph, Node, Value, evaluate, nodes_computing
from agspeed_oss._parallel.analysis.loss_weights import Unequal
from agspeed_oss._parallel.analysis.members import member, named, with_tensors
from agspeed_oss._parallel.analysis.meta_copy import fake_like, rebuilt
from agspeed_oss._parallel.analysis.proof import Cut, Partial, Proof, Unproven, Whole, follow, require_traced
from agspeed_oss._torch.compat.distributed import flatten, lenient_fake_mode, tensors_in, unflatten

Batch = tuple[tuple[Any, ...], dict[str, Any]]
Run = Callable[[nn.Module, Batch], Any]

_NORMS = frozenset({"batch_norm"})  # a user who gives `microbatches` has asked for these over a microbatch


def loss_in(output: Any) -> Tensor | None:
    """Returns the output's `loss`, or else its only scalar."""
    if isinstance(output, Mapping) and isinstance(loss := output.get("loss"), Tensor):
        return loss
    numbers = [x for x in tensors_in(output) if x.dim() == 0 and x.is_floating_point()]
    return numbers[0] if len(numbers) == 1 else None


def returned_leaves(output: Any) -> list[int]:
    """Says which of the output's leaves a pipeline's caller gets. In training, that is the loss alone."""
    leaves = flatten(output)[0]
    if not torch.is_grad_enabled():
        return [n for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    loss = loss_in(output)
    return [n for n, leaf in enumerate(leaves) if leaf is loss is not None][:1]


@dataclass
class Microbatches:
    batches: list[Batch]
    joins: list[Cut | list[float]] = field(default_factory=list)  # for each result: a cut, or the weights

    @property
    def loss_weights(self) -> list[float]:
        return self.joins[0] if self.joins and isinstance(self.joins[0], list) else [1.0]

    def joined(self, position: int, parts: Sequence[Tensor]) -> Tensor:
        if len(parts) == 1:
            return parts[0].contiguous()
        if isinstance(join := self.joins[position], Cut):
            runs = [part.unflatten(join.dim, (join.runs, -1)) for part in parts]
            return torch.cat(runs, join.dim + 1).flatten(join.dim, join.dim + 1)
        terms = [weight * part.double() for weight, part in zip(join, parts, strict=True) if weight]
        return torch.stack(terms).sum(0).to(parts[0].dtype)


@dataclass(frozen=True)
class Cutting:
    """Says how the batches of one specialization are cut, and how their results are joined."""

    count: int
    cuts: dict[int, Cut]  # by position among the batch's leaves
    results: list[Whole | Cut | Partial]
    proof: Proof

    def apply(self, batch: Batch, model: nn.Module, is_held_by_all: Callable[[str], bool]) -> Microbatches:
        """Raises `Unequal` if the microbatches of this batch do not add up."""
        batches = [_part(batch, self.cuts, number, self.count) for number in range(self.count)]
        inputs = _Inputs(self.count, self.proof, [batch, *batches], model, is_held_by_all)

        def join(placement: Whole | Cut | Partial) -> Cut | list[float]:
            if isinstance(placement, Whole):
                return [1.0] + [0.0] * (self.count - 1)
            return placement if isinstance(placement, Cut) else placement.weights.of(inputs)

        made = Microbatches(batches, [*map(join, self.results)])
        if torch.is_grad_enabled():
            # A microbatch without labels has a NaN for a loss, which no weight would cancel in backward.
            weights = made.loss_weights
            filler = batches[weights.index(max(weights, key=abs))]
            made.batches = [each if weight else filler for each, weight in zip(batches, weights, strict=True)]
        return made


def find_cutting(
    meta_copy: nn.Module, run: Run, batch: Batch, device: torch.device, given: int | None, most: int
) -> Cutting | None:
    """Tries to cut the first two axes of the first tensor. Raises `Unproven`, or returns None for one row."""
    leaves = flatten(batch)[0]
    first = next((n for n, x in enumerate(leaves) if isinstance(x, Tensor) and x.dim()), None)
    sizes = () if first is None else leaves[first].shape[:2]
    if given == 1 or (not given and sizes[:1] in ((), (1,))):
        return None
    by_part, failures = _NORMS if given else frozenset(), list[Exception]()
    if given and (rows := sizes[0] if sizes else 1) % given:
        failures.append(ValueError(f"microbatches={given} does not divide the batch of {rows}"))
    whole, inputs, results = _traced(meta_copy, run, batch, device)
    require_traced(whole)
    if not results:  # the pipeline says what is missing
        return None
    for dim, rows in enumerate(sizes):
        counts = [n for n in ([given] if given else range(most, 1, -1)) if rows % n == 0]
        if not (counts or dim or given):
            failures.append(Unproven(f"no number up to {most} divides its {rows} rows"))
        followed = follow(whole, inputs[first], Cut(dim), by_part) if counts and first is not None else {}
        cuts = {n: followed[value] for n, value in inputs.items() if value in followed}
        # torch treats a size of 1 specially, so two rows may do where one does not.
        for count in counts[: 1 + (rows in counts)]:
            try:
                if any(leaves[n].shape[cut.dim] % (cut.runs * count) for n, cut in cuts.items()):
                    raise Unproven(f"{count} does not divide all of its tensors")
                part = _traced(meta_copy, run, _part(batch, cuts, 0, count), device)[0]
                proof = Proof(whole, part, {inputs[n]: cut for n, cut in cuts.items()}, count, by_part)
                placements = [proof.require(value, "the result", Whole, Cut, Partial) for value in results]
                _require_no_side_effects(proof, by_part)
                return Cutting(count, cuts, placements, proof)
            except Unproven as failure:
                failures.append(failure)
    raise failures[0]


def _part(batch: Batch, cuts: Mapping[int, Cut], number: int, count: int) -> Batch:
    """Copies out one microbatch. Copies have the same storage offset, so one graph serves them all."""
    leaves, structure = flatten(batch)
    for position, cut in cuts.items():
        own = leaves[position].unflatten(cut.dim, (cut.runs, count, -1)).select(cut.dim + 1, number)
        leaves[position] = own.flatten(cut.dim, cut.dim + 1).clone()
    return unflatten(leaves, structure)


def _traced(
    meta_copy: nn.Module, run: Run, batch: Batch, device: torch.device
) -> tuple[Graph, dict[int, Value], list[Value]]:
    """Returns the graph, its inputs by position, and the results that the caller gets."""
    mode = lenient_fake_mode()
    graph, make = Graph(mode, rules.is_known), lambda x: fake_like(x, mode, device)
    model, batch = rebuilt(meta_copy, make), with_tensors(batch, make)
    output = graph.trace(model, batch, lambda: run(model, batch))
    inputs = {n: graph.value_of(x) for n, x in enumerate(flatten(batch)[0]) if isinstance(x, Tensor)}
    return graph, inputs, [graph.value_of(flatten(output)[0][n]) for n in returned_leaves(output)]


def _require_no_side_effects(proof: Proof, by_part: frozenset[str]) -> None:
    """Whatever a call does beside returning its results would be done once for each microbatch."""
    graph = proof.whole
    lasting = {leaf.storage: path for path, leaf in graph.before.items() if isinstance(leaf, Value)}
    norms = {node.scope for node in graph.nodes if node.name in by_part and node.written}
    for node in graph.nodes:
        for value in node.written if node.scope not in norms else ():
            if value.storage in lasting or value.is_outside:
                path = lasting.get(value.storage)
                raise Unproven(f"{node} writes to {named(path) if path else 'a tensor outside the model'}")
    for node, placement in proof.random_ops.items():
        if isinstance(placement, Whole):
            raise Unproven(f"{node} draws once for the whole batch")
    for path, leaf in graph.after.items():
        if not isinstance(leaf, Value) and graph.before.get(path, leaf) not in (leaf, None):
            raise Unproven(f"the model changes {named(path)}")
    for path, value in proof.left_behind():
        if path[0] != "output":
            proof.require(value, named(path), Whole)
            if graph.before.get(path) in nodes_computing(graph, value)[1]:
                raise Unproven(f"the model changes {named(path)}")


@dataclass
class _Inputs:
    """Runs the few nodes that lead from the batch to a count, such as those that shift the labels."""

    count: int
    proof: Proof
    batches: list[Batch]  # the whole, and then its parts
    model: nn.Module
    is_held_by_all: Callable[[str], bool]

    @torch.no_grad()
    def argument(self, node: Node, twin: Node, name: str) -> list[Tensor]:
        whole, *parts = self.batches
        on_the_whole = self._computed(self.proof.whole, node, name, [whole])
        return on_the_whole + self._computed(self.proof.part, twin, name, parts)

    def _computed(self, graph: Graph, node: Node, name: str, batches: list[Batch]) -> list[Tensor]:
        if not isinstance(value := node.arguments[name], Value):
            return [torch.tensor(value, dtype=torch.float64)] * len(batches)
        nodes, inputs = nodes_computing(graph, value, before=node)
        if any(each.is_random for each in nodes):
            raise Unequal(f"{node} averages over a random number of elements")
        known = ({each: self._real(graph, each, batch, node) for each in inputs} for batch in batches)
        return [evaluate(nodes, each)[value] for each in known]

    def _real(self, graph: Graph, value: Value, batch: Batch, node: Node) -> Tensor:
        real, path = value.source, graph.path_of(value)
        if path and path[0] == "arguments":
            real = member(batch, path[1:])
        elif path:
            is_known = "_parameters" not in path and self.is_held_by_all(named(path[1:]))
            real = member(self.model, path[1:]) if is_known else None
        if real is None or real.requires_grad:
            raise Unequal(f"{node} averages over a number that depends on the model's weights")
        return real.clone()
