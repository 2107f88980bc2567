"""Notices a model that is being trained past us, through its parts or a method of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

STEPS_BEFORE_WARNING = 2
REASON = (
    "it calls neither forward nor training_step, so nothing was captured: "
    "give optimize() the submodule or the function that it does call"
)


class BypassWatch:
    """Until training reaches an entry, a few parameters report each gradient that they get."""

    def __init__(self) -> None:
        self._hooks: list[RemovableHandle] = []
        self._steps: Counter[int] = Counter()  # by parameter
        self._complain: Callable[[str], None] | None = None

    def start(self, model: nn.Module, complain: Callable[[str], None]) -> None:
        self._complain = complain
        trained = [
            p for p in model.parameters() if p.requires_grad and p.is_leaf and not nn.parameter.is_lazy(p)
        ]
        for number, parameter in enumerate(
            dict.fromkeys(trained[:: max(len(trained) // 4, 1)] + trained[-1:])
        ):
            self._hooks.append(parameter.register_post_accumulate_grad_hook(partial(self._count, number)))

    def note_reached(self) -> None:
        if self._hooks and torch.is_grad_enabled():
            self.stop()

    def stop(self) -> None:
        self._complain = None
        while self._hooks:
            self._hooks.pop().remove()

    def _count(self, number: int, _parameter: Tensor) -> None:
        self._steps[number] += 1
        if self._steps[number] >= STEPS_BEFORE_WARNING and self._complain:
            complain, self._complain = self._complain, None
            complain(REASON)
