"""Decides for each specialization how tensor parallelism and context parallelism split the blocks."""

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
from .analysis.profile import Profile
from .analysis.proof import Unproven
from .analysis.units import Assignments, Counts, Unit
from .blocks import is_within, joined
from .plan import Meshes, Plan
from .rng import RngFork
from .tensor import column_row, heads

Pairings = dict[str, column_row.Pairing]  # by unit
Splits = dict[str, context.SequenceSplit]  # by block


class Splitter:
    def __init__(
        self,
        model: nn.Module,
        meta_copy: nn.Module,
        blocks: Sequence[str],
        layers: Sequence[str],
        plan: Plan,
        meshes: Meshes,
        device: torch.device,
    ) -> None:
        """`blocks` names this stage's blocks, and `layers` the sharded linear layers."""
        self._model, self._meta_copy, self._plan, self._meshes = model, meta_copy, plan, meshes
        self._blocks, self._layers, self._device = blocks, layers, device
        self.units = blocks
        if plan.pipeline == plan.context == 1 and all(len(self._layers_in(block)) < 2 for block in blocks):
            self.units = [""]  # as in an MLP
        # Specializations that are split alike share their attributes, and so their compiled graphs.
        self._made: dict[Hashable, Assignments] = {}
        self.current: Assignments | None = None

    @property
    def watched(self) -> list[str]:
        """Names the modules whose arguments a proof may need."""
        names = [name for name, _ in self._meta_copy.named_modules() if len(self._layers_in(name)) > 1]
        return [*{*self._blocks, *(n for n in names if any(is_within(n, unit) for unit in self.units))}]

    def use(self, assignments: Assignments | None) -> None:
        """Applies a split. With None, layers gather their results and blocks are whole, as is always safe."""
        if self.current:
            self.current.undo()
        if assignments:
            assignments.redo()
        self.current = assignments

    def settle(
        self, profile: Profile, hooked: Collection[str], reprofile: Callable[..., Profile]
    ) -> Assignments:
        @functools.cache
        def is_read_elsewhere(unit: str, counts: Counts) -> bool:
            """Runs the model once more, for all units, with such attributes hidden outside their units."""
            attributes = frozenset(attribute for _, attribute, _ in counts)
            return bool(unit) and not profile.failure and fails_without(attributes)

        @functools.cache
        def fails_without(attributes: frozenset[str]) -> bool:
            return bool(reprofile(functools.partial(_hide_outside, self.units, attributes)).failure)

        def unit(name: str) -> Unit:
            module = self._meta_copy.get_submodule(name)
            return Unit(name, module, profile, {*hooked, *profile.hooked}, self._device, is_read_elsewhere)

        plan, reasons = self._plan, list[str]()
        for block, counts in profile.heads.items():
            heads.require_divisible(counts, block, plan.tensor, plan.context)
        units = self.units if plan.tensor > 1 else ()
        pairings = dict(found for name in units for found in self._pairings(unit, name, reasons))
        splits, why_whole = self._sequence_splits(unit, profile, hooked) if plan.context > 1 else ({}, {})
        if (key := (*pairings.items(), *splits.items())) not in self._made:
            self._made[key] = self._assigned(pairings, splits)
            if plan.tensor > 1:
                self._announce_pairs(pairings, reasons)
            if plan.context > 1:
                self._announce_splits(splits, why_whole)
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
            for child, _ in self._meta_copy.get_submodule(name).named_children():
                yield from self._pairings(unit, joined(name, child), reasons)
        else:
            reasons += failures
            yield name, pairing

    def _sequence_splits(
        self, unit: Callable[[str], Unit], profile: Profile, hooked: Collection[str]
    ) -> tuple[Splits, dict[str, str]]:
        blocks = [name for name in self._blocks if context.has_a_sequence(profile.arguments.get(name, []))]
        if not blocks:
            raise ValueError(
                f"context={self._plan.context} found no block that takes a sequence, as [batch, tokens, "
                f"features]{f': {profile.failure}' if profile.failure else ''}"
            )
        splits, why_whole = {}, {}
        for name in blocks:
            try:
                splits[name] = context.find_split(unit(name), self._plan.context)
            except Unproven as failure:
                why_whole[name] = str(failure)
        watched = [name for name in {*hooked, *profile.hooked} if name]
        for pair in pairwise(profile.order):
            is_watched = any(is_within(block, name) for block in pair for name in watched)
            if all(block in splits for block in pair) and not is_watched and profile.hands_over(*pair):
                splits.update(zip(pair, context.chained(splits[pair[0]], splits[pair[1]]), strict=True))
        return splits, why_whole

    def _assigned(self, pairings: Pairings, splits: Splits) -> Assignments:
        assignments, at, meshes = Assignments(), self._model.get_submodule, self._meshes
        fork = RngFork(meshes.tensor.get_local_rank(), self._device)
        for name, pairing in pairings.items():
            assignments.add(pairing.assignments(at(name), meshes.tensor, fork))
        collectives = context.Collectives(meshes.context, self._device)
        for name, split in splits.items():
            assignments.add(split.assignments(at(name), collectives))
        assignments.undo()
        return assignments

    def _announce_pairs(self, pairings: Pairings, reasons: list[str]) -> None:
        paired = sum(len(pair.columns) + 1 for pairing in pairings.values() for pair in pairing.pairs)
        layers = sum(len(self._layers_in(name)) for name in self.units)
        message = f"tensor={self._plan.tensor}: {paired} of the blocks' {layers} split layers are paired"
        if reasons and paired < layers:
            message += f". The others gather their results, as {reasons[0]}"
        logs.announce(message + _about_stored([each.gathered for each in pairings.values()]))

    def _announce_splits(self, splits: Splits, why_whole: dict[str, str]) -> None:
        degree, exchanging = (
            f"context={self._plan.context}",
            sum(not split.whole_for for split in splits.values()),
        )
        if why_whole:
            blocks, reason = ", ".join(why_whole), next(iter(why_whole.values()))
            warnings.warn(f"{degree}: {blocks} must run on the whole sequence, as {reason}", stacklevel=2)
        message = f"{degree}: {exchanging} blocks use an all-to-all, and {len(splits) - exchanging} a gather"
        message += next((f", as {split.reason}" for split in splits.values() if split.reason), "")
        logs.announce(message + _about_stored([split.gathered for split in splits.values()]))


def _about_stored(gathered: Sequence[Sequence[tuple[Any, int]]]) -> str:
    count = sum(path[0] != "output" for parts in gathered for path, _ in parts)
    remedy = "for a key-value cache, use_cache=False saves that"
    return f". {count} tensors that the blocks store are gathered; {remedy}" if count else ""


def _hide_outside(units: Sequence[str], attributes: Collection[str], model: nn.Module) -> None:
    for unit in map(model.get_submodule, units):
        holders = map(vars, unit.modules())
        hidden = [(each, key, each.pop(key)) for each in holders for key in attributes if key in each]

        def forward(*args: Any, _plain: Any = unit.forward, _hidden: Any = hidden, **kwargs: Any) -> Any:
            for holder, key, value in _hidden:
                holder[key] = value
            output = _plain(*args, **kwargs)
            for holder, key, _ in _hidden:
                del holder[key]
            return output

        unit.forward = forward
