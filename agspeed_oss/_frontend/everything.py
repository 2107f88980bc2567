"""Defines `optimize_all`, which optimizes every module that the process turns out to train."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from agspeed_oss._support import logs
from agspeed_oss._support.options import Options
from agspeed_oss._support.record import Record

from . import search
from .optimize import follow, restore


class Everything:
    """It searches until an optimizer has stepped, and again in each optimizer's steps 2, 3, 5, 9 and so on.

    Between those, no hook of ours is on any layer.
    """

    current: Everything | None = None

    def __init__(self, options: Options) -> None:
        self.after_search: Callable[[], None] = lambda: None
        self._options = options
        self._records: list[Record] = []
        self._models = weakref.WeakSet[nn.Module]()
        self._steps = weakref.WeakKeyDictionary[Optimizer, int]()
        self._hook = register_optimizer_step_post_hook(self._after_step)
        search.start(self._on_found)

    @property
    def record(self) -> Record:
        return Record.merged(self._records)

    def end(self) -> None:
        self._hook.remove()
        search.stop(self._on_found)
        for model in [*self._models]:
            restore(model)

    def _on_found(self, caller: search.Caller) -> None:
        module = caller.module
        is_unfit = isinstance(module, nn.DataParallel) or hasattr(module, "_is_replica")
        if not is_unfit and (record := follow(caller, self._options)) not in self._records:
            self._records.append(record)
            self._models.add(module)

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._steps[optimizer] = steps = self._steps.get(optimizer, 0) + 1
        if steps.bit_count() == 1:
            search.start(self._on_found)
        elif self._on_found in search.searches and 1 not in map(int.bit_count, self._steps.values()):
            search.stop(self._on_found)
            self.after_search()


def optimize_all(*, backend: str = "auto", strict: bool = False, memory_budget: float = 1.0) -> None:
    """From now on, optimize every module that this process trains, whoever builds, copies or wraps it.

    A module's first step is eager, and shows which of its methods training calls. The arguments are
    `optimize`'s. `report()` covers all these modules, and `restore_all()` ends this and undoes it.
    """
    options = Options.read(backend, strict, memory_budget)
    logs.set_up(options.log_level)
    restore_all()
    Everything.current = Everything(options)


def restore_all() -> None:
    """Undo `optimize_all`."""
    if Everything.current:
        Everything.current.end()
        Everything.current = None


def record_of_all() -> Record:
    if not Everything.current:
        raise ValueError("report() needs a model, unless agspeed_oss.optimize_all() has been called")
    return Everything.current.record
