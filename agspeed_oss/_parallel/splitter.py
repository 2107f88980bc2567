"""Settles how each block is split, when the first batch shows what the block is given."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from torch import nn

from agspeed_oss._support import logs

from . import context, heads, pairs
from .blocks import is_within
from .plan import Meshes, Plan
from .trial import Trial

log = logging.getLogger(__name__)


class Splitter:
    def __init__(
        self,
        model: nn.Module,
        skeleton: nn.Module,
        blocks: Sequence[str],
        layers: Sequence[str],
        plan: Plan,
        meshes: Meshes,
    ) -> None:
        """`blocks` are this stage's, and `layers` the split linear ones."""
        self._model, self._skeleton, self._plan, self._meshes = model, skeleton, plan, meshes
        self._layers = {block: _relative(layers, block) for block in blocks}
        if plan.pipeline == plan.context == 1 and all(len(each) < 2 for each in self._layers.values()):
            self._layers = {"": list(layers)}  # as in an MLP
        self._pairs: dict[str, list[pairs.Pair]] = {}
        self._ways: dict[str, context.Way | None] = {}
        self._on_own_tokens: dict[str, context.OnOwnTokens] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Around a forward pass. Each block's trials are held as it is reached, and applied at the end."""
        self._pairs.clear()
        with contextlib.ExitStack() as hooks:
            for name in self._layers:
                block, hook = self._model.get_submodule(name), partial(self._hold_trials, name)
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True))
            yield
        if self._plan.tensor > 1:
            self._pair_layers()
        if self._plan.context > 1 and not self._on_own_tokens:
            self._split_sequences()

    def chain(self, neighbours: Sequence[tuple[str, str]]) -> None:
        """Between blocks that only hand their result on, the sequence stays split."""
        for wrapper in self._on_own_tokens.values():
            wrapper.takes_part = wrapper.gives_part = False
        for block, following in neighbours:
            if block in self._on_own_tokens and following in self._on_own_tokens:
                self._on_own_tokens[block].gives_part = self._on_own_tokens[following].takes_part = True

    def _hold_trials(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        plan, skeleton = self._plan, self._skeleton.get_submodule(name)
        if name in self._pairs:  # it runs more than once
            return
        trial = partial(Trial, skeleton, block, args, kwargs)
        self._pairs[name], self._ways[name] = [], None
        try:
            attention = trial(self._meshes.tensor).attention()
        except Exception as error:
            log.debug("no copy of %s can be tried: %s", name, error)
            return
        for counts in attention.values():
            heads.require_divisible(counts, name, plan.tensor, plan.context)
        if plan.tensor > 1:
            self._pairs[name] = pairs.pairs_in(trial(self._meshes.tensor), self._layers[name])
        if plan.context > 1:
            self._ways[name] = context.way_for(trial(self._meshes.context), skeleton)

    def _pair_layers(self) -> None:
        paired = 0
        for name, found in self._pairs.items():
            for pair in found:
                pair.apply(self._model.get_submodule(name))
                paired += len(pair.columns) + 1
        layers = sum(map(len, self._layers.values()))
        logs.announce(f"tensor={self._plan.tensor}: {paired} of the blocks' {layers} split layers are paired")

    def _split_sequences(self) -> None:
        degree, ways = f"context={self._plan.context}", {name: way for name, way in self._ways.items() if way}
        if not ways:
            raise ValueError(
                f"{degree} found no block that runs on a part of its sequence, as [batch, tokens, features]"
            )
        if whole := [name for name in self._ways if name not in ways]:
            warnings.warn(f"{degree}: {', '.join(whole)} must run on the whole sequence", stacklevel=2)
        for name, way in ways.items():
            self._on_own_tokens[name] = way.apply(self._model.get_submodule(name), self._meshes.context)
        exchanging = sum(not way.whole_for for way in ways.values())
        logs.announce(
            f"{degree}: {exchanging} blocks use an all-to-all, and {len(ways) - exchanging} a gather"
        )


def _relative(names: Sequence[str], block: str) -> list[str]:
    return [name[len(block) + 1 :] for name in names if is_within(name, block)]
