"""Reads a step's run-time arguments: all that a call depends on beyond what Dynamo has guarded."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from .capture import optimizers
from .graph import StepGraph

_AS_THEY_ARE = (bool, type(None), int)
_IMMUTABLE = frozenset((*_AS_THEY_ARE, float, str, tuple))
_PLAIN = frozenset((Tensor, Parameter))


class Arguments:
    """A program serves the calls that have its `settings`, and whose `listed` tensors pass its guards.

    An optimizer's options are among the `numbers` unless they are zero, since torch's code asks only that.
    """

    __slots__ = ("counted", "fixed", "listed", "numbers", "passed", "settings", "step_graph")

    def __init__(self, step_graph: StepGraph, inputs: Sequence[Any]) -> None:
        self.step_graph = step_graph
        given, self.fixed, self.passed, self.counted = step_graph.count(*inputs)
        self.listed: list[Any] = [*given]
        self.numbers: list[float] = [*self.passed]
        settings: list[Any] = [self.fixed, *map(type, self.passed)] if self.passed else [self.fixed]
        for reference, is_stepped in step_graph.references:
            each: Any = reference()
            if isinstance(each, Optimizer):
                self._read_optimizer(each, is_stepped, settings)
            else:
                tensors, its_settings = optimizers.scaler_state(each)
                self.listed += tensors
                settings.append(its_settings)
        # No program has a subclass or a number in a tensor's place, and C++ could not tell.
        settings.append(_PLAIN.issuperset(map(type, self.listed)))
        self.settings: Hashable = tuple(settings)

    def _read_optimizer(self, optimizer: Optimizer, is_stepped: bool, settings: list[Any]) -> None:
        listed = self.listed
        for group in optimizer.param_groups:
            listed += group["params"]
            settings.append(len(listed))
            if is_stepped:
                settings.append(self._read_group(id(group), [*map(group.get, optimizer.defaults)]))
        if is_stepped:
            settings += optimizers.has_hooks(optimizer), id(optimizer.__dict__.get("step"))
            listed += optimizer.state
            for entries in optimizer.state.values():
                settings.append((*entries,))
                listed += entries.values()

    def _read_group(self, group: int, options: list[Any]) -> tuple[Any, ...]:
        """Options that cannot change in place are read again only when one of them has been replaced."""
        known, settings, numbers = self.step_graph.last_options.get(group, ((), (), ()))
        if len(known) == len(options) and all(map(operator.is_, known, options)):
            self.numbers += numbers
            return settings
        first, tensors = len(self.numbers), len(self.listed)
        settings = self._read_options(options)
        if len(self.listed) == tensors and _IMMUTABLE.issuperset(map(type, options)):
            self.step_graph.last_options[group] = options, settings, self.numbers[first:]
        return settings

    def _read_options(self, options: Iterable[Any]) -> tuple[Any, ...]:
        settings = []
        for value in options:
            if type(value) in _AS_THEY_ARE:
                pass
            elif isinstance(value, float) and value > 0:
                self.numbers.append(value)
                value = float
            elif isinstance(value, tuple | list):
                value = self._read_options(value)
            elif isinstance(value, Tensor):
                self.listed.append(value)
                value = Tensor
            settings.append(value)
        return tuple(settings)
