"""Reads a step's run-time arguments: all that a call depends on beyond what Dynamo has guarded."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .capture import optimizers
from .graph import StepGraph

_AS_THEY_ARE = (bool, type(None), int)
_IMMUTABLE = frozenset((*_AS_THEY_ARE, float, str, tuple))


class Arguments:
    """A program serves the calls that have its `settings`, and whose `listed` tensors pass its guards.

    An optimizer's options are among the `numbers` unless they are zero, since torch's code asks only that.
    """

    def __init__(self, step_graph: StepGraph, inputs: Sequence[Any]) -> None:
        self.step_graph, self.objects = step_graph, step_graph.objects
        self.fixed, self.passed, self.counted = step_graph.count(*inputs)
        self.listed: list[Any] = [*map(inputs.__getitem__, step_graph.tensor_inputs)]
        self.numbers: list[float] = [*self.passed]
        settings: list[Any] = [self.fixed]
        for each in self.objects:
            if isinstance(each, Optimizer):
                settings += self._read_optimizer(each)
            else:
                tensors, its_settings = optimizers.scaler_state(each)
                self.listed += tensors
                settings.append(its_settings)
        self.settings: Hashable = (*settings, *map(type, self.passed), *map(type, self.listed))

    def _read_optimizer(self, optimizer: Optimizer) -> list[Any]:
        settings: list[Any] = []
        is_stepped = id(optimizer) in self.step_graph.stepped
        for group in optimizer.param_groups:
            self.listed += group["params"]
            settings.append(len(self.listed))
            if is_stepped:
                settings.append(self._read_group(id(group), [*map(group.get, optimizer.defaults)]))
        if is_stepped:
            state = optimizer.state
            settings += optimizers.has_hooks(optimizer), id(vars(optimizer).get("step"))
            settings += map(tuple, state.values())
            self.listed += chain(state, *map(dict.values, state.values()))
        return settings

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
