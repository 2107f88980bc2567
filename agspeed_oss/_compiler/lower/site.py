"""The table of lowering rules, and what a rule is given to work with."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch

from ..ir.kernel import Kernel
from ..ir.program import Buffer, Instruction, Launch, Origin, View, leaves
from ..ir.values import Value
from .layout import Sizes, Traced, dense_strides, has_strides, memory_order, reshaped
from .nest import Nest

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[Any, Callable[..., Any]] = {}
NO_KERNEL = "no kernel is written for this op"


class Declined(Exception):
    """A rule does not cover these arguments. The node becomes a library call, with this as the reason."""


def lowers(*ops: Any) -> Callable[[Rule], Rule]:
    """Register `rule(site, *arguments)` for ops, or for single overloads.

    It gets every argument of the op's schema by position, with defaults filled in. Tensors arrive as
    `View`s, and it returns `View`s in place of the op's results.
    """

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@dataclass
class Site:
    """One node, while it is being lowered."""

    node: torch.fx.Node
    origin: Origin
    traced: Any  # the node's result, with a `Traced` for each tensor
    operands: list[tuple[View, Traced]]
    instructions: list[Instruction]
    relaid: dict[View, View] = field(default_factory=dict)

    @property
    def results(self) -> list[Traced]:
        return [leaf for leaf in leaves(self.traced) if isinstance(leaf, Traced)]

    def nest(self, like: View | None = None) -> Nest:
        """Loops that walk `like` in memory order, or by default the node's first result.

        A result is laid out as in eager, unless an operand is not: then it follows that operand, so that
        a layout chosen for one convolution flows on to the next.
        """
        if like is not None:
            return self._nest(like.sizes, like.strides, like.buffer.device)
        result = self.results[0]
        moved = (
            view.strides
            for view, traced in self.operands
            if _spans(view, result.sizes) and not has_strides(view, traced.strides)
        )
        return self._nest(result.sizes, next(moved, result.strides), result.device)

    def nest_over(self, sizes: Sizes, order: Sequence[int]) -> Nest:
        return Nest(sizes, order, self.results[0].device, self._emit)

    def store(
        self, nest: Nest, value: Value, result: Traced | None = None, dims: Collection[int] | None = None
    ) -> View:
        """Make the value one of the node's results, by default its only one."""
        traced = result or self.traced
        return self.reshape(nest.store(value, traced.dtype, dims), traced.sizes)

    def reshape(self, view: View, sizes: Sizes) -> View:
        if result := reshaped(view, sizes):
            return result
        dense = self.restride(view, dense_strides(view.sizes))
        return replace(dense, sizes=sizes, strides=dense_strides(sizes))

    def restride(self, view: View, strides: Sizes) -> View:
        """Returns the same values with these strides, copied if need be."""
        if has_strides(view, strides):
            return replace(view, strides=strides)
        # Where the wanted stride is 0, eager has an expanded tensor, so one element stands for all.
        sizes = tuple(1 if stride == 0 else size for size, stride in zip(view.sizes, strides, strict=True))
        nest = self._nest(sizes, strides, view.buffer.device)
        copy = nest.store(nest.load(replace(view, sizes=sizes)), view.dtype, strides=strides)
        return replace(copy, sizes=view.sizes)

    def restride_for_good(self, operand: View, strides: Sizes) -> View:
        """Later nodes and backward get the copy too, so the operand is laid out only once."""
        self.relaid[operand] = copy = self.restride(operand, strides)
        return copy

    def as_in_eager(self, operand: View) -> View:
        return self.restride(operand, next(t.strides for view, t in self.operands if view is operand))

    def _nest(self, sizes: Sizes, strides: Sizes, device: torch.device) -> Nest:
        return Nest(sizes, memory_order(sizes, strides), device, self._emit)

    def _emit(self, kernel: Kernel, buffers: tuple[Buffer, ...]) -> None:
        self.instructions.append(Launch(kernel, buffers, frozenset([self.origin])))


def _spans(view: View, sizes: Sizes) -> bool:
    """Whether the view's strides put all dimensions of that shape in an order."""
    return len(view.sizes) == len(sizes) and all(
        whole == 1 or (size != 1 and stride != 0)
        for whole, size, stride in zip(sizes, view.sizes, view.strides, strict=True)
    )
