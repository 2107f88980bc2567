"""Decides where a pipeline is cut into stages, and runs one stage alone.

A stage runs the model's own forward. Earlier stages' weights are zeros that take no memory, and their blocks
are skipped. What the previous stage sent becomes the arguments of this stage's first block, and the next
stage's first block ends the pass. So masks and rotations are computed where they are used.
"""

from __future__ import annotations

import bisect
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from agspeed_oss._compiler.target import forked_rng, target_of
from agspeed_oss._parallel.analysis.meta_copy import own_tensors
from agspeed_oss._parallel.analysis.profile import Profile
from agspeed_oss._parallel.blocks import is_within, joined
from agspeed_oss._torch.compat.distributed import map_tensors, tensors_in


@dataclass(frozen=True)
class Layout:
    order: list[str]  # of the blocks
    cuts: list[int]  # the segments at which the stages after the first begin
    holders: dict[str, set[int]]  # for each parameter and buffer, the stages that keep it

    def stage_of(self, segment: int) -> int:
        return bisect.bisect_right(self.cuts, segment)

    def blocks_in(self, stage: int) -> list[str]:
        return [name for segment, name in enumerate(self.order, 1) if self.stage_of(segment) == stage]


def lay_out(
    model: nn.Module, blocks: list[str], stages: int, profile: Profile | None, device: torch.device
) -> Layout:
    """Balances the stages by a profile, or without one by the modules' order of registration and sizes."""
    if profile:
        require_complete(profile, stages)
    order = profile.order if profile else blocks
    if len(set(order)) < len(order):
        repeated = max(order, key=order.count)
        raise ValueError(f"pipeline={stages} needs blocks that run once, and {repeated} repeats")
    readers = _readers_by_position(model, order)
    if profile:
        readers = {name: profile.segments_reading(name) or guess for name, guess in readers.items()}
    costs = _measured_costs(profile, device) if profile else _costs_by_size(model, readers, len(order))
    places = [s for s in range(2, len(order) + 1) if not profile or profile.crossing(s)]
    if len(places) < stages - 1:
        raise ValueError(
            f"pipeline={stages} needs {stages - 1} places to cut, and {type(model).__name__} "
            f"has {len(places)} between its {len(order)} blocks"
        )
    layout = Layout(order, balanced_cuts(costs, places, stages), {})
    by_tensor: dict[Tensor, set[int]] = {}  # a tied weight stays under all its names
    for prefix, module in model.named_modules(remove_duplicate=False):
        for key, tensor in own_tensors(module).items():
            name = joined(prefix, key)
            is_state = isinstance(tensor, nn.Parameter) or hasattr(module, "track_running_stats")
            is_constant = not (is_state or any(is_within(name, block) for block in order))
            layout.holders[name] = by_tensor.setdefault(tensor, set())
            layout.holders[name].update(range(stages) if is_constant else map(layout.stage_of, readers[name]))
    return layout


def require_complete(profile: Profile, stages: int) -> None:
    """Refuses data-dependent ops, except where they affect no stage: in a block, or a shape in the loss."""
    if profile.failure:
        raise ValueError(f"pipeline={stages} must follow the model's forward, and {profile.failure}")
    for event in profile.made_up:
        is_in_the_loss = event.segment == len(profile.order) and torch.is_grad_enabled()
        if not (event.block or (is_in_the_loss and event.op in ("index", "nonzero", "masked_select"))):
            raise ValueError(
                f"pipeline={stages} cannot follow {event}, which depends on the values of a tensor: move it "
                "into a block or out of the model"
            )


def _readers_by_position(model: nn.Module, order: list[str]) -> dict[str, set[int]]:
    """Guesses which segments read each tensor. Stems go first, and one beside the list serves both ends."""
    readers, segment = dict[str, set[int]](), 0
    for prefix, module in model.named_modules(remove_duplicate=False):
        segment = order.index(prefix) + 1 if prefix in order else segment
        segments = {segment}
        if any(is_within(block, prefix) and block != prefix for block in order):
            segments = {0, len(order)}
        elif isinstance(module, nn.Embedding) and segment == len(order) and not is_within(prefix, order[-1]):
            segments = {0}
        readers |= {joined(prefix, key): segments for key in own_tensors(module)}
    return readers


