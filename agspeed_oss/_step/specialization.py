"""A specialization of a step graph: the distinct tensors of one call, and the guards that recognize it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from agspeed_oss import _torch

from .arguments import Arguments
from .capture import optimizers
from .capture.training_calls import hook_tables


class Guards:
    """They check the layouts of a step's tensors, and which of the listed ones are the same object."""

    def __init__(self, native: Any, hookable: list[int]) -> None:
        """A table of hooks stays when it is emptied, and only Python can look into it."""
        self.native, self.hookable, self._gather = native, hookable, native.gather

    def meets_hooks(self, listed: list[Tensor]) -> bool:
        return any(any(hook_tables(listed[n])) for n in self.hookable)

    def gather(self, listed: list[Tensor]) -> list[Tensor] | None:
        """Returns the distinct tensors if they fit, have no hooks, and no written one overlaps another."""
        return None if self.meets_hooks(listed) else self._gather(listed)


class Specialization:
    """A tensor's *place* is its position among `tensors`, which are all distinct. None's is -1."""

    def __init__(self, arguments: Arguments) -> None:
        self.step_graph, self.numbers = arguments.step_graph, arguments.numbers
        self.objects = self.step_graph.objects
        self._fixed, self._passed = arguments.fixed, len(arguments.passed)
        self.given = arguments.listed[: len(self.step_graph.are_leaves)]
        # By identity: a parameter is both an input and an optimizer's.
        distinct = {id(each): each for each in arguments.listed}
        self.leaves = [each for each in distinct.values() if isinstance(each, Tensor) and each.is_leaf]
        self.gradients = [leaf.grad for leaf in self.leaves]
        distinct |= {id(gradient): gradient for gradient in self.gradients if gradient is not None}
        self.tensors: list[Any] = [*distinct.values()]
        self.places = {id(None): -1} | {identity: place for place, identity in enumerate(distinct)}
        self._listed = arguments.listed

    @property
    def is_plain(self) -> bool:
        return all(map(_torch.is_plain_tensor, self.tensors))

    def guards(self, written: Collection[int] = ()) -> Guards:
        def places(tensors: Sequence[Any]) -> tuple[int, ...]:
            return tuple(self.places[id(tensor)] for tensor in tensors)

        hooks_run = self.step_graph.has_derivatives  # an update alone, as under DDP, sets none off
        encoded = places(self.leaves), tuple(written), places([*self._listed, *self.gradients]), hooks_run
        hookable = [n for n, t in enumerate(self._listed) if hooks_run and hook_tables(t) != (None, None)]
        return Guards(torch.classes.agspeed_executor.Guards(self.tensors, encoded), hookable)

    def numbers_from(self, vector: Tensor, adopt: Callable[[Tensor, bool], Tensor]) -> list[Tensor]:
        """Splits the vector into numbers. `adopt` is told whether each is known to be positive."""
        return [
            adopt(vector[n].long() if isinstance(number, int) else vector[n], n >= self._passed)
            for n, number in enumerate(self.numbers)
        ]

    def counts_on(self, device: torch.device) -> list[int]:
        """Returns the places of the optimizers' step counts that lie on the device, as torch makes them."""
        stepped = (o for o in self.objects if isinstance(o, Optimizer) and id(o) in self.step_graph.stepped)
        counts = (state.get("step") for optimizer in stepped for state in optimizer.state.values())
        usual = (each for each in counts if isinstance(each, Tensor) and each.dtype is torch.float32)
        return [*{self.places[id(each)]: None for each in usual if each.device == device and not each.dim()}]

    def obstacle(self) -> str | None:
        """Returns the reason why no program can serve this call, if there is one."""
        if [tensor.is_leaf for tensor in self.given] != self.step_graph.are_leaves:
            return "an input has come to have a history"
        if any(gradient is not None and gradient.requires_grad for gradient in self.gradients):
            return "a gradient has a history"
        if not all(map(optimizers.is_stock, self.objects)):
            return "the optimizer has hooks, was patched, or has settings that we do not model"
        if any(not isinstance(o, Optimizer) and optimizers.scaler_state(o)[1] is None for o in self.objects):
            return "the gradient scaler's step began elsewhere"
        return None

    def interpret(
        self, tensors: Sequence[Tensor], numbers: Sequence[Any], for_tracing: bool
    ) -> tuple[list[Any], list[Tensor | None]]:
        """Runs the step on these in place of the user's. Returns its results and the leaves' gradients."""

        def substitute(value: Any) -> Any:
            return value if (place := self.places.get(id(value), -1)) < 0 else tensors[place]

        for original, tensor in zip(self.tensors, tensors, strict=True):
            tensor.requires_grad_(original.requires_grad)
        leaves = [*map(substitute, self.leaves)]
        for leaf, gradient in zip(leaves, self.gradients, strict=True):
            leaf.grad = substitute(gradient)
        copies = self._copies(substitute, iter(numbers[self._passed :]).__next__, for_tracing)
        before, given = _python_state(copies.values()), [*map(substitute, self.given)]
        passed = numbers[: self._passed]
        results = self.step_graph.interpret(given, self._fixed, passed, lambda o: copies[id(o)], for_tracing)
        if before != _python_state(copies.values()):
            raise NotImplementedError("the optimizer or the scaler keeps changing what it holds")
        pairs = zip(self.tensors, tensors, strict=True)
        if any(tensor.requires_grad != old.requires_grad or not tensor.is_leaf for old, tensor in pairs):
            raise NotImplementedError("it changes whether a tensor that outlives it requires a gradient")
        return results, [leaf.grad for leaf in leaves]

    def _copies(
        self, substitute: Callable[[Any], Any], next_number: Callable[[], Any], for_tracing: bool
    ) -> dict[int, Any]:
        def option(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return tuple(map(option, value))
            return next_number() if isinstance(value, float) and value > 0 else substitute(value)

        def copy(each: Any) -> Any:
            if not isinstance(each, Optimizer):
                return optimizers.scaler_over(each, substitute, never_skips=for_tracing)
            names = each.defaults if id(each) in self.step_graph.stepped else ()
            groups = [
                group
                | {"params": [*map(substitute, group["params"])], **{n: option(group.get(n)) for n in names}}
                for group in each.param_groups
            ]
            return optimizers.optimizer_over(each, substitute, groups, for_tracing)

        return {id(each): copy(each) for each in self.objects}


def _python_state(objects: Any) -> list[Any]:
    """Returns what a program cannot change: it can write to tensors, but not put new ones here."""
    return [
        [id(value) for entries in each.state.values() for value in entries.values()]
        if isinstance(each, Optimizer)
        else optimizers.scaler_state(each)[1]
        for each in objects
    ]
