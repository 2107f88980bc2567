"""Notices a model that is trained past its entries, and finds the method or the part that training calls."""

from __future__ import annotations

import atexit
import functools
import logging
import multiprocessing
import weakref
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle

from . import search

log = logging.getLogger(__name__)

STEPS_BEFORE_WARNING = 4  # the first starts the search, and a step may have two backward passes
REASON = (
    "it calls neither forward nor training_step, nor any other method that runs the model's layers, so "
    "nothing was captured: give optimize() the function that computes the loss"
)


class BypassWatch:
    """Until training reaches an entry, a few parameters report each gradient that they get."""

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self.is_watching = False
        self._steps = Counter[int]()  # by hook
        self.parts = weakref.WeakSet[nn.Module]()

    def start(self, model: nn.Module, follow: search.OnFound, complain: Callable[[str], None]) -> None:
        self._follow, self._complain = follow, complain
        _uncalled[id(self)] = type(model).__name__
        self.add(model)
        # Adapters come later, and the weights that we watch are then frozen.
        self.is_watching = True
        _watches.add(self)
        _watch_new_members()
        weakref.finalize(model, search.stop, self._on_found)

    def note_reached(self) -> None:
        if self.is_watching:
            _uncalled.pop(id(self), None)
            if torch.is_grad_enabled():
                self.stop()

    def stop(self) -> None:
        search.stop(self._on_found)
        self.is_watching = False
        _watches.discard(self)
        _uncalled.pop(id(self), None)
        while self._hooks:
            self._hooks.pop().remove()

    def add(self, member: nn.Module | nn.Parameter) -> None:
        parameters = [*member.parameters()] if isinstance(member, nn.Module) else [member]
        self.parts.update(member.modules() if isinstance(member, nn.Module) else ())
        trained = [p for p in parameters if p.requires_grad and p.is_leaf and not nn.parameter.is_lazy(p)]
        for parameter in dict.fromkeys(trained[:: max(len(trained) // 4, 1)] + trained[-1:]):
            hook = partial(self._on_gradient, len(self._hooks))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))

    def _on_gradient(self, number: int, _parameter: Tensor) -> None:
        self._steps[number] += 1
        if self._steps[number] < STEPS_BEFORE_WARNING:
            search.start(self._on_found)
        elif self.is_watching:
            self.stop()
            self._complain(REASON)

    def _on_found(self, caller: search.Caller) -> None:
        if caller.module in self.parts:
            self._follow(caller)


_watches = weakref.WeakSet[BypassWatch]()
_uncalled: dict[int, str] = {}  # the models' names, by their watches' ids


@atexit.register
def _warn_of_uncalled_models() -> None:
    """Until the end, nothing tells a model whose copy is trained from one whose turn has not come."""
    if _uncalled and multiprocessing.parent_process() is None:
        log.warning(
            "%s was optimized, but never called. If a trainer works on a copy of it, start the script with "
            "`python -m agspeed_oss run`",
            next(iter(_uncalled.values())),
        )


@functools.cache
def _watch_new_members() -> None:
    def on_new_member(parent: nn.Module, _name: str, member: nn.Module | nn.Parameter | None) -> None:
        if member is not None and not torch.compiler.is_compiling():
            for watch in [*_watches]:
                if parent in watch.parts:
                    watch.add(member)

    modules.register_module_module_registration_hook(on_new_member)
    modules.register_module_parameter_registration_hook(on_new_member)