def _costs_by_size(model: nn.Module, readers: dict[str, set[int]], blocks: int) -> list[float]:
    costs = [0.0] * (blocks + 1)
    for name, weight in model.named_parameters(remove_duplicate=False):
        if not isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding | nn.EmbeddingBag):
            costs[max(readers[name])] += weight.numel()
    return costs


def _measured_costs(profile: Profile, device: torch.device) -> list[float]:
    """Returns each segment's forward seconds. Each op is timed alone, so the model need not fit a device."""
    times: dict[str, float] = {}

    def seconds(op: Any, *arguments: Any) -> float:
        key = repr((op, map_tensors(lambda x: (x.shape, x.dtype), arguments)))
        if key not in times and not op.is_view:
            zeros = map_tensors(lambda x: torch.zeros(x.shape, dtype=x.dtype, device=x.device), arguments)
            run = functools.partial(op, *zeros[0], **zeros[1])
            try:
                times[key] = min(target_of(device).device_time(run, device) for _ in range(3))
            except (RuntimeError, IndexError):  # zeros do not suit it, as in an integer division
                times[key] = 0.0
        return times.get(key, 0.0)

    with torch.no_grad(), forked_rng([device]):
        return [sum(itertools.starmap(seconds, profile.calls[s])) for s in range(len(profile.order) + 1)]


def balanced_cuts(costs: Sequence[float], places: Sequence[int], stages: int) -> list[int]:
    """Chooses among the places so that the most expensive stage is as cheap as it can be."""
    before = [0, *itertools.accumulate(costs)]

    @functools.cache
    def best(start: int, count: int) -> tuple[float, list[int]]:
        if count == 1:
            return before[-1] - before[start], []
        rests = ((cut, *best(cut, count - 1)) for cut in places if cut > start)
        choices = ((max(before[cut] - before[start], cost), [cut, *cuts]) for cut, cost, cuts in rests)
        return min(choices, default=(float("inf"), []))

    return best(0, stages)[1]


class _Ends(Exception):
    """The next stage's first block was reached."""


