"""Settles for each kind of call how the blocks are split, by tensor and by context."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import nn

from agspeed_oss._support import logs

from . import context
from .analysis.profile import Survey
from .analysis.proof import Unproven
from .analysis.units import Assignments, Counts, Unit
from .blocks import is_within, joined
from .plan import Meshes, Plan
from .rng import Fork
from .tensor import column_row, heads


class Splitter:
    def __init__(
        self,
        model: nn.Module,
        skeleton: nn.Module,
        blocks: Sequence[str],
        layers: Sequence[str],
        plan: Plan,
        meshes: Meshes,
        device: torch.device,
    ) -> None:
        """`blocks` are this stage's, and `layers` the split linear ones."""
        self._model, self._skeleton, self._plan, self._meshes = model, skeleton, plan, meshes
        self._blocks, self._layers, self._device = blocks, layers, device
        self.units = blocks
        if plan.pipeline == plan.context == 1 and all(len(self._layers_in(block)) < 2 for block in blocks):
            self.units = [""]  # as in an MLP
        # Kinds of call that are split alike share their attributes, and so their compiled graphs.
        self._made: dict[Hashable, Assignments] = {}
        self.current: Assignments | None = None

    @property
    def watched(self) -> list[str]:
        """Names the modules whose arguments a proof may need."""
        names = [name for name, _ in self._skeleton.named_modules() if len(self._layers_in(name)) > 1]
        return [*{*self._blocks, *(n for n in names if any(is_within(n, unit) for unit in self.units))}]

    def use(self, assignments: Assignments | None) -> None:
        """With None, every layer gathers its result and every block is whole, which is right for any code."""
        if self.current:
            self.current.undo()
        if assignments:
            assignments.redo()
        self.current = assignments

    def settle(self, survey: Survey, hooked: Collection[str], resurvey: Callable[..., Survey]) -> Assignments:
        @functools.cache
        def is_read_elsewhere(unit: str, counts: Counts) -> bool:
            """One more run, in which such attributes exist only while their units do, serves all units."""
            return bool(unit) and not survey.failure and hides({attribute for _, attribute, _ in counts})

        @functools.cache
        def fails_without(attributes: frozenset[str]) -> bool:
            return bool(resurvey(functools.partial(_hide_outside, self.units, attributes)).failure)

        def hides(attributes: set[str]) -> bool:
            return fails_without(frozenset(attributes))

        def unit(name: str) -> Unit:
            module = self._skeleton.get_submodule(name)
            return Unit(name, module, survey, {*hooked, *survey.hooked}, self._device, is_read_elsewhere)

        plan, reasons = self._plan, list[str]()
        for block, counts in survey.heads.items():
            heads.require_divisible(counts, block, plan.tensor, plan.context)
        units = self.units if plan.tensor > 1 else ()
        pairings = dict(found for name in units for found in self._pairings(unit, name, reasons))
        ways, why_whole = self._ways(unit, survey, hooked) if plan.context > 1 else ({}, {})
        if (key := (*pairings.items(), *ways.items())) not in self._made:
            self._made[key] = self._assigned(pairings, ways)
            if plan.tensor > 1:
                self._announce_pairs(pairings, reasons)
            if plan.context > 1:
                self._announce_ways(ways, why_whole)
        return self._made[key]

    def _layers_in(self, name: str) -> list[str]:
        inside = (layer for layer in self._layers if is_within(layer, name) and layer != name)
        return [layer.removeprefix(name).lstrip(".") for layer in inside]

    def _pairings(
        self, unit: Callable[[str], Unit], name: str, reasons: list[str]
    ) -> Iterator[tuple[str, column_row.Pairing]]:
        """A module that loops over the experts that were hit has no graph, but its children may have."""
        if len(layers := self._layers_in(name)) < 2:
            return
        try:
            pairing, failures = column_row.pairing_of(unit(name), layers, self._plan.tensor)
        except Unproven as failure:
            reasons.append(str(failure))
            for child, _ in self._skeleton.get_submodule(name).named_children():
                yield from self._pairings(unit, joined(name, child), reasons)
        else:
            reasons += failures
            yield name, pairing

    def _ways(
        self, unit: Callable[[str], Unit], survey: Survey, hooked: Collection[str]
    ) -> tuple[dict[str, context.Way], dict[str, str]]:
        blocks = [name for name in self._blocks if context.has_a_sequence(survey.arguments.get(name, []))]
        if not blocks:
            raise ValueError(
                f"context={self._plan.context} found no block that takes a sequence, as [batch, tokens, "
                f"features]{f': {survey.failure}' if survey.failure else ''}"
            )
        ways, why_whole = {}, {}
        for name in blocks:
            try:
                ways[name] = context.way_for(unit(name), self._plan.context)
            except Unproven as failure:
                why_whole[name] = str(failure)
        for pair in pairwise(survey.order):
            is_watched = any(
                is_within(block, name) and name for block in pair for name in {*hooked, *survey.hooked}
            )
            if all(block in ways for block in pair) and not is_watched and survey.hands_over(*pair):
                ways.update(zip(pair, context.chained(ways[pair[0]], ways[pair[1]]), strict=True))
        return ways, why_whole

    def _assigned(self, pairings: dict[str, column_row.Pairing], ways: dict[str, context.Way]) -> Assignments:
        assignments, at, meshes = Assignments(), self._model.get_submodule, self._meshes
        fork = Fork(meshes.tensor.get_local_rank(), self._device)
        for name, pairing in pairings.items():
            assignments.add(pairing.assignments(at(name), meshes.tensor, fork))
        collectives = context.Collectives(meshes.context, self._device)
        for name, way in ways.items():
            assignments.add(way.assignments(at(name), collectives))
        assignments.undo()
        return assignments

    def _announce_pairs(self, pairings: dict[str, column_row.Pairing], reasons: list[str]) -> None:
        paired = sum(len(pair.columns) + 1 for pairing in pairings.values() for pair in pairing.pairs)
        layers = sum(len(self._layers_in(name)) for name in self.units)
        message = f"tensor={self._plan.tensor}: {paired} of the blocks' {layers} split layers are paired"
        if reasons and paired < layers:
            message += f". The others gather their results, as {reasons[0]}"
        logs.announce(message + _about_stored([each.gathered for each in pairings.values()]))

    def _announce_ways(self, ways: dict[str, context.Way], why_whole: dict[str, str]) -> None:
        degree, exchanging = f"context={self._plan.context}", sum(not way.whole_for for way in ways.values())
        if why_whole:
            blocks, reason = ", ".join(why_whole), next(iter(why_whole.values()))
            warnings.warn(f"{degree}: {blocks} must run on the whole sequence, as {reason}", stacklevel=2)
        message = f"{degree}: {exchanging} blocks use an all-to-all, and {len(ways) - exchanging} a gather"
        message += next((f", as {way.reason}" for way in ways.values() if way.reason), "")
        logs.announce(message + _about_stored([way.gathered for way in ways.values()]))


def _about_stored(gathered: Sequence[Sequence[tuple[Any, int]]]) -> str:
    count = sum(path[0] != "output" for parts in gathered for path, _ in parts)
    remedy = "for a key-value cache, use_cache=False saves that"
    return f". {count} tensors that the blocks store are gathered; {remedy}" if count else ""


def _hide_outside(units: Sequence[str], attributes: Collection[str], model: nn.Module) -> None:
    for unit in map(model.get_submodule, units):
        hidden = [
            (vars(m), key, vars(m).pop(key)) for m in unit.modules() for key in attributes if key in vars(m)
        ]

        def forward(*args: Any, _plain: Any = unit.forward, _hidden: Any = hidden, **kwargs: Any) -> Any:
            for holder, key, value in _hidden:
                holder[key] = value
            output = _plain(*args, **kwargs)
            for holder, key, _ in _hidden:
                del holder[key]
            return output

        unit.forward = forward
