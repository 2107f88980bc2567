"""Runs the calls of outlined blocks while AOTAutograd traces them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.fx.node import has_side_effect

from agspeed_oss._compiler.target import autocast_state
from agspeed_oss._ops.registry import define
from agspeed_oss._torch.aot.tracing import tracing_settings, was_written
from agspeed_oss._torch.compat.graphs import are_apart, layout_of


class NotRepeatable(Exception):
    """A block cannot stand for its repeats, so the graph must be traced in full."""


class Role(IntEnum):
    ENTER, LEAVE = 0, 1  # around a block that is traced, and they pass their tensors on
    REPEAT = 2  # in the place of one that is not
    WITHOUT_GRADIENT = 3  # any of those in backward, if autograd has no gradient for it


def _laid_out_like(_tensors: Any, like: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty_strided(x.shape, x.stride()) for x in like]


# `call` counts all calls, and `first` is the one that was traced. No such op outlives `inline`.
boundary = has_side_effect(
    define(
        "block_boundary(Tensor[] tensors, Tensor[] like, int role, int call, int first, bool in_backward) "
        "-> Tensor[]",
        None,
        _laid_out_like,
    )
)


class _Boundary(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, place: tuple[int, ...], like: Sequence[Tensor], *tensors: Tensor) -> Any:
        outputs = boundary(tensors, like, *place, False)
        context.place = place
        context.set_materialize_grads(False)
        context.differentiable = [x.requires_grad for x in like]
        context.mark_non_differentiable(*compress(outputs, (not x.requires_grad for x in like)))
        context.inputs = tensors
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        wanted = context.needs_input_grad[2:]
        given, (role, *calls) = [*compress(gradients, context.differentiable)], context.place
        if any(gradient is None for gradient in given):  # AOTAutograd would print what is raised here
            given, role = [], int(Role.WITHOUT_GRADIENT)
        found = iter(boundary(given, [*compress(context.inputs, wanted)], role, *calls, True))
        return None, None, *(next(found) if is_wanted else None for is_wanted in wanted)


@dataclass
class _Traced:
    call: int
    outputs: Sequence[Tensor]


class BlockCalls:
    """It serves one run of the outlined graph. Calls are of one kind if tracing cannot tell them apart."""

    def __init__(self, bodies: list[GraphModule]) -> None:
        self._bodies, self._calls = bodies, 0
        self._traced: dict[Hashable, _Traced] = {}
        self._crossed: list[Tensor] = []

    @staticmethod
    def maker(bodies: list[GraphModule]) -> Callable[[], BlockCalls]:
        def new_block_calls() -> BlockCalls:
            return BlockCalls(bodies)

        return new_block_calls

    def run(self, block: int, *inputs: Any) -> Sequence[Tensor]:
        self._calls += 1
        call, settings = self._calls, _settings()
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        kind = block, settings, *map(_described, inputs)
        if first := self._traced.get(kind):
            return self._cross(Role.REPEAT, call, first.call, tensors, like=first.outputs)

        entered = self._cross(Role.ENTER, call, call, tensors, like=tensors)
        before, rest = [*map(_described, entered)], iter(entered)
        arguments = [next(rest) if isinstance(x, Tensor) else x for x in inputs]
        outputs = Interpreter(self._bodies[block]).run(*arguments)
        is_pure = before == [*map(_described, entered)]
        if not (is_pure and are_apart(outputs, entered) and _settings() == settings):
            raise NotRepeatable("it does more than to return new tensors")
        self._traced[kind] = _Traced(call, outputs)
        return self._cross(Role.LEAVE, call, call, outputs, like=outputs)

    def finish(self) -> None:
        """A boundary passes on copies, so backward would miss a later write to what a block has saved."""
        if any(map(was_written, self._crossed)):
            raise NotRepeatable("an input or an output of a block is written to")

    @torch.enable_grad()  # a block that is called under `no_grad` may switch it on again
    def _cross(
        self, role: Role, call: int, first: int, tensors: Sequence[Tensor], like: Sequence[Tensor]
    ) -> Any:
        outputs = _Boundary.apply((int(role), call, first), like, *tensors)
        self._crossed += (*(tensors if role is not Role.LEAVE else ()), *outputs)
        return outputs


def _described(value: Any) -> Hashable:
    return (layout_of(value), value.requires_grad) if isinstance(value, Tensor) else str(value)


def _settings() -> str:
    return str((tracing_settings(), autocast_state()))