class Stage:
    """Replaces the model's forward. The last stage gives the model's output, and the others what to send."""

    def __init__(self, model: nn.Module, layout: Layout, number: int, device: torch.device) -> None:
        self.layout, self.number, self._device = layout, number, device
        self.is_last = number == len(layout.cuts)
        self.received: Sequence[Tensor] = ()
        self.io = StageIO({}, [], [], [], {})
        self.model, self._forward = model, model.forward
        self._sent: list[Tensor] = []

    def drop_others_weights(self, part: str, without: Sequence[str] = ()) -> None:
        for prefix, module in self.model.get_submodule(part).named_modules(prefix=part):
            for key, tensor in own_tensors(module).items():
                name = joined(prefix, key)
                is_held = self.number in self.layout.holders[name]
                if not (is_held or any(is_within(name, block) for block in without)):
                    delattr(module, key)
                    zero, shape = torch.zeros((), dtype=tensor.dtype, device=self._device), tensor.shape
                    # Batch norm writes to its statistics, so those need their memory.
                    vars(module)[key] = zero.expand(shape) if len(shape) > 1 else zero.repeat(shape)

    def take_over(self) -> None:
        for segment, name in enumerate(self.layout.order, 1):
            block, stage = self.model.get_submodule(name), self.layout.stage_of(segment)
            if stage != self.number:
                block.forward = functools.partial(self._skip, name) if stage < self.number else self._send
            elif segment in self.layout.cuts:
                block.register_forward_pre_hook(self._receive, with_kwargs=True, prepend=True)
        self.model.forward = functools.update_wrapper(functools.partial(self._run), self._forward)

    def io_from(self, profile: Profile) -> StageIO:
        """Finds what this stage receives and sends. Raises if the batch's path does not suit the layout."""
        layout, advice = self.layout, "give distribute an example=, or one like this batch"
        require_complete(profile, stages := len(layout.cuts) + 1)
        plan = f"pipeline={stages}"
        if profile.order != layout.order:
            pairs = itertools.zip_longest(profile.order, layout.order, fillvalue="none")
            found, expected = next(pair for pair in pairs if pair[0] != pair[1])
            raise ValueError(f"{plan} expected the block {expected}, and {found} ran: {advice}")
        for name, holders in layout.holders.items():
            if strangers := set(map(layout.stage_of, profile.segments_reading(name))) - holders:
                raise ValueError(
                    f"{plan}: stage {min(strangers)} reads {name}, which stage {min(holders)} has: {advice}"
                )
        writers = {}
        for name, events in profile.writes.items():
            if len(layout.holders.get(name, ())) > 1:
                writers[name], *others = sorted({layout.stage_of(event.segment) for event in events})
                if others:
                    raise ValueError(
                        f"{plan}: two stages write to {name}, one by {events[-1]}. Give each its own"
                    )
        crossings: list[list[tuple[int, Tensor]]] = [[]]
        for cut in layout.cuts:
            block = layout.order[cut - 1]
            if not (positions := profile.crossing(cut)):
                raise ValueError(
                    f"{plan} cannot be cut before {block}, as the result of "
                    f"{profile.obstacle(cut) or 'an earlier op'} gets past it: make that an argument of the "
                    f"block, or {advice}"
                )
            crossings.append([(position, profile.arguments[block][position]) for position in positions])
        zeros = functools.cache(self._zeros_like)  # `_skip` tells them apart by identity
        skipped = {name: map_tensors(zeros, output) for name, output in profile.outputs.items()}
        incoming, outgoing = (
            [(position, zeros(x)) for position, x in crossing]
            for crossing in [*crossings, []][self.number : self.number + 2]
        )
        from_blocks = set(tensors_in(skipped))
        return StageIO(skipped, incoming, outgoing, [x not in from_blocks for _, x in incoming], writers)

    def _zeros_like(self, x: Tensor) -> Tensor:
        return torch.zeros((), dtype=x.dtype, device=self._device).expand(x.shape)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._forward(*args, **kwargs)
        except _Ends:
            sent, self._sent = self._sent, []
            return tuple(sent)

    def _skip(self, name: str, /, *_args: Any, **_kwargs: Any) -> Any:
        def placeholder(like: Tensor) -> Tensor:
            for (_, expected), x in zip(self.io.incoming, self.received, strict=True):
                if like is expected:
                    return _with_its_history(x).clone()
            return torch.zeros_like(like)

        return map_tensors(placeholder, self.io.skipped[name])

    def _receive(self, _block: nn.Module, args: Any, kwargs: Any) -> None:
        """Writes the received tensors that no block made in place, since other objects may hold them too."""
        arguments, received, self.received = tensors_in((args, kwargs)), self.received, ()
        for number, x in enumerate(received):  # none, when a checkpoint runs the block again
            if self.io.is_overwritten[number]:
                arguments[self.io.incoming[number][0]].copy_(_with_its_history(x))

    def _send(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = tensors_in((args, kwargs))
        self._sent = [arguments[position] for position, _ in self.io.outgoing]
        raise _Ends


@dataclass(frozen=True)
class StageIO:
    """Says what a stage receives, sends and skips for one specialization. Its tensors are only metadata."""

    skipped: dict[str, Any]  # each block's output
    incoming: list[tuple[int, Tensor]]  # by position among a block's tensor arguments
    outgoing: list[tuple[int, Tensor]]
    is_overwritten: list[bool]  # for each incoming tensor. The others are outputs of skipped blocks.
    writers: dict[str, int]  # the stage that writes to a tensor of which others have copies


def _with_its_history(received: Tensor) -> Tensor:
    if received.requires_grad and not torch.is_grad_enabled():
        raise RuntimeError("a pipeline cannot begin inside a reentrant checkpoint: pass use_reentrant=False")
    return received
